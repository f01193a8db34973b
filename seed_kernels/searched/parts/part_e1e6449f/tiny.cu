// QR of a 32 x 32 matrix in four warps, for sm_80 and later. Macro: UNROLL_STEPS.
//
// A warp owns eight neighbouring columns. Four lanes share a column, with row 4 i + part in register i.
// The warp applies the earlier warps' reflectors as they arrive, then factors its own columns with shuffles
// alone, so it never waits for the warps that follow it.
#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

constexpr int STEPS_UNROLLED = UNROLL_STEPS;
constexpr float NEGLIGIBLE = 1e-28f;  // a squared norm, in a column whose largest entry was near 1
constexpr float NOT_ZERO = 1e-37f;    // keeps the reciprocals finite

// One lane's part of the reflector I - weight u u^T.
struct alignas(16) Reflector {
  float u[8], weight;
};
__shared__ Reflector reflectors[24][4];

struct Column {
  float a[8];
  int index, part;
  float square, alpha;  // its squared norm and its top entry at its own step, after which it stays as it is
};

DEVICE float fast_rsqrt(float x) {
  float y;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
DEVICE float fast_rcp(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// x or zero. Written as a condition, this becomes a divergent branch in every step.
DEVICE float kept(bool keep, float x) {
  float y;
  asm("slct.f32.s32 %0, %1, 0f00000000, %2;" : "=f"(y) : "f"(x), "r"((int)keep - 1));
  return y;
}

DEVICE float from_lane(float x, int lane) { return __shfl_sync(~0u, x, lane); }

// The sum over a column's four lanes, with the latency of one shuffle.
DEVICE float column_sum(float x) {
  return (x + __shfl_xor_sync(~0u, x, 1)) + (__shfl_xor_sync(~0u, x, 2) + __shfl_xor_sync(~0u, x, 3));
}

// One lane's part of a dot product, over the registers from FIRST on.
template <int FIRST> DEVICE float partial_dot(const float (&x)[8], const float (&y)[8], float start = 0.f) {
  float sums[2] = {0.f, start};
  UNROLL for (int i = 7; i >= FIRST; i--) sums[FIRST < 5 ? i & 1 : 1] += x[i] * y[i];
  return FIRST < 5 ? sums[0] + sums[1] : sums[1];
}

// Reflector k has a named barrier, which counts its owner's warp and all later ones. The next owner has passed
// all eight barriers before it uses them again.
template <int FIRST> DEVICE void announce(int k) {
  asm volatile("bar.arrive %0, %1;" :: "r"(k % 8), "n"(128 - FIRST / 2 * 32) : "memory");
}
template <int FIRST> DEVICE void await(int k) {
  asm volatile("bar.sync %0, %1;" :: "r"(k % 8), "n"(128 - FIRST / 2 * 32) : "memory");
}

// Applies the four reflectors whose pivots lie in register FIRST.
template <int FIRST> DEVICE void apply(Column &c) {
#pragma unroll STEPS_UNROLLED
  for (int k = 4 * FIRST; k < 4 * FIRST + 4; k++) {
    await<FIRST>(k);
    const Reflector r = reflectors[k][c.part];
    const float weight = column_sum(partial_dot<FIRST>(r.u, c.a)) * r.weight;
    UNROLL for (int i = FIRST; i < 8; i++) c.a[i] = fmaf(-weight, r.u[i], c.a[i]);
  }
}

// Finds those four reflectors. The pivot column's norm and its products are two chains that run side by side.
template <int FIRST> DEVICE void factor(Column &c) {
#pragma unroll STEPS_UNROLLED
  for (int step = 0; step < (FIRST < 7 ? 4 : 3); step++) {
    const int k = 4 * FIRST + step, owner = FIRST % 2 * 16 + 4 * step;
    float live[8], u[8] = {};
    UNROLL for (int i = FIRST; i < 8; i++) live[i] = i > FIRST ? c.a[i] : kept(c.part >= step, c.a[i]);
    UNROLL for (int i = 7; i >= FIRST; i--) u[i] = from_lane(live[i], owner + c.part);
    const float mine = partial_dot<FIRST>(live, live, NOT_ZERO);
    const float square = (from_lane(mine, owner) + from_lane(mine, owner + 1)) +
                         (from_lane(mine, owner + 2) + from_lane(mine, owner + 3));
    const float alpha = from_lane(c.a[FIRST], owner + step), top = __shfl_sync(~0u, c.a[FIRST], step, 4);
    const float dot = column_sum(partial_dot<FIRST>(u, c.a));

    const bool reflects = square > NEGLIGIBLE;
    const float root = fast_rsqrt(square), norm = copysignf(square, alpha) * root;
    const float inverse = fast_rcp(fmaf(fabsf(alpha) * square, root, square));
    const float weight = kept((c.index > k) & reflects, fmaf(norm, top, dot)) * inverse;
    u[FIRST] += kept(c.part == step, norm);
    UNROLL for (int i = 7; i >= FIRST; i--) c.a[i] = fmaf(-weight, u[i], c.a[i]);
    if (c.index == k) c.square = square, c.alpha = alpha;

    if constexpr (FIRST < 6) {
      Reflector &r = reflectors[k][c.part];  // all eight columns write the same values
      UNROLL for (int i = FIRST / 4 * 4; i < 8; i += 4) *(float4 *)(r.u + i) = make_float4(u[i], u[i + 1], u[i + 2], u[i + 3]);
      r.weight = kept(reflects, inverse);
      announce<FIRST>(k);
    }
  }
}

template <int PANEL> DEVICE void sweep(Column &c, int warp) {
  if (PANEL == 3 || warp == PANEL) {
    factor<2 * PANEL>(c);
    factor<2 * PANEL + 1>(c);
  } else if constexpr (PANEL < 3) {
    apply<2 * PANEL>(c);
    apply<2 * PANEL + 1>(c);
    sweep<PANEL + 1>(c, warp);
  }
}

// Brings the column's largest entry near 1 by a power of two, and returns the factor that undoes it.
DEVICE float normalise(Column &c) {
  float most = 0.f;
  UNROLL for (int i = 0; i < 8; i++) most = fmaxf(most, fabsf(c.a[i]));
  most = fmaxf(fmaxf(most, __shfl_xor_sync(~0u, most, 1)), fmaxf(__shfl_xor_sync(~0u, most, 2), __shfl_xor_sync(~0u, most, 3)));
  const int exponent = min(max(__float_as_int(most) >> 23, 1), 253);
  UNROLL for (int i = 0; i < 8; i++) c.a[i] *= __int_as_float((254 - exponent) << 23);
  return __int_as_float(exponent << 23);
}

extern "C" __global__ void __launch_bounds__(128, 1)
qr_tiny(const float *__restrict__ input, float *__restrict__ h, float *__restrict__ tau) {
  Column c;
  c.index = threadIdx.x / 4, c.part = threadIdx.x % 4, c.square = NOT_ZERO, c.alpha = 0.f;
  const size_t at = (size_t)blockIdx.x * 1024 + c.part * 32 + c.index;
  UNROLL for (int i = 0; i < 8; i++) c.a[i] = input[at + 128 * i];
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const float restore = normalise(c);

  sweep<0>(c, warp);

  const bool reflects = c.square > NEGLIGIBLE;
  const float root = fast_rsqrt(c.square), norm = copysignf(c.square * root, c.alpha);
  const float pivot = c.alpha + norm, tail = reflects ? fast_rcp(pivot) : 0.f;
  if (c.part == 0) tau[(size_t)blockIdx.x * 32 + c.index] = reflects ? fabsf(pivot) * root : 0.f;
  UNROLL for (int i = 0; i < 8; i++) {
    const int row = 4 * i + c.part;
    h[at + 128 * i] = (row == c.index && reflects ? -norm : c.a[i]) * (row > c.index ? tail : restore);
  }
}
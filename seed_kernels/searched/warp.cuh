// Work on 32 x 32 matrices that a single warp does.
#pragma once
#define FOR(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)
#define INLINE __device__ __forceinline__
constexpr unsigned FULL = 0xffffffffu;

INLINE float from_lane(float x, int lane) { return __shfl_sync(FULL, x, lane); }
INLINE float reciprocal(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
INLINE float inverse_root(float x) { asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
// 2^-e and 2^e for the exponent e of x >= 0, kept to where both are normal numbers.
INLINE void powers_of_two(float x, float &shrink, float &restore) {
  const int e = min(max(__float_as_int(x) >> 23, 1), 253);
  shrink = __int_as_float((254 - e) << 23);
  restore = __int_as_float(e << 23);
}

// The reflector for a column with head alpha and squared tail `tail`. v is the tail times `scale`.
struct Reflector {
  float beta, tau, scale;
  INLINE Reflector(float alpha, float tail) {
    const bool reflects = tail > 1e-24f;
    const float square = fmaf(alpha, alpha, tail), root = inverse_root(square);
    const float norm = copysignf(square * root, alpha);
    beta = reflects ? -norm : alpha;
    tau = reflects ? fmaf(fabsf(alpha), root, 1.f) : 0.f;
    scale = reflects ? reciprocal(alpha + norm) : 0.f;
  }
};

// Householder steps while more than LENGTH - 8 rows remain. A lane holds a column, which moves up a register a step.
template <int LENGTH>
INLINE void square_steps(float (&b)[32], int &j, int size, float &factor, float &tau, float *out, int stride) {
  const int lane = threadIdx.x & 31;
#pragma unroll 1
  for (; size - j > LENGTH - 8; ++j) {
    float x[LENGTH], sums[4] = {};
    FOR(i, LENGTH) x[i] = from_lane(b[i], j);
    FOR(i, LENGTH - 1) sums[i & 3] = fmaf(x[i + 1], b[i + 1], sums[i & 3]);
    const float dot = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    const Reflector r(x[0], from_lane(dot, j));
    const float w = lane > j ? r.tau * fmaf(dot, r.scale, b[0]) : 0.f, f = w * r.scale;
    if (lane < size) out[j * stride + lane] = (lane == j ? r.beta : b[0] - w) * factor;
    if (lane == j) factor = r.scale, tau = r.tau;
    FOR(i, LENGTH - 1) b[i] = fmaf(-x[i + 1], f, b[i + 1]);
    b[LENGTH - 1] = 0.f;
  }
}

// Factors a square of `size` <= 32, padded with zeros. `restore` undoes the scaling of the lane's column.
INLINE void square_qr(float (&b)[32], int size, float restore, float *out, int stride, float *taus) {
  int j = 0;
  float tau = 0.f;
  square_steps<32>(b, j, size, restore, tau, out, stride);
  square_steps<24>(b, j, size, restore, tau, out, stride);
  square_steps<16>(b, j, size, restore, tau, out, stride);
  square_steps<8>(b, j, size, restore, tau, out, stride);
  if ((threadIdx.x & 31) < size) taus[threadIdx.x & 31] = tau;
}

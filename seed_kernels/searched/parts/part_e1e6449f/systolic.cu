// QR of an N x N matrix that stays in the registers of one cluster of BLOCKS blocks.
//
// A warp owns C neighbouring columns, with row 32 r + lane in register r. It applies the reflectors of all
// earlier columns as they arrive, then factors its own columns and sends their reflectors to every block.
// A reflector travels as u, with H = I - u u^T, and has an mbarrier of its own. Phase P covers columns
// 32 P to 32 P + 31, and touches only the registers from P on.
//
// Columns are scaled to a norm just under 2^30, which reflections preserve. So a dot product with u fits an
// int32 with an error far below FP32's, and one redux instruction sums it across the warp.
#if __CUDA_ARCH__ >= 900
#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

constexpr int R = (N + 31) / 32, GROUPS = N / C;
// Reflectors lie in units of 4 KiB. If not all fit, those from phase WRAP on replace those before phase FREE.
__host__ __device__ constexpr int units_before(int p) { return p * R - p * (p - 1) / 2; }
__host__ __device__ constexpr int phase_offset(int p) {
  return (units_before(p) - (p < WRAP ? 0 : units_before(WRAP))) * 4096;
}
constexpr int FREE = 2;
static_assert(units_before(R) - units_before(WRAP) <= units_before(FREE), "the late phases must fit");
constexpr int BARRIERS = units_before(WRAP) * 4096, SCRATCH = BARRIERS + N * 8 + 16;  // barrier N: the early phases are free
constexpr int SCRATCH_BYTES = C * 128 + C * 8;  // for a warp: its diagonal block's rows, and its scales
constexpr float DOWN = 1.f / (1 << 29), UP = 1 << 29, NEGLIGIBLE = 1e-24f;

extern __shared__ __align__(128) char memory[];

struct Warp {
  int lane, first, rank;
  unsigned base, peers[BLOCKS];  // this block's shared memory, and all blocks' from this one on
  float *tops, *scales, *out;
#if TRACE
  unsigned start;
  float *tau;
#endif
};

DEVICE float fast_rsqrt(float x) {
  float y;
  asm volatile("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
// A bounded wait. Its branches are declared uniform, or ptxas guards every later shuffle against divergence.
DEVICE void await(const Warp &w, int k) {
  asm volatile("{.reg .pred p; .reg .u32 tries; mov.u32 tries, 0;\n"
               "AGAIN: .pragma \"nounroll\";\n"
               "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], 0;\n"
               "add.u32 tries, tries, 1; setp.lt.and.u32 p, tries, 0x100000, !p;\n"
               "@p bra.uni AGAIN;}"
               :: "r"(w.base + BARRIERS + 8 * k) : "memory");
}

// Sums each of W values across the warp, in floating point.
template <int W> DEVICE void sum_floats(float (&d)[W], int lane) {
  UNROLL for (int level = 0; level < 5; level++) {
    const int bit = 16 >> level, half = W >> (level + 1);
    if (half == 0) d[0] += __shfl_xor_sync(~0u, d[0], bit);
    UNROLL for (int i = 0; i < W / 2; i++)
      if (i < half) {
        const bool upper = lane & bit;
        const float low = d[i], high = d[i + half];
        d[i] = (upper ? high : low) + __shfl_xor_sync(~0u, upper ? low : high, bit);
      }
  }
  const float total = d[0];
  UNROLL for (int c = 0; c < W; c++) d[c] = __shfl_sync(~0u, total, c * (32 / W));
}

// The products of x with the first W columns.
template <bool FIXED, int W, int L> DEVICE void dots(float (&d)[W], const float (&x)[L], const float (&a)[C][R], int lane) {
  UNROLL for (int c = 0; c < W; c++) {
    d[c] = x[L - 1] * a[c][R - 1];
    UNROLL for (int i = L - 2; i >= 0; i--) d[c] = fmaf(x[i], a[c][R - L + i], d[c]);
    if (FIXED) d[c] = (float)__reduce_add_sync(~0u, __float2int_rn(d[c]));
  }
  if (!FIXED) sum_floats(d, lane);
}

// A reflector of L registers is stored in pieces of four, then two, then one for each lane.
DEVICE int place(int length, int i, int lane) {
  if (i < (length & ~3)) return i / 4 * 512 + lane * 16 + i % 4 * 4;
  if (i < (length & ~1)) return (length & ~3) * 128 + lane * 8 + i % 2 * 4;
  return i * 128 + lane * 4;
}
template <int L> DEVICE void load(float (&u)[L], int offset, int lane) {
  UNROLL for (int i = 0; i + 4 <= L; i += 4) {
    const float4 q = *(const float4 *)(memory + offset + place(L, i, lane));
    u[i] = q.x, u[i + 1] = q.y, u[i + 2] = q.z, u[i + 3] = q.w;
  }
  if constexpr (L & 2) {
    const float2 q = *(const float2 *)(memory + offset + place(L, L & ~3, lane));
    u[L & ~3] = q.x, u[(L & ~3) + 1] = q.y;
  }
  if constexpr (L & 1) u[L - 1] = *(const float *)(memory + offset + place(L, L - 1, lane));
}

// SEND 0: st.async to all blocks. 1: st.async to the other blocks. 2: bulk copies to the other blocks.
template <int L> DEVICE void publish(const float (&u)[L], int offset, int k, const Warp &w) {
  constexpr int PAIR = L & ~3;
  if constexpr (SEND < 2 && !RELAY) {
    UNROLL for (int b = 1; b < BLOCKS + 1 - SEND; b++) {
      const unsigned to = w.peers[b % BLOCKS] + offset, barrier = w.peers[b % BLOCKS] + BARRIERS + 8 * k;
      UNROLL for (int i = 0; i + 4 <= L; i += 4)
        asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2,%3,%4,%5}, [%1];"
                     :: "r"(to + place(L, i, w.lane)), "r"(barrier), "f"(u[i]), "f"(u[i + 1]), "f"(u[i + 2]), "f"(u[i + 3]));
      if constexpr (L & 2)
        asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%2,%3}, [%1];"
                     :: "r"(to + place(L, PAIR, w.lane)), "r"(barrier), "f"(u[PAIR]), "f"(u[PAIR + 1]));
      if constexpr (L & 1)
        asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %2, [%1];"
                     :: "r"(to + place(L, L - 1, w.lane)), "r"(barrier), "f"(u[L - 1]));
    }
  }
  if constexpr (SEND > 0) {
    UNROLL for (int i = 0; i + 4 <= L; i += 4)
      *(float4 *)(memory + offset + place(L, i, w.lane)) = make_float4(u[i], u[i + 1], u[i + 2], u[i + 3]);
    if constexpr (L & 2) *(float2 *)(memory + offset + place(L, PAIR, w.lane)) = make_float2(u[PAIR], u[PAIR + 1]);
    if constexpr (L & 1) *(float *)(memory + offset + place(L, L - 1, w.lane)) = u[L - 1];
    if (SEND == 2 && BLOCKS > 1) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(w.base + BARRIERS + 8 * k) : "memory");
  }
  if constexpr (SEND == 2 && BLOCKS > 1) {
    __syncwarp();
    if (w.lane == 0) {
      UNROLL for (int b = 1; b < BLOCKS; b++)
        asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                     :: "r"(w.peers[b] + offset), "r"(w.base + offset), "n"(L * 128), "r"(w.peers[b] + BARRIERS + 8 * k) : "memory");
    }
  }
}

// Factors `count` columns from k on. The pivot is always in a[0], and W columns move up by one in each step.
template <int P, int W> DEVICE void factor(float (&a)[C][R], int k, int count, const Warp &w) {
  constexpr int L = R - P;
#pragma unroll 1
  for (int step = 0; step < count; step++, k++) {
    const int pivot = k - 32 * P;
    float x[L], d[W], top[W];
    UNROLL for (int i = 0; i < L; i++) x[i] = a[0][P + i] * (i > 0 || w.lane >= pivot ? DOWN : 0.f);
    UNROLL for (int c = 0; c < W; c++) top[c] = __shfl_sync(~0u, a[c][P], pivot);
    dots<FIXED_FACTOR>(d, x, a, w.lane);
    const float alpha = top[0] * DOWN;
    float square = d[0] * DOWN, root = fast_rsqrt(d[0]);
    constexpr float ROOT_DOWN = 4.3158372875e-5f;  // the square root of DOWN
    float norm = d[0] * ROOT_DOWN * root;
    float scale = fast_rsqrt(fmaf(fabsf(alpha) * d[0] * ROOT_DOWN, root, square));
    // So little may be left of the column that fixed point is too coarse.
    if (__builtin_expect(__any_sync(~0u, d[0] < 1048576.f), 0)) {
      if (FIXED_FACTOR) dots<false>(d, x, a, w.lane);
      square = d[0] * DOWN;
      const bool reflects = square > NEGLIGIBLE;
      norm = reflects ? square * fast_rsqrt(square) : 0.f;
      scale = reflects ? fast_rsqrt(fmaf(fabsf(alpha), norm, square)) : 0.f;
    }
    norm = copysignf(norm, alpha);
    w.tops[(k - w.first) * 32 + w.lane] = w.lane == pivot ? -norm * UP : a[0][P];
    if (w.lane == pivot) x[0] += norm;
    UNROLL for (int i = 0; i < L; i++) x[i] *= scale;
    publish(x, phase_offset(P) + pivot * L * 128, k, w);
#if TRACE
    if (w.lane == 0) w.tau[k] = (unsigned)clock() - w.start;
#endif
    UNROLL for (int c = 1; c < W; c++) {
      const float weight = fmaf(norm, top[c], d[c]) * scale;
      UNROLL for (int i = 0; i < L; i++) a[c - 1][P + i] = fmaf(-weight, x[i], a[c][P + i]);
    }
  }
}

DEVICE float unscale(float x, int c, const Warp &w) { return x * w.scales[2 * c] * w.scales[2 * c + 1]; }
DEVICE void store_row(const float (&row)[C], int r, const Warp &w) {
  UNROLL for (int c = 0; c < C; c += 4)
    *(float4 *)(w.out + r * 32 * N + c) = make_float4(row[c], row[c + 1], row[c + 2], row[c + 3]);
}

template <int P> DEVICE void run(float (&a)[C][R], const Warp &w) {
  constexpr int L = R - P;
  if (WRAP < R && P == FREE) {
    if (RELAY) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(w.base + BARRIERS + 8 * N) : "memory");
    else cluster_arrive();
  }
  if (WRAP < R && P == WRAP) {
    if (RELAY) await(w, N);
    else cluster_wait();
  }
  const int end = min(w.first, 32 * P + 32);
#pragma unroll 1
  for (int k = 32 * P; k < end; k++) {
    float u[L], d[C];
    await(w, k);
    load(u, phase_offset(P) + (k - 32 * P) * L * 128, w.lane);
    dots<FIXED_APPLY>(d, u, a, w.lane);
    UNROLL for (int c = 0; c < C; c++)
      UNROLL for (int i = 0; i < L; i++) a[c][P + i] = fmaf(-d[c], u[i], a[c][P + i]);
  }
  if (L == 1 || w.first < 32 * P + 32) {
    if constexpr (NARROW) {
      factor<P, C>(a, w.first, C / 2, w);
      factor<P, C / 2>(a, w.first + C / 2, C / 2, w);
    } else {
      factor<P, C>(a, w.first, C, w);
    }
  } else if constexpr (L > 1) {
    float row[C];
    UNROLL for (int c = 0; c < C; c++) row[c] = unscale(a[c][P], c, w);
    store_row(row, P, w);
    run<P + 1>(a, w);
  }
}


DEVICE void fetch(float (&a)[C][R], const float *from, const Warp &w) {
  UNROLL for (int r = 0; r < R; r++)
    UNROLL for (int c = 0; c < C; c += 4) {
      float4 q = make_float4(0.f, 0.f, 0.f, 0.f);
      if (w.first < N && (32 * r + 32 <= N || 32 * r + w.lane < N)) q = __ldg((const float4 *)(from + r * 32 * N + c));
      a[c][r] = q.x, a[c + 1][r] = q.y, a[c + 2][r] = q.z, a[c + 3][r] = q.w;
    }
}

// Brings each column to a norm of 0.98 * 2^30, in two steps so that nothing overflows.
DEVICE void normalise(float (&a)[C][R], const Warp &w) {
  float squares[C];
  UNROLL for (int c = 0; c < C; c++) {
    float most = 0.f;
    UNROLL for (int r = 0; r < R; r++) most = fmaxf(most, fabsf(a[c][r]));
    const int exponent = min(max(__reduce_max_sync(~0u, __float_as_int(most)) >> 23, 1), 253);
    w.scales[2 * c + 1] = __int_as_float(exponent << 23);
    squares[c] = 0.f;
    UNROLL for (int r = 0; r < R; r++) {
      a[c][r] *= __int_as_float((254 - exponent) << 23);
      squares[c] = fmaf(a[c][r], a[c][r], squares[c]);
    }
  }
  sum_floats(squares, w.lane);
  UNROLL for (int c = 0; c < C; c++) {
    const float grow = 0.98f * (1 << 30) * fast_rsqrt(fmaxf(squares[c], 1e-20f));
    w.scales[2 * c] = __fdividef(1.f, grow);
    UNROLL for (int r = 0; r < R; r++) a[c][r] *= grow;
  }
  __syncwarp();
}

// Turns the warp's own reflectors into LAPACK's form, and writes them under the rest of its part of R.
DEVICE void write_columns(float *tau, const Warp &w) {
  const int p = w.first / 32, length = R - p, pivot = w.first % 32;
  const char *reflectors = memory + phase_offset(p) + pivot * length * 128;
  float inverse[C], row[C];
#pragma unroll 1
  for (int c = 0; c < C; c++) await(w, w.first + c);
  UNROLL for (int c = 0; c < C; c++) {
    const float head = *(const float *)(reflectors + c * length * 128 + place(length, 0, pivot + c));
    inverse[c] = head != 0.f ? __fdividef(1.f, head) : 0.f;
    if (!TRACE && w.lane == c) tau[w.first + c] = head * head;
  }
#pragma unroll 1
  for (int i = 0; i < length; i++) {
    const char *from = reflectors + place(length, i, w.lane);
    UNROLL for (int c = 0; c < C; c++) row[c] = *(const float *)(from + c * length * 128) * inverse[c];
    if (i == 0) {
      UNROLL for (int c = 0; c < C; c++)
        if (w.lane <= pivot + c) row[c] = unscale(w.tops[c * 32 + w.lane], c, w);
    }
    if (32 * (p + i) + w.lane < N) store_row(row, p + i, w);
  }
}

#if RELAY
// Without a cluster. Each block owns OWN neighbouring groups of columns, and its last warp imports the earlier
// blocks' reflectors through L2. Every reader has a flag of its own for each group, which it lowers again.
constexpr int OWN = WARPS - 1;

DEVICE int reflector_bytes(int group) { return (R - group * C / 32) * 128; }
DEVICE int in_shared(int group) { return phase_offset(group * C / 32) + group * C % 32 * reflector_bytes(group); }
DEVICE int in_mail(int group) { return units_before(group * C / 32) * 4096 + group * C % 32 * reflector_bytes(group); }

DEVICE void export_group(int group, char *mail, unsigned *flags, const Warp &w) {
  const float4 *from = (const float4 *)(memory + in_shared(group)) + w.lane;
  float4 *to = (float4 *)(mail + in_mail(group)) + w.lane;
  const int pieces = C * reflector_bytes(group) / 512;
  __syncwarp();
#pragma unroll 4
  for (int i = 0; i < pieces; i++) __stcg(to + 32 * i, from[32 * i]);
  __syncwarp();
  if (w.lane > w.rank && w.lane < BLOCKS)
    asm volatile("st.release.gpu.global.u32 [%0], 1;" :: "l"(flags + w.lane * GROUPS + group) : "memory");
  __syncwarp();
}

DEVICE void import_groups(const char *mail, unsigned *flags, const Warp &w) {
#pragma unroll 1
  for (int group = 0; group < w.rank * OWN; group++) {
    if (WRAP < R && group * C == 32 * WRAP) await(w, N);
    unsigned *flag = flags + w.rank * GROUPS + group;
#pragma unroll 1
    for (int tries = 0;; tries++) {
      unsigned up;
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(up) : "l"(flag) : "memory");
      if (__all_sync(~0u, up)) break;
      if (tries > (1 << 22)) __trap();
    }
    asm volatile("fence.proxy.async.global;" ::: "memory");
    const int bytes = reflector_bytes(group);
    if (w.lane == 0) {
      UNROLL for (int c = 0; c < C; c++)
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                     :: "r"(w.base + in_shared(group) + c * bytes), "l"(mail + in_mail(group) + c * bytes), "r"(bytes),
                        "r"(w.base + BARRIERS + 8 * (C * group + c)) : "memory");
      *flag = 0;
    }
    __syncwarp();
  }
}

extern "C" __global__ void __launch_bounds__(WARPS * 32, 1)
qr_relay(const float *__restrict__ input, float *__restrict__ h, float *__restrict__ tau, char *mail, unsigned *flags) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const size_t matrix = blockIdx.x / BLOCKS;
  Warp w;
  w.lane = threadIdx.x % 32, w.rank = blockIdx.x % BLOCKS;
  w.first = warp < OWN ? (w.rank * OWN + warp) * C : N;
  w.base = (unsigned)__cvta_generic_to_shared(memory);
  w.tops = (float *)(memory + SCRATCH + warp * SCRATCH_BYTES), w.scales = w.tops + C * 32;
  const size_t corner = matrix * N * N + w.lane * N + w.first;
  w.out = h + corner;
  mail += matrix * units_before(R) * 4096, flags += matrix * BLOCKS * GROUPS;

  float a[C][R];
  fetch(a, input + corner, w);
  static_assert(N < WARPS * 32 && (WRAP == R || OWN * C >= 32 * FREE), "a thread for each barrier, and all pass FREE");
  const int k = threadIdx.x, imported = w.rank * OWN * C;
  if (k <= N) {
    const unsigned barrier = w.base + BARRIERS + 8 * k;
    const int count = k < imported ? 1 : k < N ? 32 : 32 * min(OWN, GROUPS - w.rank * OWN);
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(barrier), "r"(count) : "memory");
    if (k < imported)
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(barrier), "r"(reflector_bytes(k / C)) : "memory");
  }
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
  if (w.first < N) {
    normalise(a, w);
    run<0>(a, w);
    if (w.rank < BLOCKS - 1) export_group(w.first / C, mail, flags, w);
    write_columns(tau + matrix * N, w);
  } else if (warp == OWN) {
    import_groups(mail, flags, w);
  }
}
#else
DEVICE int group_of(int warp, int rank) { return (warp / RUN * BLOCKS + rank) * RUN + warp % RUN; }

extern "C" __global__ void __cluster_dims__(BLOCKS, 1, 1) __launch_bounds__(WARPS * 32, 1)
qr_cluster(const float *__restrict__ input, float *__restrict__ h, float *__restrict__ tau) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const size_t matrix = blockIdx.x / BLOCKS;
  Warp w;
  w.lane = threadIdx.x % 32, w.rank = blockIdx.x % BLOCKS;
  w.first = group_of(warp, w.rank) * C;
  w.base = (unsigned)__cvta_generic_to_shared(memory);
  UNROLL for (int b = 0; b < BLOCKS; b++)
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(w.peers[b]) : "r"(w.base), "r"((w.rank + b) % BLOCKS));
  w.tops = (float *)(memory + SCRATCH + warp * SCRATCH_BYTES), w.scales = w.tops + C * 32;
  const size_t corner = matrix * N * N + w.lane * N + w.first;
  w.out = h + corner;

  float a[C][R];
  fetch(a, input + corner, w);
#pragma unroll 1
  for (int group = warp; group < GROUPS; group += WARPS) {
    const unsigned barriers = w.base + BARRIERS + 8 * C * group;
    const bool local = SEND > 0 && group / RUN % BLOCKS == w.rank;
    if (w.lane == 0) {
      UNROLL for (int c = 0; c < C; c++)
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(barriers + 8 * c), "r"(local ? 32 : 1) : "memory");
    }
    __syncwarp();
    if (!local && w.lane < C)
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                   :: "r"(barriers + 8 * w.lane), "r"((R - group * C / 32) * 128) : "memory");
  }
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
  cluster_arrive();
#if TRACE
  w.start = clock(), w.tau = tau + matrix * N;
#endif
  const bool active = w.first < N;
  if (active) {
    normalise(a, w);
    cluster_wait();
    run<0>(a, w);
    write_columns(tau + matrix * N, w);
    // The block's last warp sees every transfer into this block land before anyone leaves.
    if (group_of(warp + 1, w.rank) >= GROUPS)
#pragma unroll 1
      for (int k = w.first + C; k < N; k++) await(w, k);
  } else {
    cluster_wait();
  }
  if (WRAP < R) {
    if (!active || w.first < 32 * FREE) cluster_arrive();
    if (!active || w.first < 32 * WRAP) cluster_wait();
  }
  cluster_arrive();
  cluster_wait();
}
#endif
#endif
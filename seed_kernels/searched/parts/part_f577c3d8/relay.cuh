// QR of an N x N matrix that stays in registers, for sm_90 and later. Macros: N, WARPS, GROUP, STAGGER, YIELD, TRACE.
//
// Warp w of a matrix owns columns 16w..16w+15, transposed, as mma accumulators. It applies panels 0..w-1 as they
// are published, and then factors its own panel X = [X1; X2] in two publications:
//   1. X itself, as FP16 head and rest. The followers start on Z = X'C at once.
//   2. P1 = inv(R') and P2 = inv(X1 - R), where R'R = X'X with Householder's signs.
// A follower's top rows become R12 = P1 Z, and the others C2 + X2 P2 (R12 - C1). The reflectors are X2 inv(U),
// with X1 - R = V1 U, and are formed off the critical path.
// A panel that fails the test of its condition is factored by plain Householder steps and published again, as
// X = V, P1 = -T', P2 = V1.
//
// Column c of a panel sits at index place(c) of the fragments, so that a lane holds two neighbouring columns.
#pragma once
#include "ptx.cuh"
#include "square.cuh"

constexpr int NT = N / 16, BLOCKS = (NT - 1 + WARPS - 2) / (WARPS - 1);
constexpr int LD = 20, SQUARE = 16 * LD;  // a 16 x 16 matrix in shared memory
// A slot holds X, P1, P2 and a word that is not zero if the panel was rejected.
constexpr int X_BYTES = NT * 1024, REJECTED = X_BYTES + 2 * SQUARE * 4, P_BYTES = 2 * SQUARE * 4 + 16;
constexpr int SLOT_BYTES = X_BYTES + 2688;
// Offsets of four arrays of mbarriers, each with one for each panel.
constexpr int X_READY = 0, P_READY = 256, REJECT_SEEN = 512, SLOT_FREE = 768, BARRIER_BYTES = 1024;
// Limits on diag(G) diag(inv(G)), on the scaled columns of P2, and on diag(G), for the Gram matrix G.
constexpr float MOST_INFLATION = 16.f, MOST_GROWTH = 128.f, LEAST_SQUARE = 4096.f;
static_assert((NT - 1) % GROUP == 0 && BLOCKS <= 4, "");

DEVICE int place(int c) { return (c >> 1) + 8 * (c & 1); }
DEVICE int slot_of(unsigned k) { return BARRIER_BYTES + (BLOCKS > 1 ? k % WARPS : k) * SLOT_BYTES; }
DEVICE int panel_bytes(int k) { return (1 + (NT - k + GROUP - 2) / GROUP * GROUP) * 1024; }

// z = C'X over `count` tiles. Those after the first go in whole groups, which end in tiles of zeros.
DEVICE void project(const float (&c)[NT][8], int count, unsigned at, float (&z)[8]) {
  float sums[3][8] = {};
#pragma unroll
  for (int i = 0; i < NT; ++i) {
    if (i > 1 && (i - 1) % GROUP == 0 && i >= count) break;
    unsigned head[4], rest[4], xh[4], xr[4];
    load_tiles(xh, at + i * 1024), load_tiles(xr, at + i * 1024 + 512);
    split(c[i], head, rest);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      mma_f16(sums[0] + 4 * h, head, xh[2 * h], xh[2 * h + 1], sums[0] + 4 * h);
      mma_f16(sums[1] + 4 * h, head, xr[2 * h], xr[2 * h + 1], sums[1] + 4 * h);
      mma_f16(sums[2] + 4 * h, rest, xh[2 * h], xh[2 * h + 1], sums[2] + 4 * h);
    }
  }
#pragma unroll
  for (int e = 0; e < 8; ++e) z[e] = sums[0][e] + (sums[1][e] + sums[2][e]);
}

// Stores a tile of the warp's own panel. The Gram matrix is sums[0] + sums[1] + sums[1]'.
DEVICE void gram_tile(const unsigned (&head)[4], const unsigned (&rest)[4], unsigned at, float (&sums)[2][8]) {
  store_tiles(head, at), store_tiles(rest, at + 512);
#pragma unroll
  for (int i = 0; i < 4; ++i) {  // eight rows at a time, or the B operands would need moves into register pairs
    mma_f16_short(sums[0] + 4 * (i & 1), head[i & 2], head[i | 1], head[i]);
    mma_f16_short(sums[1] + 4 * (i & 1), rest[i & 2], rest[i | 1], head[i]);
  }
}

// The panel's top tile, as [column][place(row)].
DEVICE void store_top(float *to, const float (&tile)[8]) {
#pragma unroll
  for (int e = 0; e < 8; ++e) to[(e >> 1 & 1) * LD + 8 * (e & 1) + (e & 4)] = tile[e];
}

// to = from + W'X' for one tile of X.
DEVICE void expand_tile(float (&to)[8], const float (&from)[8], const unsigned (&head)[4], const unsigned (&rest)[4],
                        unsigned at) {
  unsigned xh[4], xr[4];
  load_transposed(xh, at), load_transposed(xr, at + 512);
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    mma_f16(to + 4 * h, head, xh[2 * h], xh[2 * h + 1], from + 4 * h);
    mma_f16(to + 4 * h, rest, xh[2 * h], xh[2 * h + 1], to + 4 * h);
    mma_f16(to + 4 * h, head, xr[2 * h], xr[2 * h + 1], to + 4 * h);
  }
}

// Updates the tiles below the first, and moves each up by one, so that the top tile is always c[0].
DEVICE void update(float (&c)[NT][8], int count, unsigned at, const float (&w)[8]) {
  unsigned head[4], rest[4];
  split(w, head, rest);
#pragma unroll
  for (int first = 1; first < NT; first += GROUP) {
    if (first > 1 && first >= count) break;
#pragma unroll
    for (int i = first; i < first + GROUP; ++i)
      if (i < NT) expand_tile(c[i - 1], c[i], head, rest, at + i * 1024);
#pragma unroll
    for (int e = 0; e < 8; ++e) c[first + GROUP < NT ? first + GROUP - 1 : NT - 1][e] = 0.f;
  }
}

// The update that leaves the warp's own panel, which goes to `own`. Each group's products overlap the splitting
// of the group before.
DEVICE void last_update(const float (&c)[NT][8], int count, unsigned at, const float (&w)[8], unsigned own, float *top,
                        float (&sums)[2][8]) {
  unsigned head[4], rest[4], xh[GROUP][4], xr[GROUP][4];
  float held[GROUP][8];
  split(w, head, rest);
#pragma unroll
  for (int e = 0; e < 8; ++e) sums[0][e] = sums[1][e] = 0.f;
#pragma unroll
  for (int j = 0; j < GROUP; ++j) expand_tile(held[j], c[1 + j], head, rest, at + (1 + j) * 1024);
  store_top(top, held[0]);
#pragma unroll
  for (int first = 1 + GROUP; first < NT; first += GROUP) {
    if (first >= count) break;
#pragma unroll
    for (int j = 0; j < GROUP; ++j) {
      split(held[j], xh[j], xr[j]);
      expand_tile(held[j], c[first + j], head, rest, at + (first + j) * 1024);
    }
#pragma unroll
    for (int j = 0; j < GROUP; ++j) gram_tile(xh[j], xr[j], own + j * 1024, sums);
    own += GROUP * 1024;
  }
#pragma unroll
  for (int j = 0; j < GROUP; ++j) {
    split(held[j], xh[j], xr[j]);
    gram_tile(xh[j], xr[j], own + j * 1024, sums);
  }
  const unsigned zeros[4] = {};
  store_tiles(zeros, own + GROUP * 1024), store_tiles(zeros, own + GROUP * 1024 + 512);
}

// A lane's share of a matrix stored as [input][output]. `p` points at its first entry.
DEVICE void load_small(float (&b)[8], const float *p) {
#pragma unroll
  for (int i = 0; i < 8; ++i) b[i] = p[(8 * (i >> 2) + (i & 1)) * LD + 8 * (i >> 1 & 1)];
}

// A 16 x 16 x 16 product in split TF32, which has the range that FP16 lacks.
DEVICE void small_product(float (&y)[8], const float (&x)[8], const float (&b)[8]) {
  float sums[2][8] = {};
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    unsigned head[4], rest[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) split_tf32(x[4 * h + (i >> 1) + 2 * (i & 1)], head[i], rest[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      unsigned h0, h1, r0, r1;
      split_tf32(b[4 * h + 2 * half], h0, r0), split_tf32(b[4 * h + 2 * half + 1], h1, r1);
      mma_tf32(sums[h] + 4 * half, rest, h0, h1);
      mma_tf32(sums[h] + 4 * half, head, r0, r1);
      mma_tf32(sums[h] + 4 * half, head, h0, h1);
    }
  }
#pragma unroll
  for (int e = 0; e < 8; ++e) y[e] = sums[0][e] + sums[1][e];
}

// `to` points at the lane's first entry of the tile.
DEVICE void store_tile(float *to, const float (&v)[8], float even, float odd) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int at = 4 * (i >> 1) + (i & 1);
    *(float2 *)(to + (8 * (i >> 1) + (i & 1)) * N) = make_float2(v[at] * even, v[at + 2] * odd);
  }
}

DEVICE void load8(float *v, const float *from) {
  const float4 a = *(const float4 *)from, b = *(const float4 *)(from + 4);
  v[0] = a.x, v[1] = a.y, v[2] = a.z, v[3] = a.w, v[4] = b.x, v[5] = b.y, v[6] = b.z, v[7] = b.w;
}

DEVICE void store8(float *to, const float *v) {
  *(float4 *)to = make_float4(v[0], v[1], v[2], v[3]);
  *(float4 *)(to + 4) = make_float4(v[4], v[5], v[6], v[7]);
}

// Cholesky of `gram` and Gauss-Jordan of `top` - R, both inverting in place. Lane (c, half) holds rows 2k + half of
// column c. Writes P1 and P2, and leaves in `top` each column as it was at its own step. Half 0 gets R's column in
// `row`, with the diagonal negated. Returns whether the panel is well enough conditioned.
DEVICE bool factor_gram(const float *gram, float *top, float *p, int lane, float (&row)[16], float &my_inverse) {
  const int c = lane & 15, half = lane >> 4;
  float g[8], a[8], squares[8];
  load8(g, gram + c * LD + 8 * half);
  load8(a, top + c * LD + 8 * half);
#pragma unroll
  for (int k = 0; k < 8; ++k) g[k] += gram[(2 * k + half) * LD + place(c)];  // `gram` plus its transpose
  const float my_square = 2.f * gram[c * LD + place(c)];
#pragma unroll
  for (int k = 0; k < 8; ++k) squares[k] = gram[(2 * k + half) * LD + 8 * half + k];  // half of each
  float factor = half ? 0.f : -1.f, inflation = 0.f;
  float diagonal[16], entry[16], root[16];
  my_inverse = 0.f;
#pragma unroll
  for (int step = 0; step <= 16; ++step) {  // Cholesky runs one step ahead
    const int j = step - 1;
    float x[8], y[8], alpha, mine;
    if (step < 16) diagonal[step] = __shfl_sync(FULL, g[step >> 1], step + 16 * (step & 1));
    if (j >= 0) alpha = __shfl_sync(FULL, a[j >> 1], j + 16 * (j & 1));
    if (step < 16) entry[step] = __shfl_sync(FULL, g[step >> 1], c + 16 * (step & 1));
    if (j >= 0) mine = __shfl_sync(FULL, a[j >> 1], c + 16 * (j & 1));
#pragma unroll
    for (int k = 0; k < 8; ++k)
      if (k >= (step + 1) / 2) y[k] = __shfl_sync(FULL, g[k], step, 16);
    if (j >= 0) {
#pragma unroll
      for (int k = 0; k < 8; ++k) x[k] = __shfl_sync(FULL, a[k], j, 16);
      if (c == j) store8(top + c * LD + 8 * half, a);
    }
    if (step < 16) {
      root[step] = fast_rsqrt(diagonal[step]);
      const float q = (c == step ? 0.f : entry[step]) * (root[step] * root[step]);
#pragma unroll
      for (int k = 0; k < 8; ++k)
        if (k >= (step + 1) / 2) g[k] -= y[k] * q;
    }
    if (j >= 0) {
      const float signed_root = copysignf(root[j], alpha), r = entry[j] * signed_root;
      const float inverse = fast_rcp(diagonal[j] * signed_root + alpha);
      const float u = (c == j ? 0.f : c > j ? mine + r : mine) * inverse;
#pragma unroll
      for (int k = 0; k < 8; ++k) a[k] -= x[k] * u;
      // Column j now stands for the inverse's column, times minus the pivot.
      a[j >> 1] = half == (j & 1) ? (c == j ? -1.f : u) : a[j >> 1];
      my_inverse = c == j ? inverse : my_inverse;
      factor = lane == 16 + j ? root[j] * root[j] : factor;
      row[j] = (c == j ? -r : r) * factor;
      inflation += row[j] * row[j];
    }
  }
  if (half) store8(p + place(c) * LD, row), store8(p + place(c) * LD + 8, row + 8);
  float growth[2] = {};
#pragma unroll
  for (int k = 0; k < 8; ++k) {
    a[k] *= -my_inverse;
    growth[k & 1] += a[k] * a[k] * squares[k];
  }
  store8(p + SQUARE + c * LD + 8 * half, a);
  return __all_sync(FULL, (growth[0] + growth[1] <= MOST_GROWTH / 2) & (my_square >= LEAST_SQUARE) &
                              (!half | (inflation * my_square <= MOST_INFLATION)));
}

// The slow path: Householder steps on the panel in `slot`, which ends up holding V, -T' and V1.
DEVICE void factor_plainly(char *slot, int count, float *corner, float *tau, float restore, int lane) {
  const int c = lane & 15, half = lane >> 4, s = place(c), rows = 16 * count;
  float *f = (float *)slot, *p = (float *)(slot + X_BYTES);
  char *packed = slot + (2 * half + (s >> 3)) * 128 + (s & 7) * 16;  // rows 8 half..8 half + 7 of column c
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    const uint4 h = *(uint4 *)(packed + i * 1024), r = *(uint4 *)(packed + i * 1024 + 512);
    const unsigned head[4] = {h.x, h.y, h.z, h.w}, rest[4] = {r.x, r.y, r.z, r.w};
    __syncwarp();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const float2 a = unpack(head[k]), b = unpack(rest[k]);
      f[(16 * i + 8 * half + 2 * k) * 16 + c] = a.x + b.x;
      f[(16 * i + 8 * half + 2 * k + 1) * 16 + c] = a.y + b.y;
    }
  }
  __syncwarp();
#pragma unroll 1
  for (int j = 0; j < 16; ++j) {
    float dot = 0.f;
#pragma unroll 4
    for (int r = j + 1 + half; r < rows; r += 2) dot += f[r * 16 + j] * f[r * 16 + c];
    dot += __shfl_xor_sync(FULL, dot, 16);
    const float tail = __shfl_sync(FULL, dot, j), alpha = f[j * 16 + j], top = f[j * 16 + c];
    const bool reflects = tail > 1e-24f;
    const float total = alpha * alpha + tail, signed_root = copysignf(fast_rsqrt(total), alpha);
    const float pivot = total * signed_root + alpha;
    const float inverse = reflects ? fast_rcp(pivot) : 0.f, t = reflects ? pivot * signed_root : 0.f;
    const float w = top + dot * inverse, u = t * w * inverse;
    __syncwarp();
    if (c > j) {
#pragma unroll 2
      for (int r = j + 1 + half; r < rows; r += 2) f[r * 16 + c] -= f[r * 16 + j] * u;
      if (!half) f[j * 16 + c] = top - t * w;
    }
    __syncwarp();
#pragma unroll 1
    for (int r = j + 1 + lane; r < rows; r += 32) f[r * 16 + j] *= inverse;
    if (lane == j) f[j * 16 + j] = reflects ? -total * signed_root : alpha, tau[j] = t;
    float sum = 0.f;
#pragma unroll 1
    for (int q = 0; q < j; ++q) sum += p[s * LD + place(q)] * __shfl_sync(FULL, w, q);
    if (!half) p[s * LD + place(j)] = c < j ? -t * sum : c == j ? -t : 0.f;
    __syncwarp();
  }
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    float v[8];
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      const int r = 16 * i + 8 * half + k;
      const float value = f[r * 16 + c];
      corner[r * N + c] = r <= c ? value * restore : value;
      v[k] = r < c ? 0.f : r == c ? 1.f : value;
    }
    if (i == 0) store8(p + SQUARE + s * LD + 8 * half, v);
    unsigned head[4], rest[4];
    split(v, head, rest);
    __syncwarp();
    *(uint4 *)(packed + i * 1024) = make_uint4(head[0], head[1], head[2], head[3]);
    *(uint4 *)(packed + i * 1024 + 512) = make_uint4(rest[0], rest[1], rest[2], rest[3]);
  }
}

#if TRACE  // cycles since the block's start, as [matrix][warp][8], after the end of tau
#define STAMP(i) if (lane == 0) taus[gridDim.x / BLOCKS * N + (matrix * NT + w) * 8 + i] = (unsigned)clock() - began
#else
#define STAMP(i)
#endif

// Carries panels to the later blocks of a matrix through global memory. Lane 0 does all of the work.
// A panel has two flags for each receiving block, which clears them: X is there, and P is there (2 if plain).
struct Link {
  char *shared, *mail;
  int *flags;
  unsigned base;
  int rank, lane;

  DEVICE void put(int k, int offset, int bytes) const {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
                 :: "l"(mail + k * SLOT_BYTES + offset), "r"(base + slot_of(k) + offset), "r"(bytes) : "memory");
  }

  DEVICE void signal(int k, int which, int value) const {
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0; fence.acq_rel.gpu;" ::: "memory");
    for (int other = rank + 1; other < BLOCKS; ++other)
      asm volatile("st.relaxed.gpu.global.s32 [%0], %1;" :: "l"(flags + 8 * k + 2 * other + which), "r"(value) : "memory");
  }

  // `settled`: the panel is this warp's own, and already in its final form.
  DEVICE void send(int k, bool settled, bool plain = false) const {
    if (lane == 0) {
      if (!settled) wait(base + X_READY + 8 * k, 0);
      put(k, 0, panel_bytes(k));
      signal(k, 0, 1);
      if (!settled) {
        wait(base + P_READY + 8 * k, 0);
        plain = *(float *)(shared + slot_of(k) + REJECTED) != 0.f;
        if (plain) {
          arrive(base + REJECT_SEEN + 8 * k);
          wait(base + P_READY + 8 * k, 1);
          put(k, 0, panel_bytes(k));
        }
      }
      put(k, X_BYTES, P_BYTES);
      signal(k, 1, 1 + plain);
    }
    __syncwarp();
  }

  DEVICE int take_flag(int k, int which) const {
    int *flag = flags + 8 * k + 2 * rank + which, value = 0;
#pragma unroll 1
    for (int tries = 0; !value; ++tries) {
      asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
      if (tries > (1 << 22)) __trap();
    }
    asm volatile("fence.proxy.async.global;" ::: "memory");
    return value;
  }

  DEVICE void get(int k, int offset, int bytes, int barriers) const {
    const unsigned barrier = base + barriers + 8 * k;
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(barrier), "r"(bytes) : "memory");
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :: "r"(base + slot_of(k) + offset), "l"(mail + k * SLOT_BYTES + offset), "r"(bytes), "r"(barrier)
                 : "memory");
  }

  // Stands in for the owners of the earlier blocks' panels.
  DEVICE void receive(int panels) const {
    if (lane != 0) return;
#pragma unroll 1
    for (int k = 0; k < panels; ++k) {
      if (k >= WARPS) wait(base + SLOT_FREE + 8 * (k - WARPS), 0);
      take_flag(k, 0);
      get(k, 0, panel_bytes(k), X_READY);
      if (take_flag(k, 1) == 2) {
        *(float *)(shared + slot_of(k) + REJECTED) = 1.f;
        arrive(base + P_READY + 8 * k);
        wait(base + REJECT_SEEN + 8 * k, 0);
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        get(k, 0, panel_bytes(k), X_READY);
      }
      get(k, X_BYTES, P_BYTES, P_READY);
    }
    for (int k = 0; k < panels; ++k) *(int2 *)(flags + 8 * k + 2 * rank) = make_int2(0, 0);
  }
};

// The work of one block. With several blocks for a matrix, the launch must be cooperative.
DEVICE void relay(const float *__restrict__ in, float *__restrict__ out, float *__restrict__ taus, size_t matrix,
                  char *shared, char *mail, int *flags) {
  const unsigned base = shared_address(shared), began = (unsigned)clock();
  const int lane = threadIdx.x & 31, warp = __shfl_sync(FULL, threadIdx.x >> 5, 0), g = lane >> 2, t = lane & 3;
  // The block owns panels first..end-1. In all blocks but the first, the last warp receives the earlier ones.
  const int rank = blockIdx.x % BLOCKS, first = rank ? 1 + rank * (WARPS - 1) : 0, w = first + warp;
  const int end = min(NT, WARPS + rank * (WARPS - 1));
  const bool exports = rank < BLOCKS - 1;
  const Link link{shared, mail + matrix * NT * SLOT_BYTES, flags + matrix * NT * 8, base, rank, lane};

  // The first columns are needed first. Their warps load at once, while the others set up and then hold back.
  if (w >= 2) {
    if (warp >= 2 && lane == 0) {
#pragma unroll 1
      for (int k = warp - 2; k < end; k += WARPS - 2) {
        init_barrier(base + X_READY + 8 * k, 1);
        init_barrier(base + P_READY + 8 * k, 1);
        init_barrier(base + REJECT_SEEN + 8 * k, end - max(k + 1, first) + (exports && k > first));
        if (BLOCKS > 1) init_barrier(base + SLOT_FREE + 8 * k, end - first);
      }
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
    __syncwarp();
    asm volatile("barrier.sync 0;" ::: "memory");
    if (w >= end) {
      if (BLOCKS > 1 && warp == WARPS - 1) link.receive(first);
      return;
    }
    if (STAGGER > 0)
      while ((unsigned)clock() - began < (w >> 1) * STAGGER) __nanosleep(40);
  }

  const size_t first_entry = matrix * N * N + 2 * t * N + 16 * w + 2 * g;
  float c[NT][8], even = 0.f, odd = 0.f;  // in the end, what restores the scales of the lane's two columns
#pragma unroll
  for (int i = 0; i < NT; ++i)
#pragma unroll
    for (int q = 0; q < 4; ++q) {
      const int at = 4 * (q >> 1) + (q & 1);
      asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v2.f32 {%0, %1}, [%2];"
                   : "=f"(c[i][at]), "=f"(c[i][at + 2])
                   : "l"(in + first_entry + (16 * i + 8 * (q >> 1) + (q & 1)) * N));
    }
  if (w < 2) asm volatile("barrier.sync 0;" ::: "memory");
#pragma unroll
  for (int i = 0; i < NT; ++i) {
    even = fmaxf(even, fmaxf(fmaxf(fabsf(c[i][0]), fabsf(c[i][1])), fmaxf(fabsf(c[i][4]), fabsf(c[i][5]))));
    odd = fmaxf(odd, fmaxf(fmaxf(fabsf(c[i][2]), fabsf(c[i][3])), fmaxf(fabsf(c[i][6]), fabsf(c[i][7]))));
  }
#pragma unroll
  for (int d = 1; d < 4; d *= 2) {
    even = fmaxf(even, __shfl_xor_sync(FULL, even, d));
    odd = fmaxf(odd, __shfl_xor_sync(FULL, odd, d));
  }
  float shrink_even, shrink_odd;
  powers_of_two(even, shrink_even, even), powers_of_two(odd, shrink_odd, odd);
#pragma unroll
  for (int i = 0; i < NT; ++i)
#pragma unroll
    for (int e = 0; e < 8; ++e) c[i][e] *= e & 2 ? shrink_odd : shrink_even;
  const int count = NT - w, column = lane & 15, slot = slot_of(w);
  const float from_even = __shfl_sync(FULL, even, column >> 1 << 2), from_odd = __shfl_sync(FULL, odd, column >> 1 << 2);
  const float restore = column & 1 ? from_odd : from_even;
  STAMP(0);

  // Follow the panels on the left. The last update also stores this warp's panel and finds its Gram matrix.
  float *to = out + first_entry;
  float *gram = (float *)(shared + BARRIER_BYTES + WARPS * SLOT_BYTES) + warp * 2 * SQUARE, *top = gram + SQUARE;
  float sums[2][8];
  if (w == 0) {
    store_top(top + 2 * g * LD + t, c[0]);
#pragma unroll
    for (int e = 0; e < 8; ++e) sums[0][e] = sums[1][e] = 0.f;
#pragma unroll
    for (int i = 0; i < NT; ++i) {
      unsigned head[4], rest[4];
      split(c[i], head, rest);
      gram_tile(head, rest, base + slot + lane * 16 + i * 1024, sums);
    }
  } else {
    const int swapped = (lane & 7) * 16 + (lane & 8) * 32 + (lane & 16) * 8;  // 8 x 8 tiles in the order 0, 2, 1, 3
    float weights[8];
#pragma unroll 1
    for (int k = 0, plain = 0;;) {
      const int from = slot_of(k);
      const float *p = (const float *)(shared + from + X_BYTES);
      float z[8], b[8], y[8];
      wait(base + X_READY + 8 * k, plain);
      project(c, NT - k, base + from + swapped, z);
      if (BLOCKS > 1 && k == w - 1 && w >= WARPS) wait(base + SLOT_FREE + 8 * (w - WARPS), 0);
      STAMP(1);
      wait(base + P_READY + 8 * k, plain);
      STAMP(2);
      const bool rejected = p[2 * SQUARE] != 0.f;
      load_small(b, p + 2 * t * LD + g);
      small_product(y, z, b);
      load_small(b, p + SQUARE + 2 * t * LD + g);
      if (rejected) {
        warp_arrive(base + REJECT_SEEN + 8 * k, lane);
        plain = 1;
        continue;
      }
      if (!plain) {
#pragma unroll
        for (int e = 0; e < 8; ++e) z[e] = y[e] - c[0][e];
        small_product(weights, z, b);
        store_tile(to, y, even, odd);
      } else {
        small_product(z, y, b);
#pragma unroll
        for (int e = 0; e < 8; ++e) weights[e] = y[e], z[e] += c[0][e];
        store_tile(to, z, even, odd);
      }
      to += 16 * N, plain = 0, ++k;
      if (k == w) break;
      // Leave the scheduler to the warp that is next, if it is on this one.
      if (YIELD && k >= first && (w - k) % 4 == 0) wait(base + X_READY + 8 * k, 0);
      update(c, NT - k + 1, base + from + lane * 16, weights);
      if (BLOCKS > 1 && k <= first) warp_arrive(base + SLOT_FREE + 8 * (k - 1), lane);
    }
    STAMP(3);
    last_update(c, count + 1, base + slot_of(w - 1) + lane * 16, weights, base + slot + lane * 16,
                top + 2 * g * LD + t, sums);
    if (BLOCKS > 1 && w == first) warp_arrive(base + SLOT_FREE + 8 * (w - 1), lane);
  }

  // Factor this warp's own panel.
  float *corner = out + matrix * N * N + 16 * w * (N + 1), *tau = taus + matrix * N + 16 * w;
  if (count == 1) {
    float placed[16], a[16];
    __syncwarp();
    load8(placed, top + column * LD), load8(placed + 8, top + column * LD + 8);
#pragma unroll
    for (int i = 0; i < 16; ++i) a[i] = placed[place(i)];
    factor_square<16>(a, column, lane < 16, corner, N, tau, restore);
    STAMP(7);
  } else {
    float *p = (float *)(shared + slot + X_BYTES);
    float row[16], inverse;
#pragma unroll
    for (int e = 0; e < 8; e += 2)
      *(float2 *)(gram + (2 * g + (e >> 1 & 1)) * LD + 2 * (e & 4) + 2 * t) =
          make_float2(0.5f * sums[0][e] + sums[1][e], 0.5f * sums[0][e + 1] + sums[1][e + 1]);
    warp_arrive(base + X_READY + 8 * w, lane);
    STAMP(5);
    const bool sound = factor_gram(gram, top, p, lane, row, inverse);
    if (lane == 0) p[2 * SQUARE] = sound ? 0.f : 1.f;
    warp_arrive(base + P_READY + 8 * w, lane);
    STAMP(6);

    if (!sound) {
      wait(base + REJECT_SEEN + 8 * w, 0);
      factor_plainly(shared + slot, count, corner, tau, restore, lane);
      if (lane == 0) p[2 * SQUARE] = 0.f;
      warp_arrive(base + X_READY + 8 * w, lane);
      warp_arrive(base + P_READY + 8 * w, lane);
    }
    // A block's first panel is sent by its owner, and each of the others by the warp before its owner.
    if (exports && w == first) link.send(w, true, !sound);
    if (sound) {
      float u[8];  // inv(U), scaled into FP16's range
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const int j = 2 * g + (e >> 1 & 1), i = 4 * t + 2 * (e & 1) + (e >> 2);
        const float x = top[j * LD + 2 * (e & 4) + 2 * t + (e & 1)];
        u[e] = (i < j ? -x : i == j ? 1.f : 0.f) * (1024.f * __shfl_sync(FULL, inverse, j));
      }
      if (lane < 16) {
        float placed[16], beta = 1.f;
        load8(placed, top + lane * LD), load8(placed + 8, top + lane * LD + 8);
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          beta = i == lane ? row[i] : beta;
          corner[i * N + lane] = i > lane ? placed[place(i)] * inverse : (i == lane ? -row[i] : row[i]) * restore;
        }
        tau[lane] = 1.f + fabsf(top[lane * LD + place(lane)] * fast_rcp(beta));
      }
      unsigned head[4], rest[4];
      split(u, head, rest);
#pragma unroll 3
      for (int i = 1; i < count; ++i) {
        const float zeros[8] = {};
        float v[8];
        expand_tile(v, zeros, head, rest, base + slot + lane * 16 + i * 1024);
        store_tile(to + i * 16 * N, v, 1.f / 1024, 1.f / 1024);
      }
    }
    STAMP(7);
    if (exports && w + 1 < end) link.send(w + 1, false);
  }
}

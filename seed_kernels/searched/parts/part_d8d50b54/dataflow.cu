// The kernels of dataflow.py. Macros: N, POOL (tiles for each matrix), LAST_TILE, TRACE.
#include "householder.cuh"
#include "tiles.cuh"

constexpr int TILES = N / 128, SLOTS = 6, WARPS = 8;
constexpr int INPUT_TILES = TILES * TILES;  // the first of the pool, which prepare_tiles fills
enum { CHOLESKY, R_ROW, LU, U_ROW, L_COLUMN, PROBE, SCHUR };

// acc = first + Σ gram_x gram_yᵀ - Σ x yᵀ + extra. A diagonal task factors acc and writes `inverse`. The others
// multiply by it. (row, column) is the block of H. Tiles are numbered within the matrix, and -1 is none.
struct __align__(16) Task { int kind, matrix, row, column, first, gram_x, gram_y, grams, x, y, count, extra, inverse, out, index, urgent; };

// Cleared by every call.
struct State {
  int *base, batch;
  DEV int *next_task() const { return base; }
  DEV int *timed_out() const { return base + 1; }
  DEV int *rejected(int matrix) const { return base + 32 + matrix; }
  DEV int *arrivals(int matrix) const { return base + 48 + matrix; }  // the general path's barrier
  DEV int *flags(int matrix) const { return base + 64 + matrix * POOL; }  // the warps that have written a tile
  DEV float *tails(int matrix) const { return (float *)flags(batch) + matrix * 2 * N; }  // ‖v‖² - 1
  DEV float *growth(int matrix) const { return tails(matrix) + N; }
  DEV int size() const { return 64 + batch * (POOL + 2 * N); }
};
struct Columns {
  float *base;
  DEV float *unscale(int matrix) const { return base + matrix * (2 + 4 * TILES) * N; }
  DEV float *gram(int matrix) const { return unscale(matrix) + N; }  // squared norms at the stage's start
  DEV float2 *norms(int matrix) const { return (float2 *)(unscale(matrix) + 2 * N); }  // Σ|a|, Σa² by 64 rows
};

// Scales each column to a norm near 10, judged by its top. finish_columns checks the true norm.
extern "C" __global__ void __launch_bounds__(256) prepare_tiles(const float *__restrict__ a, uint4 *__restrict__ pool, int *state_base, float *column_base, int batch) {
  const State state{state_base, batch};
  const Columns columns{column_base};
  const int matrix = batch - 1 - blockIdx.z;  // the first to be needed is the last to pass through the L2 cache
  const int j = blockIdx.x, r = blockIdx.y, c = threadIdx.x & 127, part = threadIdx.x >> 7;
  const int id = ((matrix * TILES + r) * TILES + j) * 256 + threadIdx.x;
  if (id < state.size()) state_base[id] = 0;
  a += (size_t)matrix * N * N + j * 128 + c;
  float top = 0, x[64];
#pragma unroll
  for (int i = 0; i < 64; i++) x[i] = __ldcs(a + (r * 128 + part * 64 + i) * N);
#pragma unroll
  for (int i = 0; i < 16; i++) top += fabsf(__ldg(a + i * N));
  const int exponent = min(max(__float_as_int(top * (N > 2048 ? 0.6f : 0.42f)) >> 23, 1), 253);
  const float scale = __int_as_float((254 - exponent) << 23);
  if (r == 0 && part == 0) columns.unscale(matrix)[j * 128 + c] = __int_as_float(exponent << 23);
  uint4 *tile = pool + (size_t)(matrix * POOL + j * TILES + r) * 2048;
  float sum = 0, squares = 0;
#pragma unroll
  for (int i = 0; i < 64; i++) x[i] *= scale, sum += fabsf(x[i]), squares += x[i] * x[i];
#pragma unroll
  for (int i = 0; i < 8; i++) tile[(part * 8 + i) * 128 + c] = pack(x + 8 * i);
  columns.norms(matrix)[(2 * r + part) * N + j * 128 + c] = make_float2(sum, squares);
}

// A slot holds one tile, or half of each of two tiles.
struct Ring {
  unsigned memory, barriers;
  int slot, phase;
  DEV unsigned data() const { return memory + slot * TILE_BYTES; }
  DEV unsigned full() const { return barriers + 8 * slot; }
  DEV unsigned empty() const { return barriers + 8 * (SLOTS + slot); }
  DEV unsigned mail_full() const { return barriers + 16 * SLOTS; }
  DEV unsigned mail_empty() const { return barriers + 16 * SLOTS + 8; }
  DEV unsigned staged() const { return barriers + 16 * SLOTS + 16; }  // a result is stored, and awaits its flag
  DEV unsigned drained() const { return barriers + 16 * SLOTS + 24; }
  DEV void advance() { if (++slot == SLOTS) slot = 0, phase ^= 1; }
};

DEV void record(u64 *trace, int index, int event) {
#if TRACE
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  if (threadIdx.x == 0) trace[4 * index + event] = now;
#endif
}

// Loads `count` pairs of tiles as they become ready, or single tiles. `known` says that all are ready.
// Lanes i and 16 + i watch the two tiles of a pair, so that a poll is one trip to the L2 cache.
template <bool PAIRS> DEV void feed(Ring &ring, const char *pool, const int *flags, int *rejected, int x, int y, int count, bool known, int lane) {
  const int row = lane < 16 ? x : y;
  int watched = 0;
  bool has = false;
  unsigned ready = 0;
  for (int i = 0; i < count; i++) {
    if (i % 16 == 0) {
      watched = i + (lane & 15);
      has = watched >= count || known;
      ready = __ballot_sync(ALL, has);
    }
    const unsigned pair = 0x10001u << (i & 15);
    if ((ready & pair) != pair) {
      for (int polls = 1;; polls++) {
        if (!has) has = load_acquire(flags + row + watched) >= WARPS;
        ready = __ballot_sync(ALL, has);
        if ((ready & pair) == pair) break;
        // A wait that runs out rejects the batch, and ends all other waits.
        if (polls % 256 == 0 && __any_sync(ALL, polls >= 1 << 20 || load_acquire(rejected))) {
          atomicExch(rejected, 2);
          break;
        }
      }
      __syncwarp();
      asm volatile("fence.proxy.async.global;" ::: "memory");
    }
    const char *from_x = pool + (size_t)(x + i) * TILE_BYTES, *from_y = pool + (size_t)(y + i) * TILE_BYTES;
#pragma unroll
    for (int part = 0; part < (PAIRS ? 2 : 1); part++) {
      barrier_wait(ring.empty(), ring.phase ^ 1);
      if (lane == 0) {
        barrier_expect(ring.full(), TILE_BYTES);
        bulk_copy(ring.data(), from_x + part * 16384, PAIRS ? 16384 : TILE_BYTES, ring.full());
        if (PAIRS) bulk_copy(ring.data() + 16384, from_y + part * 16384, 16384, ring.full());
      }
      __syncwarp();
      ring.advance();
    }
  }
}

template <int SIGN> DEV void add_products(float (&acc)[64], Ring &ring, int count, int w, int lane) {
  if (count <= 0) return;  // with ==, ptxas serialises every wgmma
  unsigned previous = 0;
  pin(acc);
#pragma unroll 1
  for (int i = 0; i < 2 * count; i++) {
    barrier_wait(ring.full(), ring.phase);
    const u64 x = descriptor(ring.data() + (w >> 2) * 1024), y = descriptor(ring.data() + 16384);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < 4; k++) wgmma<SIGN>(acc, x + 256 * k, y + 256 * k);
    wgmma_commit();
    wgmma_wait<1>();
    if (i > 0 && lane == 0) barrier_arrive(previous);
    previous = ring.empty();
    ring.advance();
  }
  wgmma_wait<0>();
  pin(acc);
  if (lane == 0) barrier_arrive(previous);
}

DEV void add_tile(float (&acc)[64], Ring &ring, bool transposed, int w, int lane) {
  barrier_wait(ring.full(), ring.phase);
  uint4 f[8];
  if (transposed) {
#pragma unroll
    for (int q = 0; q < 8; q++) f[q] = load_fragment<true>(ring.data(), w, q, lane);
  } else {
#pragma unroll
    for (int q = 0; q < 8; q++) f[q] = load_fragment<false>(ring.data(), w, q, lane);
  }
#pragma unroll
  for (int q = 0; q < 8; q++) {
    float x[8];
    unpack(x, f[q]);
#pragma unroll
    for (int e = 0; e < 8; e++) acc[8 * q + e] += x[e];
  }
  // Without this fence the arrival can overtake the loads above, and the next bulk copy overwrites their tile.
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  pin(acc);
  __syncwarp();
  if (lane == 0) barrier_arrive(ring.empty());
  ring.advance();
}

// acc = acc Yᵀ for the tile Y that has arrived in the current slot.
DEV void solve(float (&acc)[64], Ring &ring, int lane) {
  uint4 f[8];
#pragma unroll
  for (int q = 0; q < 8; q++) {
    f[q] = pack(acc + 8 * q);
    asm volatile("" : "+r"(f[q].x), "+r"(f[q].y), "+r"(f[q].z), "+r"(f[q].w)::"memory");
  }
#pragma unroll
  for (int i = 0; i < 64; i++) acc[i] = 0;
  pin(acc);
  barrier_wait(ring.full(), ring.phase);
  const u64 y = descriptor(ring.data());
  wgmma_fence();
#pragma unroll
  for (int q = 0; q < 8; q++) wgmma(acc, f[q], y + 256 * q);
  wgmma_commit();
  wgmma_wait<0>();
  pin(acc);
  if (lane == 0) barrier_arrive(ring.empty());
  ring.advance();
}

// A fragment with `diagonal` on its diagonal and `below` under it.
DEV uint4 triangle(float diagonal, float below, int lane) {
  float x[8];
#pragma unroll
  for (int e = 0; e < 8; e++) {
    const int i = row_of(e, lane), j = column_of(e, lane);
    x[e] = i == j ? diagonal : i > j ? below : 0.0f;
  }
  return pack(x);
}

// One warp's LU of a 16×16 block, which yields U⁻ᵀ, L⁻¹ and L. L has a unit diagonal, or for Cholesky that of U.
// The block is scaled to I + F. Newton's method then finds triangles with (I + P)(I + F)(I + Q) = I + E and E = 0,
// in two or three rounds. FP16 suffices, as it holds only the differences from I.
// A block that does not converge yields NaN, which rejects its matrix.
DEV void factor_block(const float *z, bool cholesky, int lane, uint4 &u_inverse, uint4 &l_inverse, uint4 &l) {
  constexpr int MOST_ROUNDS = 8;
  constexpr float CONVERGED = 4e-5f;  // for the sum of four squares of E, before a step that squares E again
  const int g = lane >> 2, t = lane & 3;
  unsigned column_scales[2];
  float by_row[2], x[8];
#pragma unroll
  for (int high = 0; high < 2; high++) {
    const float pivot = g & 1 ? z[6 * high + 1] : z[6 * high];
    const float scale = cholesky ? inverse_root(pivot) : reciprocal(pivot);
    column_scales[high] = pack2(__shfl_sync(ALL, scale, 9 * t), __shfl_sync(ALL, scale, 9 * t + 4));
    by_row[high] = __half2float(__float2half_rn(__shfl_sync(ALL, cholesky ? scale : 1.0f, 4 * g + (g >> 1))));
  }
  const uint4 by_column = make_uint4(column_scales[0], column_scales[0], column_scales[1], column_scales[1]);
  unpack(x, by_column);
#pragma unroll
  for (int e = 0; e < 8; e++) x[e] = z[e] * by_row[e >> 1 & 1] * x[e] - (row_of(e, lane) == column_of(e, lane));
  const uint4 f = pack(x), ft = transpose(f), identity = triangle(1, 0, lane);

  // The parts of -E that P and Qᵀ take.
  const uint4 p_share = triangle(cholesky ? -0.5f : 0.0f, -1, lane), qt_share = triangle(cholesky ? -0.5f : -1.0f, -1, lane);
  uint4 p = times(f, p_share), qt = times(ft, qt_share);
  bool converged = false;
#pragma unroll 1
  for (int round = 0; round < MOST_ROUNDS && !converged; round++) {
    const uint4 pt = transpose(p), q = transpose(qt);
    const uint4 right = multiply_add(plus(ft, qt), qt, f), et = multiply_add(plus(right, pt), right, p);
    const uint4 qt_step = times(et, qt_share), p_step = times(transpose(et), p_share);
    qt = multiply_add(plus(qt, qt_step), qt_step, q);
    p = multiply_add(plus(p, p_step), p_step, pt);
    const float2 squares = unpack2(fma2(et.x, et.x, fma2(et.y, et.y, fma2(et.z, et.z, times2(et.w, et.w)))));
    converged = __all_sync(ALL, squares.x < CONVERGED && squares.y < CONVERGED);
  }
  if (!converged) qt.x = qt.w = 0x7fff7fffu;

  u_inverse = times_plus(qt, by_column, times(identity, by_column));
  l_inverse = cholesky ? times_plus(p, by_column, times(identity, by_column)) : plus(p, identity);
  unpack(x, multiply_add(plus(f, transpose(qt)), f, qt));
#pragma unroll
  for (int e = 0; e < 8; e++) x[e] = (x[e] + (row_of(e, lane) == column_of(e, lane))) * reciprocal(by_row[e >> 1 & 1]);
  l = pack(x);
}

DEV void sync_consumers() { asm volatile("bar.sync 1, 256;" ::: "memory"); }
DEV void sync_with_pivot_warp() { asm volatile("bar.sync 2, 288;" ::: "memory"); }

// A 16×16 block in FP32, on its way from one warp to another.
struct Block {
  float4 halves[2][32];
  DEV void put(const float *x, int lane) {
    halves[0][lane] = make_float4(x[0], x[1], x[2], x[3]), halves[1][lane] = make_float4(x[4], x[5], x[6], x[7]);
  }
  DEV void get(float *x, int lane) const {
    const float4 a = halves[0][lane], b = halves[1][lane];
    x[0] = a.x, x[1] = a.y, x[2] = a.z, x[3] = a.w, x[4] = b.x, x[5] = b.y, x[6] = b.z, x[7] = b.w;
  }
};
struct PivotJob {
  Block first;
  int kind;  // negative at the end
};

// Overlays the ring, which is idle during a diagonal task.
struct Sweep {
  uint4 down[8][8][32];    // [p][w]: block (w, p) of L if w > p, or else of U⁻¹
  uint4 across[8][8][32];  // [p][w]: block (w, p) of Uᵀ if w > p, or else of L⁻ᵀ
  uint4 diagonal[8][32], raw[8][32], inverses[8][2][32];
  // Before step p: blocks (p + 1, p), (p, p + 1)ᵀ and (p + 1, p + 1).
  uint4 left[7][32], above[7][32];
  Block next[7];
};

DEV uint4 negate(uint4 f) {
  const unsigned SIGNS = 0x80008000u;
  return make_uint4(f.x ^ SIGNS, f.y ^ SIGNS, f.z ^ SIGNS, f.w ^ SIGNS);
}

// The chain of factor_tile. It updates the next pivot block itself, and factors it while the others update the rest.
DEV void factor_pivots(Sweep &sweep, const PivotJob &job, int lane) {
  for (;;) {
    sync_with_pivot_warp();
    const int kind = __shfl_sync(ALL, job.kind, 0);
    if (kind < 0) return;
    float z[8];
    job.first.get(z, lane);
#pragma unroll 1
    for (int p = 0;; p++) {
      uint4 u_inverse, l_inverse, l;
      factor_block(z, kind == CHOLESKY, lane, u_inverse, l_inverse, l);
      sweep.inverses[p][0][lane] = u_inverse;
      sweep.inverses[p][1][lane] = l_inverse;
      sweep.diagonal[p][lane] = l;
      sync_with_pivot_warp();
      if (p == 7) break;
      const uint4 left = sweep.left[p][lane], above = sweep.above[p][lane];
      sweep.next[p].get(z, lane);
      multiply_add(z, z, multiply(left, u_inverse), multiply(above, l_inverse));
    }
  }
}

// A Gauss-Jordan sweep by blocks, which yields L and U, and stores both inverses as they arise.
// The accumulator's blocks rotate, so that the pivot column is always the first.
DEV void factor_tile(float (&acc)[64], Sweep &sweep, PivotJob &job, int kind, unsigned *u_inverse, unsigned *l_inverse, int w, int lane) {
  if (w == 0) job.first.put(acc, lane), job.kind = kind;
  sync_with_pivot_warp();
#pragma unroll 1
  for (int p = 0; p < 8; p++) {
    const uint4 own = pack(acc);
    if (w == p) {
      if (p < 7) sweep.above[p][lane] = transpose(pack(acc + 8));
#pragma unroll
      for (int q = 1; q < 8; q++) sweep.raw[(p + q) & 7][lane] = pack(acc + 8 * q);
    } else if (w == p + 1) {
      sweep.left[p][lane] = negate(own);
      sweep.next[p].put(acc + 8, lane);
    }
    sync_with_pivot_warp();
    const uint4 first = sweep.inverses[p][0][lane], second = sweep.inverses[p][1][lane];
    uint4 down, across;
    if (w == p) {
      down = transpose(first), across = transpose(second);
#pragma unroll
      for (int i = 8; i < 64; i++) acc[i] = 0;
    } else {
      across = multiply(transpose(sweep.raw[w][lane]), second);
      down = multiply(own, first);
    }
    sweep.across[p][w][lane] = across;
    sweep.down[p][w][lane] = down;
    if (p < 7) sync_consumers();
    if (w <= p) {
      store_fragment(u_inverse, p, w, lane, transpose(down));
      if (kind == LU) store_fragment(l_inverse, p, w, lane, transpose(across));
    }
    if (p == 7) break;
    const uint4 minus = negate(down);
    const float zero[8] = {};
    uint4 rows[8];
#pragma unroll
    for (int q = 0; q < 8; q++) rows[q] = sweep.across[p][(p + q + 1) & 7][lane];
#pragma unroll
    for (int q = 0; q < 7; q++) multiply_add(acc + 8 * q, acc + 8 * q + 8, minus, rows[q]);
    multiply_add(acc + 56, zero, minus, rows[7]);
  }
}

DEV void publish(int *flag, int *other, int lane) {
  __syncwarp();
  if (lane == 0) {
    asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(flag) : "memory");
    if (other) asm volatile("red.relaxed.gpu.global.add.s32 [%0], 1;" ::"l"(other) : "memory");
  }
  __syncwarp();
}

template <int COUNT> DEV void fold(float *sums, int lane) {
  const bool upper = lane & COUNT;
#pragma unroll
  for (int i = 0; i < COUNT; i++)
    sums[i] = (upper ? sums[i + COUNT] : sums[i]) + __shfl_xor_sync(ALL, upper ? sums[i] : sums[i + COUNT], COUNT);
}
DEV void add_column_squares(const float (&acc)[64], float *totals, int lane) {
  float sums[32];
#pragma unroll
  for (int i = 0; i < 32; i++) {
    const int e = 4 * (i >> 1) + (i & 1);
    sums[i] = acc[e] * acc[e] + acc[e + 2] * acc[e + 2];
  }
  fold<16>(sums, lane), fold<8>(sums, lane), fold<4>(sums, lane);
  float2 *to = (float2 *)(totals + 16 * (lane >> 2) + 2 * (lane & 3));
  atomicAdd(to, make_float2(sums[0], sums[1]));
  atomicAdd(to + 4, make_float2(sums[2], sums[3]));
}

DEV unsigned mix(unsigned x) {
  x = (x ^ x >> 16) * 0x7feb352du, x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

// Eight warps compute. The ninth draws tasks, waits for their tiles and loads them. The tenth publishes
// the results that are not urgent, so that the others need not wait for a fence. The eleventh is the pivot warp.
extern "C" __global__ void __launch_bounds__(352, 1) run_tasks(float *h, char *pool_base, int *state_base, float *column_base, const int *table, u64 *trace, int task_count, int batch) {
  __shared__ PivotJob job;
  extern __shared__ __align__(128) char memory[];
  __shared__ u64 barriers[2 * SLOTS + 4];
  __shared__ int staged_tile;
  __shared__ Task mail;
  const State state{state_base, batch};
  const Columns columns{column_base};
  const int w = __shfl_sync(ALL, threadIdx.x >> 5, 0), lane = threadIdx.x & 31;
  Ring ring{shared_address(memory), shared_address(barriers), 0, 0};
  if (threadIdx.x == 0) {
    for (int i = 0; i < 2 * SLOTS; i++) barrier_init(ring.barriers + 8 * i, i < SLOTS ? 1 : WARPS);
    barrier_init(ring.mail_full(), 1), barrier_init(ring.mail_empty(), WARPS);
    barrier_init(ring.staged(), WARPS), barrier_init(ring.drained(), 1);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  __syncthreads();

  if (w == WARPS + 2) {
    factor_pivots(*(Sweep *)memory, job, lane);
    return;
  }
  if (w == WARPS + 1) {
    if (lane > 0) return;
    for (int turn = 0;; turn ^= 1) {
      barrier_wait(ring.staged(), turn);
      const int tile = staged_tile;
      if (tile < 0) return;
      barrier_arrive(ring.drained());
      asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(state.flags(0) + tile), "n"(WARPS) : "memory");
    }
  }

  if (w == WARPS) {
    for (int turn = 0;; turn ^= 1) {
      barrier_wait(ring.mail_empty(), turn ^ 1);
      int index = 0;
      if (lane == 0) index = atomicAdd(state.next_task(), 1);
      index = __shfl_sync(ALL, index, 0);
      if (lane < 16) ((int *)&mail)[lane] = index >= task_count ? -1 : lane == 14 ? index : __ldg(table + 16 * index + lane);
      __syncwarp();
      const Task task = mail;
      if (lane == 0) barrier_arrive(ring.mail_full());
      if (task.kind < 0) return;
      const char *pool = pool_base + (size_t)task.matrix * POOL * TILE_BYTES;
      const int *flags = state.flags(task.matrix);
      // One trip to the L2 cache usually shows that all is ready. The last tile of a row vouches for the others.
      const int watched = lane == 0 ? task.first : lane == 1 ? task.x + task.count - 1 : lane == 2 ? task.y + task.count - 1
                        : lane == 3 ? task.extra : lane == 4 ? task.inverse : -1;
      const unsigned known = __ballot_sync(ALL, watched < INPUT_TILES || load_acquire(flags + watched) >= WARPS);
      __syncwarp();
      asm volatile("fence.proxy.async.global;" ::: "memory");
      int *timed_out = state.timed_out();
      if (task.first >= 0) feed<false>(ring, pool, flags, timed_out, task.first, task.first, 1, known & 1, lane);
      feed<true>(ring, pool, flags, timed_out, task.gram_x, task.gram_y, task.grams, task.gram_x < INPUT_TILES, lane);
      feed<true>(ring, pool, flags, timed_out, task.x, task.y, task.count, (known & 6) == 6, lane);
      if (task.extra >= 0) feed<false>(ring, pool, flags, timed_out, task.extra, task.extra, 1, known & 8, lane);
      if (task.inverse >= 0 && task.kind != CHOLESKY && task.kind != LU)
        feed<false>(ring, pool, flags, timed_out, task.inverse, task.inverse, 1, known & 16, lane);
    }
  }

  const int g = lane >> 2, t = lane & 3;
  for (int turn = 0, staging_turn = 1;; turn ^= 1) {
    barrier_wait(ring.mail_full(), turn);
    const Task task = mail;
    const int kind = __shfl_sync(ALL, task.kind, 0);
    if (kind < 0) {
      if (threadIdx.x == 0) job.kind = -1;
      sync_with_pivot_warp();
      barrier_wait(ring.drained(), staging_turn);
      if (threadIdx.x == 0) staged_tile = -1;
      if (lane == 0) barrier_arrive(ring.staged());
      return;
    }
    const int grams = __shfl_sync(ALL, task.grams, 0), count = __shfl_sync(ALL, task.count, 0);
    const bool diagonal = kind == CHOLESKY || kind == LU, lower = kind == LU || kind == L_COLUMN;
    __syncwarp();
    if (!diagonal && lane == 0) barrier_arrive(ring.mail_empty());
    record(trace, task.index, 0);
    unsigned *pool = (unsigned *)(pool_base + (size_t)task.matrix * POOL * TILE_BYTES);
    unsigned *out = pool + task.out * (TILE_BYTES / 4);
    int *flags = state.flags(task.matrix);
    const int left = task.column * 128;
    float *gram = columns.gram(task.matrix) + left;
    const float *unscale = columns.unscale(task.matrix) + left + 16 * w + g;
    const float restore[2] = {-__ldg(unscale), -__ldg(unscale + 8)};

    float acc[64];
#pragma unroll
    for (int i = 0; i < 64; i++) acc[i] = 0;
    if (kind >= LU && kind != PROBE) add_tile(acc, ring, lower, w, lane);
    add_products<1>(acc, ring, grams, w, lane);
    if (kind == CHOLESKY) {
      float x[4] = {};
#pragma unroll
      for (int q = 0; q < 8; q++)
        if (q == w) x[0] = acc[8 * q], x[1] = acc[8 * q + 1], x[2] = acc[8 * q + 6], x[3] = acc[8 * q + 7];
      if (t == g >> 1) gram[16 * w + g] = g & 1 ? x[1] : x[0], gram[16 * w + g + 8] = g & 1 ? x[3] : x[2];
    }
    add_products<-1>(acc, ring, count, w, lane);
    if (kind == LU || kind == U_ROW) add_tile(acc, ring, lower, w, lane);
    record(trace, task.index, 1);

    if (diagonal) {
      Sweep &sweep = *(Sweep *)memory;
      factor_tile(acc, sweep, job, kind, pool + task.inverse * (TILE_BYTES / 4), out, w, lane);
      publish(flags + task.inverse, kind == LU ? flags + task.out : nullptr, lane);
      record(trace, task.index, 2);
      // acc becomes Rᵀ, or L without its diagonal.
      float own[8];
      unpack(own, sweep.diagonal[w][lane]);
#pragma unroll
      for (int e = 0; e < 8; e++)
        if (row_of(e, lane) < column_of(e, lane) + lower) own[e] = 0;
      const uint4 masked = pack(own);
#pragma unroll
      for (int p = 0; p < 8; p++) {
        uint4 f = (lower ? sweep.down : sweep.across)[p][w][lane];
        if (p >= w) f = p == w ? masked : make_uint4(0, 0, 0, 0);
        unpack(acc + 8 * p, f);
      }
      pin(acc);
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      __syncwarp();
      if (lane == 0) barrier_arrive(ring.mail_empty());
    } else if (kind != SCHUR) {
      if (kind == PROBE) {  // random signs times the columns' norms, which are known once the inverse is
        barrier_wait(ring.full(), ring.phase);
        const unsigned seed = (task.column * 256 + threadIdx.x) * 2 + 1, bits[2] = {mix(seed), mix(seed + 1)};
#pragma unroll
        for (int i = 0; i < 32; i++) {
          const int e = 4 * (i >> 1) + (i & 1);
          const float square = __ldcg(gram + 8 * (i >> 1) + 2 * t + (i & 1)) / 128, size = square * inverse_root(square);
          acc[e] += bits[0] >> i & 1 ? size : -size;
          acc[e + 2] += bits[1] >> i & 1 ? size : -size;
        }
      }
      solve(acc, ring, lane);
    }
    if (kind != LU) {
#pragma unroll
      for (int q = 0; q < 8; q++) store_fragment(out, w, q, lane, pack(acc + 8 * q));
      if (__shfl_sync(ALL, task.urgent, 0)) {
        publish(flags + task.out, nullptr, lane);
      } else {
        barrier_wait(ring.drained(), staging_turn);
        staging_turn ^= 1;
        if (threadIdx.x == 0) staged_tile = task.matrix * POOL + task.out;
        __syncwarp();
        if (lane == 0) barrier_arrive(ring.staged());
      }
    }
    if (!diagonal) record(trace, task.index, 2);

    float *corner = h + ((size_t)task.matrix * N + task.row * 128) * N + left;
    const int excess = diagonal ? 16 * w + g - 2 * t : 1000;  // this thread's first row less its first column
    if (kind <= R_ROW) {
      float *to = corner + 2 * t * N + 16 * w + g;
#pragma unroll
      for (int i = 0; i < 64; i++) {
        const int m = 8 * (i >> 1 & 1), k = 8 * (i >> 2) + (i & 1);
        if (excess >= k - m) __stcs(to + k * N + m, acc[i] * restore[i >> 1 & 1]);
      }
    } else if (lower) {
      float *to = corner + (16 * w + g) * N + 2 * t;
#pragma unroll
      for (int i = 0; i < 64; i += 2) {
        const int m = 8 * (i >> 1 & 1), k = 8 * (i >> 2);
        if (excess > k + 1 - m) __stcs((float2 *)(to + m * N + k), make_float2(acc[i], acc[i + 1]));
        if (excess == k + 1 - m) __stcs(to + m * N + k, acc[i]);
      }
    }
    if (lower || kind == PROBE) add_column_squares(acc, (lower ? state.tails(task.matrix) : state.growth(task.matrix)) + left, lane);
    record(trace, task.index, 3);
  }
}

// The last tile, and τ and the tests for every column. The tests are written so that NaN fails them.
extern "C" __global__ void __launch_bounds__(256) finish_columns(float *h, float *tau, const char *pool, int *state_base, float *column_base, const int *starts, int batch) {
  __shared__ float total_excess;
  const State state{state_base, batch};
  const Columns columns{column_base};
  const int matrix = blockIdx.x, block = blockIdx.y - 1, j = block * 128 + (threadIdx.x >> 1), t = threadIdx.x & 1;
  if (block < 0) {
    factor_last_tile((const uint2 *)(pool + (size_t)(matrix * POOL + LAST_TILE) * TILE_BYTES),
                     h + ((size_t)matrix * N + N - 128) * N + N - 128, tau + matrix * N + N - 128,
                     columns.unscale(matrix) + N - 128);
    return;
  }
  float sum = 0, squares = 0;
#pragma unroll
  for (int i = 0; i < TILES; i++) {
    const float2 part = columns.norms(matrix)[(2 * i + t) * N + j];
    sum += part.x, squares += part.y;
  }
  sum += __shfl_xor_sync(ALL, sum, 1), squares += __shfl_xor_sync(ALL, squares, 1);
  // In FP16's range, and spread out: errors are bounded in the 2-norm and judged in the 1-norm.
  bool good = squares > 2 && squares < 16384 && squares * N < 1.9f * sum * sum && !*state.timed_out();
  if (block < TILES - 1) {
    const float tail = state.tails(matrix)[j], gram = columns.gram(matrix)[j], height = N - starts[block];
    // The growth, as a multiple of a Gaussian matrix's.
    const float left = (N - j) / height;
    const float excess = state.growth(matrix)[j] * left * left * left * fmaxf(1, sqrtf(gram * N / (squares * height)));
    if (threadIdx.x == 0) total_excess = 0;
    __syncthreads();
    if (t == 0) tau[matrix * N + j] = 2 / (1 + tail), atomicAdd(&total_excess, excess);
    __syncthreads();
    good = good && gram > 0.1f && tail < 16 && excess < 6 && total_excess < 1.6f * 128;
  }
  if (!good) *state.rejected(matrix) = 1;
}

// Cooperative, with the same number of blocks for each matrix.
extern "C" __global__ void __launch_bounds__(512) redo_rejected(const float *a, float *h, float *tau, int *state_base, int batch) {
  const State state{state_base, batch};
  const size_t matrix = blockIdx.y;
  if (*state.rejected(matrix))
    general_qr(a + matrix * N * N, h + matrix * N * N, tau + matrix * N, state.arrivals(matrix), blockIdx.x, gridDim.x);
}

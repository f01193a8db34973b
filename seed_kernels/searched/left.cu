// Left-looking QR. A task is a block of 32 columns of one matrix, and a worker is a thread block or a cluster.
// The worker loads the block into mma accumulators, applies the earlier panels as their flags come up, factors what
// remains, and publishes V and T in FP16, as head and rest. Tasks are drawn in an order in which each waits only for
// earlier ones.
//
// Tile q of 16 rows belongs to warp q % ALL, as its slot q / ALL. The block is held transposed: with g = lane / 4
// and t = lane % 4, c[slot][i][half][e] is row 8 half + 2 t + e of column 4 g + i, which the mma sees as 8 i + g.
#include "warp.cuh"

#define BULK (BULK_COPIES && __CUDA_ARCH__ >= 900)

static_assert(WARPS >= 8, "each of the eight 16 x 8 pieces of a 32 x 32 matrix takes a warp");
constexpr int ALL = WARPS * CLUSTER;
constexpr int HALF_STAGE = SLOTS * 1024;   // bytes of a warp's tiles of V, head or rest
constexpr int AT_T = 2 * HALF_STAGE;       // a warp's record of a panel is V's head, V's rest, and an eighth of T
constexpr int RECORD = AT_T + 512;
constexpr int PATIENCE = 1 << 24;          // polls before a wait gives up
constexpr float NORM = 256.f;              // of a panel's columns while it is factored
constexpr unsigned PENDING = 0xffffffffu;  // marks a word of T that is yet to come; no conversion gives this NaN
// Columns are dropped if a bound on their 1-norm is under this share of the residual limit. For a whole block that is
// its only error. What remains after the earlier panels has rounding errors beside it.
constexpr float BLOCK_SHARE = 1.f / 2, REMAINDER_SHARE = 1.f / 8;

typedef float Block[SLOTS][4][2][2];
typedef uint4 Operand[2][2][2][32];  // a 32 x 32 left operand: [head or rest][m][k][lane]

struct Shared {
  char stage[WARPS][2 * HALF_STAGE];  // a tile is eight 8 x 8 matrices, [i][half]
  float4 partial[8][WARPS][32];       // the panel's small matrices borrow this
  Operand s, w;
  uint4 t[8][32];
  float2 sums[2][WARPS][32];
#if CLUSTER > 1
  float4 inbox[2][CLUSTER][256];
  unsigned long long arrived[2];
#endif
  unsigned long long fetched[WARPS];
  float restore[32], first_norm, limit, unit;  // `unit` undoes the block's scaling, and `restore` each column's
  int next, end, empty, precise, clock;
};
// With TIMERS, control[phase] sums the cycles / 16 that workers spend up to each TICK.
#if TIMERS
#define TICK(phase) if (threadIdx.x == 0) { const int now = clock(); if ((phase) > 0) atomicAdd(control + (phase), (now - sh.clock) >> 4); sh.clock = now; } __syncwarp()
#else
#define TICK(phase)
#endif
static_assert(sizeof(Shared) <= SHARED, "kernel.py must ask for more shared memory");
extern __shared__ uint4 memory[];
#define sh (*reinterpret_cast<Shared *>(memory))
#define LANE ((int)threadIdx.x & 31)

INLINE unsigned address(const void *p) { return (unsigned)__cvta_generic_to_shared(p); }
INLINE unsigned pack(float low, float high) {
  unsigned both;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}
INLINE float2 unpack(unsigned both) {
  float2 f;
  asm("{.reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}" : "=f"(f.x), "=f"(f.y) : "r"(both));
  return f;
}
INLINE void split(float low, float high, unsigned &head, unsigned &rest) {
  head = pack(low, high);
  const float2 f = unpack(head);
  rest = pack(low - f.x, high - f.y);
}
INLINE void mma(float &c0, float &c1, float &c2, float &c3, uint4 a, unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}
INLINE void mma(float4 &c, uint4 a, unsigned b0, unsigned b1) { mma(c.x, c.y, c.z, c.w, a, b0, b1); }
INLINE uint4 load_tiles(unsigned at) {
  uint4 r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w) : "r"(at) : "memory");
  return r;
}
INLINE uint4 load_transposed(unsigned at) {
  uint4 r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w) : "r"(at) : "memory");
  return r;
}
INLINE uint4 load_published(const char *p) {
  uint4 r;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w) : "l"(p) : "memory");
  return r;
}
INLINE void publish(char *p, uint2 v) {
  asm volatile("st.relaxed.gpu.global.v2.u32 [%0], {%1,%2};" ::"l"(p), "r"(v.x), "r"(v.y) : "memory");
}
// A warp reads its part of T again until no word of it is pending.
INLINE uint4 await_triangle(uint4 v, const char *p) {
#pragma unroll 1
  for (int polls = 0; __any_sync(FULL, max(max(v.x, v.y), max(v.z, v.w)) == PENDING); ++polls) {
    if (polls > PATIENCE) __trap();
    v = load_published(p);
  }
  return v;
}
// Few tasks read the rests of V, so in a large batch they are the first to leave the L2 cache.
INLINE void store_rest(unsigned *p, unsigned v) {
  if (COLD_RESTS) asm volatile("st.cs.u32 [%0], %1;" ::"l"(p), "r"(v) : "memory");
  else *p = v;
}
// These keep the compiler from computing addresses long ahead and spilling them.
INLINE int opaque(int x) { asm volatile("" : "+r"(x)); return x; }
template <typename T>
INLINE T *opaque(T *p) { asm volatile("" : "+l"(p)); return p; }
INLINE float4 *rows_down(const float *p, int rows, int n) {
  float4 *at;
  asm volatile("mad.wide.s32 %0, %1, %2, %3;" : "=l"(at) : "r"(n), "r"(4 * rows), "l"(p));
  return at;
}
INLINE void prefetch(const void *p) { asm volatile("prefetch.global.L2 [%0];" ::"l"(p)); }
INLINE void add(float4 &a, float4 b) { a.x += b.x, a.y += b.y, a.z += b.z, a.w += b.w; }
// Moves a value that all lanes share into a uniform register.
INLINE int uniform(int x) { return __reduce_max_sync(FULL, x); }
INLINE float warp_max(float x) { return __uint_as_float(__reduce_max_sync(FULL, __float_as_uint(x))); }

// Columns 16 m to 16 m + 15 of a tile, as a left operand.
INLINE uint4 rounded(const float (&c)[4][2][2], int m) {
  return make_uint4(pack(c[2 * m][0][0], c[2 * m][0][1]), pack(c[2 * m + 1][0][0], c[2 * m + 1][0][1]),
                    pack(c[2 * m][1][0], c[2 * m][1][1]), pack(c[2 * m + 1][1][0], c[2 * m + 1][1][1]));
}
INLINE void split(const float (&c)[4][2][2], int m, uint4 &head, uint4 &rest) {
  split(c[2 * m][0][0], c[2 * m][0][1], head.x, rest.x);
  split(c[2 * m + 1][0][0], c[2 * m + 1][0][1], head.y, rest.y);
  split(c[2 * m][1][0], c[2 * m][1][1], head.z, rest.z);
  split(c[2 * m + 1][1][0], c[2 * m + 1][1][1], head.w, rest.w);
}
INLINE float4 row_of(const float (&c)[4][2][2], int half, int e, float factor = 1.f) {
  return make_float4(c[0][half][e] * factor, c[1][half][e] * factor, c[2][half][e] * factor, c[3][half][e] * factor);
}
INLINE void set_row(float (&c)[4][2][2], int half, int e, float4 v) {
  c[0][half][e] = v.x, c[1][half][e] = v.y, c[2][half][e] = v.z, c[3][half][e] = v.w;
}
// Stores the accumulator of piece 4 m + n into a left operand.
template <bool REST>
INLINE void store_piece(Operand &to, int piece, float4 v) {
  uint2 head, rest;
  split(v.x, v.y, head.x, rest.x);
  split(v.z, v.w, head.y, rest.y);
  uint2 *at = reinterpret_cast<uint2 *>(&to[0][0][0][0]) + (piece >> 1) * 64 + 2 * LANE + (piece & 1);
  at[0] = head;
  if (REST) at[256] = rest;
}
// Sums each of a thread's four columns over the warp's rows. Lane l gets column l.
INLINE float warp_columns(const float (&v)[4]) {
  const bool odd = LANE & 1, high = LANE & 2;
  const float a = (odd ? v[1] : v[0]) + __shfl_xor_sync(FULL, odd ? v[0] : v[1], 1);
  const float b = (odd ? v[3] : v[2]) + __shfl_xor_sync(FULL, odd ? v[2] : v[3], 1);
  return (high ? b : a) + __shfl_xor_sync(FULL, high ? a : b, 2);
}

// What the warps tell each other about the four pivots of a round of `eliminate`.
struct Pivots {
  float gram[4][32], top[4][32];                // the pivots' rows
  float gram_left[4][4][8], top_left[4][4][8];  // their columns, as [warp][pivot][register]
};
static_assert(2 * sizeof(Pivots) <= sizeof(Shared::partial[0]), "the pivots borrow one piece");

INLINE void load_four(float *to, const float *from) {
  const float4 v = *reinterpret_cast<const float4 *>(from);
  to[0] = v.x, to[1] = v.y, to[2] = v.z, to[3] = v.w;
}
INLINE float pick(const float (&v)[4], int i) { return i & 2 ? (i & 1 ? v[3] : v[2]) : (i & 1 ? v[1] : v[0]); }

// Cholesky of `gram`, and panel - [R; 0] = V U with the signs of R chosen as Householder would. `top` turns from the
// panel's top block into V's, and `inverse` gets U's inverse, in rows of 33. Returns whether the squared norms of the
// thread's share of those rows are within `limit`.
//
// It runs on four warps: warp w holds the rows w, w + 4, ..., and a lane holds a column. Each round takes four pivots.
// Every thread factors their 4 x 4 blocks by itself, so that no shuffle lies on the chain. Then the rows move up a
// register, and a row of the identity enters, which the same column operations turn into a row of the inverse.
INLINE bool eliminate(const float *gram, float *top, float *r, Pivots *pivots, float *inverse, int warp, float limit) {
  const int lane = opaque(LANE);
  float g[8], b[8], own_scale = 0.f;
  FOR(i, 8) g[i] = gram[32 * (4 * i + warp) + lane], b[i] = top[32 * (4 * i + warp) + lane];
#pragma unroll 1
  for (int round = 0; round < 8; ++round) {
    const int at = 4 * round, row = at + warp;
    Pivots &shared = pivots[round & 1];
    shared.gram[warp][lane] = g[0], shared.top[warp][lane] = b[0];
    shared.gram_left[lane & 3][warp][((lane >> 2) - round) & 7] = g[0];
    if (lane >> 2 == round) FOR(i, 2)
      reinterpret_cast<float4 *>(shared.top_left[warp][lane & 3])[i] = make_float4(b[4 * i], b[4 * i + 1], b[4 * i + 2], b[4 * i + 3]);
    asm volatile("bar.sync 1, 128;" ::: "memory");

    // d and u are the diagonal blocks of `gram` and `top`, and x and f the lane's column beside them.
    float d[4][4], u[4][4], x[4], f[4], roots[4], r_rows[4];
    FOR(q, 4) {
      load_four(d[q], &shared.gram[q][at]), load_four(u[q], &shared.top[q][at]);
      x[q] = shared.gram[q][lane], f[q] = shared.top[q][lane];
    }
    FOR(q, 4) {
      roots[q] = inverse_root(d[q][q]);
      FOR(p, 4) if (p >= q) d[q][p] *= roots[q];
      x[q] *= roots[q];
      const float sign = copysignf(1.f, u[q][q]), scale = reciprocal(fmaf(sign, d[q][q], u[q][q]));
      FOR(p, 4) if (p > q) u[q][p] = fmaf(sign, d[q][p], u[q][p]) * scale;
      r_rows[q] = -sign * x[q];
      f[q] = lane > at + q ? (f[q] - r_rows[q]) * scale : 0.f;
      own_scale = lane == at + q ? scale : own_scale;
      FOR(i, 4) if (i > q) {
        FOR(p, 4) if (p >= i) d[i][p] = fmaf(-d[q][i], d[q][p], d[i][p]);
        FOR(p, 4) if (p > q) u[i][p] = fmaf(-u[i][q], u[q][p], u[i][p]);
        x[i] = fmaf(-d[q][i], x[q], x[i]), f[i] = fmaf(-u[i][q], f[q], f[i]);
      }
    }
    // Back substitution refers x and f to the pivots' columns as they were published.
    FOR(step, 4) {
      const int q = 3 - step;
      x[q] *= roots[q];
      FOR(p, 4) if (p < q) x[p] = fmaf(-d[p][q], x[q], x[p]), f[p] = fmaf(-u[p][q], f[q], f[p]);
    }
    FOR(step, 4) {
      const int q = 3 - step;
      float g_left[8], b_left[8];
      FOR(i, 2) {
        load_four(g_left + 4 * i, shared.gram_left[warp][q] + 4 * i);
        load_four(b_left + 4 * i, shared.top_left[warp][q] + 4 * i);
      }
      FOR(i, 8) g[i] = fmaf(-g_left[i], x[q], g[i]), b[i] = fmaf(-b_left[i], f[q], b[i]);
    }
    const float unit = lane == row ? 1.f : 0.f;
    r[32 * row + lane] = pick(r_rows, warp);
    top[32 * row + lane] = lane < row ? b[0] * own_scale : unit;
    FOR(i, 7) g[i] = g[i + 1], b[i] = b[i + 1];
    b[7] = unit - pick(f, warp);
  }
  bool within = true;
  FOR(half, 2) {
    float squares[4];
    FOR(i, 4) {
      const float entry = b[4 * half + i] * own_scale;
      inverse[33 * (16 * half + 4 * i + warp) + lane] = entry, squares[i] = entry * entry;
    }
    float size = warp_columns(squares);
    FOR(i, 3) size += __shfl_xor_sync(FULL, size, 4 << i);
    within &= size <= limit;
  }
  return within;
}

// Inverts an upper triangle whose diagonal is stored as reciprocals, into rows of 33.
// It runs on eight warps: warp w holds rows 4 w to 4 w + 3, and a lane holds a column.
INLINE void invert(const float *triangle, float *inverse, int warp) {
  const int lane = opaque(LANE), first = 4 * warp;
  const float diagonal = triangle[33 * lane];
  float x[4];
  FOR(i, 4) x[i] = lane == first + i ? diagonal : 0.f;
#pragma unroll 1
  for (int at = first; at < 32; at += 4) {
    float f[4];
    FOR(q, 4) f[q] = triangle[32 * (at + q) + lane];
    FOR(q, 4) {
      f[q] = lane > at + q ? f[q] * diagonal : 0.f;
      FOR(i, 4) x[i] = fmaf(-from_lane(x[i], at + q), f[q], x[i]);
    }
  }
  FOR(i, 4) inverse[33 * (first + i) + lane] = x[i];
}

#if __CUDA_ARCH__ >= 900
INLINE bool elected() {
  unsigned one;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(one));
  return one;
}
INLINE void await_phase(unsigned barrier, unsigned parity) {
#pragma unroll 1
  for (int polls = 0;; ++polls) {
    unsigned done;
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(done) : "r"(barrier), "r"(parity) : "memory");
    if (__all_sync(FULL, done)) break;
    if (polls > PATIENCE) __trap();
  }
}
#endif

// A thread's part of a block of columns in memory: its first entry, and how many rows lie from there down.
struct Share {
  const float *first;
  int rows;
};

struct Worker {
  int warp, rank, tiles;
  unsigned turn, fetches;  // count the cluster's exchanges, and the warp's fetches

  INLINE int tile(int slot) const { return rank * WARPS + warp + slot * ALL; }
  // Tiles beyond the matrix hold zeros, and only short blocks gain from skipping them.
  INLINE bool active(int slot, int panel) const {
    return tile(slot) >= 2 * panel && (SLOTS >= 4 || slot < SLOTS - 1 || tile(slot) < tiles);
  }
  INLINE unsigned stage() const { return address(sh.stage[warp]) + 16 * LANE; }
  INLINE Share share(const float *origin, int panel, int n) const {
    const int lane = opaque(LANE), row = 16 * tile(0) + 2 * (lane & 3), column = lane & 28;
    return {origin + (row * n + column), 32 * panel + column < n ? n - row : 0};
  }

#if CLUSTER > 1
  static INLINE unsigned remote(const void *p, int to) {
    unsigned at;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(at) : "r"(address(p)), "r"(to));
    return at;
  }
  // Writes to the same place in every block of the cluster, as part of this turn's exchange.
  INLINE void send(void *p, float4 v) const {
    FOR(to, CLUSTER)
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1,%2,%3,%4}, [%5];"
                   ::"r"(remote(p, to)), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "r"(remote(&sh.arrived[turn & 1], to))
                   : "memory");
  }
  INLINE void receive(int bytes) const {
    const unsigned barrier = address(&sh.arrived[turn & 1]);
    if (threadIdx.x == 0)
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
    await_phase(barrier, turn >> 1 & 1);
  }
  INLINE float4 received(int at) const {
    float4 sum = sh.inbox[turn & 1][0][at];
    FOR(from, CLUSTER - 1) add(sum, sh.inbox[turn & 1][from + 1][at]);
    return sum;
  }
  static INLINE void sync_all() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
#else
  static INLINE void sync_all() { __syncthreads(); }
#endif

  // Sums over the worker's warps, lane by lane. Calls with no barrier between them use different buffers.
  INLINE float2 column_sums(float x, float y, int buffer) {
    sh.sums[buffer][warp][LANE] = make_float2(x, y);
    __syncthreads();
    float2 sum = sh.sums[buffer][0][LANE];
    FOR(w, WARPS - 1) sum.x += sh.sums[buffer][w + 1][LANE].x, sum.y += sh.sums[buffer][w + 1][LANE].y;
#if CLUSTER > 1
    if (warp == 0) send(&sh.inbox[turn & 1][rank][LANE], make_float4(sum.x, sum.y, 0.f, 0.f));
    receive(512 * CLUSTER);
    const float4 all = received(LANE);
    sum = make_float2(all.x, all.y);
    ++turn;
#endif
    return sum;
  }

  // A symmetric matrix does without pieces 4 and 5.
  static INLINE bool exists(int piece, bool symmetric) { return (WARPS <= 8 || piece < 8) && !(symmetric && piece >> 1 == 2); }

  // Sums `partial` over the worker's warps. Warp w gets piece w.
  INLINE float4 reduce(bool symmetric, int other_bytes) {
    __syncthreads();
    float4 sum = {};
    if (exists(warp, symmetric)) {
      sum = sh.partial[warp][0][LANE];
      FOR(w, WARPS - 1) add(sum, sh.partial[warp][w + 1][LANE]);
#if CLUSTER > 1
      send(&sh.inbox[turn & 1][rank][threadIdx.x], sum);
#endif
    }
#if CLUSTER > 1
    receive((symmetric ? 6 : 8) * 512 * CLUSTER + other_bytes);
    if (exists(warp, symmetric)) sum = received(threadIdx.x);
    ++turn;
#endif
    return sum;
  }

  // Starts to copy V's head, or head and rest, from the warp's record to its stage. One fetch is under way at a time.
#if BULK
  template <int PARTS>
  INLINE void fetch(int half, const char *record, int panel) const {
    const unsigned skipped = (unsigned)(2 * panel + ALL - 1 - tile(0)) / ALL * 1024, bytes = HALF_STAGE - skipped;
    const unsigned to = address(sh.stage[warp]) + half * HALF_STAGE, barrier = address(&sh.fetched[warp]);
    if (elected()) {
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(PARTS * bytes) : "memory");
      if (bytes) FOR(part, PARTS) {
        const unsigned at = part * HALF_STAGE + skipped;
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                     ::"r"(to + at), "l"(record + at), "r"(bytes), "r"(barrier) : "memory");
      }
    }
    __syncwarp();
  }
  INLINE void await_fetch() { await_phase(address(&sh.fetched[warp]), fetches++ & 1); }
#else
  template <int PARTS>
  INLINE void fetch(int half, const char *record, int panel) const {
    const char *from = opaque(record + 16 * LANE);
    FOR(part, PARTS) FOR(s, SLOTS) if (active(s, panel)) FOR(i, 2) {
      const int at = part * HALF_STAGE + 1024 * s + 512 * i;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(stage() + half * HALF_STAGE + at), "l"(from + at) : "memory");
    }
  }
  INLINE void await_fetch() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncwarp();
  }
#endif

  // The warp's part of C' V.
  template <bool PRECISE>
  INLINE void project(const Block &c, unsigned v, int panel) const {
    if (PRECISE) {
      FOR(m, 2) {
        float4 sum[4] = {};
        FOR(s, SLOTS) if (active(s, panel)) {
          uint4 head, rest;
          split(c[s], m, head, rest);
          FOR(i, 2) {
            const uint4 b = load_tiles(v + 1024 * s + 512 * i), low = load_tiles(v + HALF_STAGE + 1024 * s + 512 * i);
            mma(sum[2 * i], head, b.x, b.y), mma(sum[2 * i + 1], head, b.z, b.w);
            mma(sum[2 * i], head, low.x, low.y), mma(sum[2 * i + 1], head, low.z, low.w);
            mma(sum[2 * i], rest, b.x, b.y), mma(sum[2 * i + 1], rest, b.z, b.w);
          }
        }
        FOR(i, 4) sh.partial[4 * m + i][warp][LANE] = sum[i];
      }
    } else {
      float4 sum[8] = {};
      FOR(s, SLOTS) if (active(s, panel)) {
        const uint4 b[2] = {load_tiles(v + 1024 * s), load_tiles(v + 1024 * s + 512)};
        FOR(m, 2) {
          const uint4 a = rounded(c[s], m);
          FOR(i, 2) mma(sum[4 * m + 2 * i], a, b[i].x, b[i].y), mma(sum[4 * m + 2 * i + 1], a, b[i].z, b[i].w);
        }
      }
      FOR(i, 8) sh.partial[i][warp][LANE] = sum[i];
    }
  }

  static INLINE void accumulate(float (&c)[4][2][2], int m, uint4 a, uint4 b) {
    mma(c[2 * m][0][0], c[2 * m][0][1], c[2 * m + 1][0][0], c[2 * m + 1][0][1], a, b.x, b.y);
    mma(c[2 * m][1][0], c[2 * m][1][1], c[2 * m + 1][1][0], c[2 * m + 1][1][1], a, b.z, b.w);
  }

  // C' += sh.w V'.
  template <bool PRECISE>
  INLINE void expand(Block &c, unsigned v, int panel) const {
    uint4 head[2][2], rest[2][2];
    FOR(m, 2) FOR(k, 2) {
      head[m][k] = sh.w[0][m][k][LANE];
      if (PRECISE) rest[m][k] = sh.w[1][m][k][LANE];
    }
    v += 16 * ((LANE & 8) - (LANE >> 1 & 8));  // swaps the middle two of the four matrices
    FOR(s, SLOTS) if (active(s, panel)) {
      uint4 b[2];
      FOR(k, 2) b[k] = load_transposed(v + 1024 * s + 512 * k);
      if (PRECISE) FOR(k, 2) {
        const uint4 low = load_transposed(v + HALF_STAGE + 1024 * s + 512 * k);
        FOR(m, 2) accumulate(c[s], m, rest[m][k], b[k]);
        FOR(m, 2) accumulate(c[s], m, head[m][k], low);
      }
      FOR(k, 2) FOR(m, 2) accumulate(c[s], m, head[m][k], b[k]);
    }
  }

  // Applies the panels k to end - 1. `v` points at the warp's record of panel k. The rounded form uses the two
  // halves of the stage in turn, and the precise one uses them for head and rest.
  template <bool PRECISE>
  INLINE void apply(Block &c, const char *v, int k, int end) {
    constexpr int V_STEP = ALL * RECORD;
    const bool has_piece = exists(warp, false);
    uint4 triangle = {};
#if BULK
    asm volatile("fence.proxy.async.global;" ::: "memory");  // plain stores wrote the records
#endif
    if (!PRECISE) fetch<1>(k & 1, v, k);
    if (has_piece) triangle = load_published(v + AT_T + 16 * LANE);
#pragma unroll 1
    for (; k < end; ++k, v += V_STEP) {
      const unsigned staged = stage() + (PRECISE ? 0 : (k & 1) * HALF_STAGE);
      if (PRECISE) {
        __syncwarp();
        fetch<2>(0, v, k);
        if (k + 1 < end) {
          const int lane = opaque(LANE);
          const char *line = v + (V_STEP + (lane >> 4) * HALF_STAGE + 64 * (lane & 15));
          FOR(s, SLOTS) if (active(s, k + 1)) prefetch(line + 1024 * s);
        }
      }
      await_fetch();
      if (!PRECISE && k + 1 < end) fetch<1>(~k & 1, v + V_STEP, k + 1);
      project<PRECISE>(c, staged, k);
      const float4 sum = reduce(false, 0);
      if (has_piece) {
        store_piece<true>(sh.s, warp, sum);
        sh.t[warp][LANE] = await_triangle(triangle, v + AT_T + 16 * LANE);
        if (k + 1 < end) triangle = load_published(v + V_STEP + AT_T + 16 * LANE);
      }
      __syncthreads();
      if (has_piece) {
        const int m = warp >> 2;
        const uint4 t_head = sh.t[warp & 3][LANE], t_rest = sh.t[4 + (warp & 3)][LANE];
        const uint4 a0 = sh.s[0][m][0][LANE], a1 = sh.s[0][m][1][LANE];
        float4 x = {}, y = {}, z = {};
        mma(x, a0, t_head.x, t_head.y), mma(y, a0, t_rest.x, t_rest.y), mma(z, sh.s[1][m][0][LANE], t_head.x, t_head.y);
        mma(x, a1, t_head.z, t_head.w), mma(y, a1, t_rest.z, t_rest.w), mma(z, sh.s[1][m][1][LANE], t_head.z, t_head.w);
        add(y, z), add(x, y);
        store_piece<PRECISE>(sh.w, warp, x);
      }
      __syncthreads();
      expand<PRECISE>(c, staged, k);
    }
  }

  // Writes the panel's tiles to `to` as head and rest, and the warp's part of their Gram matrix to `partial`.
  INLINE void store_and_square(const Block &c, char *to, int panel) const {
    unsigned *const first = opaque(reinterpret_cast<unsigned *>(to) + LANE);
    float4 sum[8] = {};
    FOR(s, SLOTS) if (active(s, panel)) {
      uint4 head[2], rest[2];
      FOR(m, 2) {
        split(c[s], m, head[m], rest[m]);
        unsigned *at = first + 256 * s + 128 * m;
        at[0] = head[m].x, at[32] = head[m].z, at[64] = head[m].y, at[96] = head[m].w;
        at += HALF_STAGE / 4;
        store_rest(at, rest[m].x), store_rest(at + 32, rest[m].z);
        store_rest(at + 64, rest[m].y), store_rest(at + 96, rest[m].w);
      }
      FOR(term, 3) FOR(m, 2) FOR(i, 2) if (i >= m) {
        const uint4 a = term == 0 ? rest[m] : head[m], b = term == 1 ? rest[i] : head[i];
        mma(sum[4 * m + 2 * i], a, b.x, b.z), mma(sum[4 * m + 2 * i + 1], a, b.y, b.w);
      }
    }
    FOR(i, 8) if (i >> 1 != 2) sh.partial[i][warp][LANE] = sum[i];
  }

  // Plain Householder steps, for a panel too ill-conditioned for its Gram matrix. It finds the panel in the stage,
  // and leaves V in c, which starts as zeros. A column with nothing to eliminate gets v = 0.
  INLINE void householder(Block &c, float *r, int panel) {
    FOR(s, SLOTS) if (active(s, panel)) FOR(i, 4) FOR(half, 2) {
      const unsigned *at = reinterpret_cast<const unsigned *>(sh.stage[warp] + 1024 * s + 256 * i + 128 * half) + LANE;
      const float2 head = unpack(at[0]), rest = unpack(at[HALF_STAGE / 4]);
      c[s][i][half][0] = head.x + rest.x, c[s][i][half][1] = head.y + rest.y;
    }
#pragma unroll 1
    for (int j = 0; j < 32; ++j) {
      const int pivot = 32 * panel + j - 16 * tile(0) - 2 * (LANE & 3);
      float x[SLOTS][2][2], dots[4] = {}, tops[4] = {};
      FOR(s, SLOTS) FOR(half, 2) FOR(e, 2) {
        const int row = 16 * ALL * s + 8 * half + e;
        float own = 0.f;
        FOR(i, 4) own = fmaf(c[s][i][half][e], (j & 3) == i ? 1.f : 0.f, own);
        own = from_lane(own, (j & 28) + (LANE & 3));
        x[s][half][e] = row > pivot ? own : 0.f;
        FOR(i, 4) {
          dots[i] = fmaf(x[s][half][e], c[s][i][half][e], dots[i]);
          tops[i] = fmaf(row == pivot ? 1.f : 0.f, c[s][i][half][e], tops[i]);
        }
      }
      const float2 sum = column_sums(warp_columns(dots), warp_columns(tops), j & 1);
      const Reflector f(from_lane(sum.y, j), from_lane(sum.x, j));
      const float w = LANE > j ? f.tau * fmaf(sum.x, f.scale, sum.y) : LANE == j ? -1.f : 0.f;
      if (warp == 0) r[32 * j + LANE] = LANE == j ? f.beta : sum.y - w;
      FOR(i, 4) dots[i] = from_lane(w, (LANE & 28) + i);
      FOR(s, SLOTS) FOR(half, 2) FOR(e, 2) {
        const float v = 16 * ALL * s + 8 * half + e == pivot ? (f.tau > 0.f ? 1.f : 0.f) : x[s][half][e] * f.scale;
        FOR(i, 4) c[s][i][half][e] = fmaf(-v, dots[i], (LANE & 28) + i == j ? 0.f : c[s][i][half][e]);
      }
    }
  }
};

INLINE void announce(int task) {
#if CLUSTER > 1
  FOR(to, CLUSTER) asm volatile("st.shared::cluster.u32 [%0], %1;" ::"r"(Worker::remote(&sh.next, to)), "r"(task) : "memory");
#else
  sh.next = task;
#endif
}

// The warps from 4 on draw the worker's next task, and call its input into the L2 cache.
// Every worker ends on one blank, so the counter wraps to zero.
INLINE void draw(int *counter, const int *order, int tasks, const float *a, int n) {
  constexpr int THREADS = 32 * (WARPS - 4), ACROSS = 128 * AHEAD / PREFETCH_BYTES;
  const int thread = opaque(threadIdx.x) - 128;
  if (thread == 0) {
    const unsigned ticket = atomicInc(reinterpret_cast<unsigned *>(counter), tasks + gridDim.x / CLUSTER - 1);
    announce(ticket < tasks ? order[ticket] : -1);
  }
  __syncwarp();
  if (CLUSTER > 1) return;
  asm volatile("bar.sync 2, %0;" ::"n"(THREADS) : "memory");
  const int task = sh.next, column = 32 * (task & 255) + (thread & (ACROSS - 1)) * (PREFETCH_BYTES / 4);
  if (task >= 0 && task % AHEAD == 0 && column < n) {
    a += (size_t)(task >> 8) * n * n + column;
#pragma unroll 1
    for (int row = thread / ACROSS; row < n; row += THREADS / ACROSS) prefetch(a + row * n);
  }
  __syncwarp();
}

// One warp waits for the first of `count` flags. Returns how many panels in a row are ready, negated if they are empty.
INLINE int await_panels(const int *flags, int count, int epoch) {
#pragma unroll 1
  for (int polls = 0; polls < PATIENCE; ++polls) {
    int flag = 0;
    if (LANE < count) asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(flag) : "l"(flags + LANE) : "memory");
    const unsigned full = __ballot_sync(FULL, flag == 2 * epoch), empty = __ballot_sync(FULL, flag == 2 * epoch + 1);
    if (full & 1) return __clz(__brev(~full));
    if (empty & 1) return -__clz(__brev(~empty));
  }
  __trap();
  return 0;
}

INLINE float await_norm(const volatile unsigned long long *at, int epoch) {
#pragma unroll 1
  for (int polls = 0; polls < PATIENCE; ++polls) {
    const unsigned long long word = *at;
    if ((int)(word >> 32) == epoch) return __uint_as_float((unsigned)word);
  }
  __trap();
  return 0.f;
}

// Writes zeros to a task's columns from `row` down, and to their taus.
INLINE void clear_columns(float *h, float *taus, int n, int task, int row, int place) {
  const int matrix = task >> 8, column = 32 * (task & 255), lane = opaque(LANE);
  if (place == 0 && column + lane < n) taus[(size_t)matrix * n + column + lane] = 0.f;
  if (column + 4 * (lane & 7) < n) {
    h += (size_t)matrix * n * n + column + 4 * (lane & 7);
#pragma unroll 1
    for (row += 4 * place + (lane >> 3); row < n; row += 4 * ALL)
      __stcs(reinterpret_cast<float4 *>(h + row * n), make_float4(0.f, 0.f, 0.f, 0.f));
  }
  __syncwarp();
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, PER_SM)
left_qr(const float *a, float *h, float *taus, char *records, int *control, unsigned long long *norms,
        const int *order, int n, int tasks, int epoch) {
  const int warp = __shfl_sync(FULL, threadIdx.x >> 5, 0), rank = blockIdx.x % CLUSTER;
  const int panels = (n + 31) >> 5;
  Worker me = {warp, rank, (n + 15) >> 4, 0, 0};
  // Gram matrices leave pieces 4 and 5 of `partial` alone.
  Pivots *const pivots = reinterpret_cast<Pivots *>(sh.partial[0]);
  float *const inverse = &sh.partial[1][0][0].x, *const gram = &sh.partial[4][0][0].x, *const top = &sh.partial[5][0][0].x;
  float *const r = reinterpret_cast<float *>(sh.s);
#if CLUSTER > 1
  if (threadIdx.x < 2) asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(address(&sh.arrived[threadIdx.x])) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  me.sync_all();
#endif
#if BULK
  if (threadIdx.x < WARPS) asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(address(&sh.fetched[threadIdx.x])) : "memory");
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
#endif
  const auto draw_next = [&] { if (warp >= 4 && rank == 0) draw(control, order, tasks, a, n); };
  const auto flags_of = [&](int task) { return control + 32 + ((task >> 8) * CLUSTER + rank) * panels; };
  const auto record_of = [&](int task, int of_warp) {
    return records + (size_t)(((task >> 8) * panels + (task & 255)) * ALL + rank * WARPS + of_warp) * RECORD;
  };
  const auto origin_of = [&](int task) { return (size_t)((task >> 8) * n) * n + 32 * (task & 255); };
  const auto leave_empty = [&](int task, int row) {
    if (threadIdx.x == 0) *(volatile int *)(flags_of(task) + (task & 255)) = 2 * epoch + 1;
    clear_columns(h, taus, n, task, row, me.tile(0));
    draw_next();
  };

  draw_next();
  TICK(-1);
#pragma unroll 1
  while (true) {
    me.sync_all();
    TICK(1);
    const int task = uniform(sh.next), j = task & 255;
    if (task < 0) break;
    me.warp = opaque(warp);

    Block c;
    const Share input = me.share(a + origin_of(task), j, n);
    FOR(s, SLOTS) FOR(half, 2) FOR(e, 2) {
      const int row = 16 * ALL * s + 8 * half + e;
      const float4 *at = rows_down(input.first, row, n);
      float4 v = {};
      if (row < input.rows) v = __ldcs(at);
      set_row(c[s], half, e, v);
    }
    if (threadIdx.x == 0) sh.first_norm = j ? await_norm(norms + (task >> 8), epoch) : 0.f;
    __syncwarp();

    // Scale the block's 1-norm to between 2^13 and 2^14, which keeps every FP16 operand in range.
    float shrink, restore, sums[4] = {};
    FOR(s, SLOTS) FOR(i, 4) FOR(half, 2) FOR(e, 2) sums[i] = fmaf(fabsf(c[s][i][half][e]), 1.f / 8192, sums[i]);
    const float norm = warp_max(me.column_sums(warp_columns(sums), 0.f, 0).x);
    if (j == 0 && rank == 0 && threadIdx.x == 0)
      *(volatile unsigned long long *)(norms + (task >> 8)) = (unsigned long long)epoch << 32 | __float_as_uint(norm);
    powers_of_two(norm, shrink, restore);
    FOR(i, 4) sums[i] = 0.f;
    FOR(s, SLOTS) FOR(i, 4) FOR(half, 2) FOR(e, 2) {
      c[s][i][half][e] *= shrink;
      sums[i] = fmaf(c[s][i][half][e], c[s][i][half][e], sums[i]);
    }
    // `spread` bounds the 1-norm of these columns under any rotation, and `limit` is at most the residual's limit.
    const float reference = fmaxf(norm, sh.first_norm) * shrink * 8192, limit = reference * n * (20.f / 8388608);
    if (threadIdx.x == 0) sh.limit = limit, sh.unit = restore;
    const float spread = sqrtf(n * warp_max(me.column_sums(warp_columns(sums), 0.f, 1).x));
    if (uniform(spread <= BLOCK_SHARE * limit)) {
      leave_empty(task, 0);
      continue;
    }
    // Rounded operands leave an error near 6e-4 spread, or twice that where all entries are alike and round alike.
    if (threadIdx.x == 0)
      sh.precise = spread * (norm * shrink * 8192 > 0.9f * spread ? 2.f : 1.f) > reference * n * (1.45f / 512);
    __syncwarp();

    TICK(2);
#pragma unroll 1
    for (int k = 0; k < j;) {
      if (warp == 0) {
        const int run = await_panels(flags_of(opaque(task)) + k, j - k, epoch);
        sh.end = k + abs(run), sh.empty = run < 0;
      }
      __syncthreads();
      TICK(3);
      const int end = uniform(sh.end), precise = uniform(sh.precise);
      if (uniform(sh.empty)) {
        __syncthreads();
      } else {
        const char *v = record_of(opaque(task) - j + k, warp);
        if (precise) me.apply<true>(c, v, k, end);
        else me.apply<false>(c, v, k, end);
      }
      TICK(4 + precise);
      // The rows of these panels are finished.
      const Share output = me.share(h + origin_of(opaque(task)), j, n);
      FOR(s, SLOTS) if (me.tile(s) >= 2 * k && me.tile(s) < 2 * end && output.rows > 0) FOR(half, 2) FOR(e, 2)
        __stcs(rows_down(output.first, 16 * ALL * s + 8 * half + e, n), row_of(c[s], half, e, sh.unit));
      k = end;
    }

    FOR(i, 4) sums[i] = 0.f;
    FOR(s, SLOTS) if (me.active(s, j))
      FOR(i, 4) FOR(half, 2) FOR(e, 2) sums[i] = fmaf(c[s][i][half][e], c[s][i][half][e], sums[i]);
    const float square = me.column_sums(warp_columns(sums), 0.f, 0).x, negligible = REMAINDER_SHARE * sh.limit;
    if (__all_sync(FULL, (n - 32 * j) * square <= negligible * negligible)) {
      leave_empty(opaque(task), 32 * j);
      continue;
    }

    // The columns of the panel get equal norms.
    const int g = opaque(LANE) >> 2, t = opaque(LANE) & 3;
    const float root = square > 1e-24f ? inverse_root(square) : 0.f;
    if (warp == 0) sh.restore[LANE] = square * root * (1 / NORM) * sh.unit;
    FOR(i, 4) sums[i] = from_lane(NORM * root, 4 * g + i);
    FOR(s, SLOTS) if (me.active(s, j)) {
      FOR(i, 4) FOR(half, 2) FOR(e, 2) c[s][i][half][e] *= sums[i];
    }
    FOR(s, SLOTS) if (me.tile(s) >> 1 == j) FOR(half, 2) FOR(e, 2) {
      float4 *at = reinterpret_cast<float4 *>(top + 32 * (16 * (me.warp & 1) + 8 * half + 2 * t + e)) + g;
#if CLUSTER > 1
      if (j + 1 < panels) me.send(at, row_of(c[s], half, e));
      else
#endif
      *at = row_of(c[s], half, e);
    }
    const bool holds_top = 2 * j % ALL / WARPS == rank;
    if (j + 1 == panels) {
      __syncthreads();
      if (warp == 0 && holds_top) {
        float b[32];
        FOR(i, 32) b[i] = top[32 * i + LANE];
        square_qr(b, n - 32 * j, sh.restore[LANE], h + origin_of(opaque(task)) + 32 * j * n, n,
                  taus + (size_t)(task >> 8) * n + 32 * j);
      }
      draw_next();
      continue;
    }

    // Two passes share their code. The first takes the panel's Gram matrix to R and U, and V = panel / U.
    // The second takes V's Gram matrix to tau and T, so that Q is orthogonal whatever the first one lost.
    TICK(6);
#pragma unroll 1
    for (int pass = 0;; ++pass) {
      me.store_and_square(c, pass ? record_of(opaque(task), warp) : sh.stage[me.warp], j);
      const float4 sum = me.reduce(true, pass ? 0 : 4096);
      const int g = opaque(LANE) >> 2, t = opaque(LANE) & 3, piece = opaque(warp);
      if (me.exists(piece, true)) {
        const float values[4] = {sum.x, sum.y, sum.z, sum.w};
        FOR(e, 4) {
          const int x = 4 * g + 2 * (piece >> 2) + (e >> 1), y = 8 * t + 4 * (e & 1) + (piece & 3);
          float value = values[e];
          if (pass && x == y) value = value > 0.5f ? 2.f * reciprocal(value) : 0.f;
          if (x <= y || piece >> 1 == 1) gram[32 * min(x, y) + max(x, y)] = value;
        }
      }
      __syncthreads();
      TICK(7 + 3 * pass);
      if (pass) break;
#if BULK
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");  // the next task's copies overwrite the stage
#endif

      // Four warps eliminate. The others mark T as pending and draw the next task.
      bool conditioned = true;
      if (warp < 4) {
        conditioned = eliminate(gram, top, r, pivots, inverse, piece, min(4 * n, 1000) * (1 / (NORM * NORM)));
      } else if (warp < 8) {
        char *at = record_of(opaque(task), warp - 4) + AT_T + 16 * opaque(LANE);
        FOR(i, 2) *reinterpret_cast<uint4 *>(at + 4 * RECORD * i) = make_uint4(PENDING, PENDING, PENDING, PENDING);
      }
      draw_next();
      conditioned = __syncthreads_and(conditioned);
      TICK(8);

      FOR(s, SLOTS) FOR(i, 4) FOR(half, 2) FOR(e, 2) c[s][i][half][e] = 0.f;
      if (conditioned) {
        if (me.exists(piece, false)) {
          const float *x = inverse + 33 * (8 * t + (piece & 3)) + 4 * g + 2 * (piece >> 2);
          constexpr float UP = NORM * NORM;
          store_piece<true>(sh.w, piece, make_float4(x[0] * UP, x[4 * 33] * UP, x[1] * UP, x[4 * 33 + 1] * UP));
        }
        __syncthreads();
        me.expand<true>(c, me.stage(), j + 1);
        FOR(s, SLOTS) {
          if (me.tile(s) >> 1 == j) {
            FOR(half, 2) FOR(e, 2)
              set_row(c[s], half, e, reinterpret_cast<float4 *>(top + 32 * (16 * (piece & 1) + 8 * half + 2 * t + e))[g]);
          } else if (me.active(s, j)) {
            FOR(i, 4) FOR(half, 2) FOR(e, 2) c[s][i][half][e] *= 1 / (NORM * NORM);
          }
        }
        TICK(9);
      } else {
        me.householder(c, r, j);
        TICK(12);
      }
    }

    // The flag goes up ahead of T, so that the next task fetches and projects meanwhile. Warp 7 has least to invert.
    if (threadIdx.x == 32 * 7)
      asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(flags_of(opaque(task)) + j), "r"(2 * epoch) : "memory");
    __syncwarp();
    if (warp < 8) invert(gram, inverse, me.warp);
    __syncthreads();
    TICK(11);

    // -T goes out as right operands: [head or rest][n][lane][k].
    if (warp < 8) {
      const int piece = opaque(warp), lane = opaque(LANE);
      const float *x = inverse + 33 * (8 * (lane & 3) + 2 * (piece >> 2)) + (lane & 28) + (piece & 3);
      uint2 head, rest;
      split(-x[0], -x[4 * 33], head.x, rest.x);
      split(-x[33], -x[5 * 33], head.y, rest.y);
      char *at = record_of(opaque(task), piece & 3) + AT_T + 16 * lane + 8 * (piece >> 2);
      publish(at, head), publish(at + 4 * RECORD, rest);
    }

    // Nobody waits for H, so it comes last. R's triangle goes over the top of V.
    __syncthreads();
    float *const origin = h + origin_of(opaque(task));
    const Share output = me.share(origin, j, n);
    FOR(s, SLOTS) if (me.active(s, j)) FOR(half, 2) FOR(e, 2) {
      const int row = 16 * ALL * s + 8 * half + e;
      if (row < output.rows) __stcs(rows_down(output.first, row, n), row_of(c[s], half, e));
    }
    __syncthreads();
    if (holds_top && warp < 8) {
      const int lane = opaque(LANE);
      if (warp == 7) taus[(size_t)(task >> 8) * n + 32 * j + lane] = gram[33 * lane];
      FOR(i, 4) {
        const int row = 4 * me.warp + i;
        if (row <= lane) __stcs(origin + ((32 * j + row) * n + lane), r[32 * row + lane] * sh.restore[lane]);
      }
    }
  }
}

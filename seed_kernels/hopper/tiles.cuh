// How a strip of 64 columns is laid over a cluster, and the sums across it.
//
// A strip is cut into tiles of 64 rows, dealt in turn to the cluster's warpgroups so that all stay
// equally busy as the active part shrinks. A tile lives transposed in the accumulators of a wgmma:
// m is the column and n the row. In that form it is also a valid left operand, so the strip never
// leaves the registers between its one read and its one write.
//
// A thread's element 4i + 2h + e has m = 16·warp + lane/4 + 8h and n = 8i + 2·(lane%4) + e. Places
// m and m + 8 hold neighbouring columns, so that global memory is reached eight bytes at a time.

#define UNROLL _Pragma("unroll")

constexpr int THREADS = 256;
constexpr int WARPGROUPS = 2 * CLUSTER;
constexpr int SLOTS = 4;   // tiles per warpgroup: 128 of a thread's 255 registers
constexpr int PITCH = 68;  // of a 64×64 FP32 square: rows stay 16-byte aligned and spread over the banks
constexpr u32 ALL_LANES = 0xffffffffu;

typedef float Fragment[32];
typedef Fragment Strip[SLOTS];

// 64×64 FP16 in 8×8 cores; element (m, n) is in core 8·(n/8) + m/8. wgmma reads it either way round.
struct Tile {
  uint4 rows[512];
};

// A value is high + low, which keeps 22 bits.
struct SplitTile {
  Tile high, low;
};

union Square {
  SplitTile t;
  float values[64 * PITCH];
};

struct Shared {
  Tile operand[2][2][SLOTS];  // [buffer][warpgroup]: two sets of reflectors, or one set's high and low
  Square square[2];           // T of each buffer, then the panel's small matrices
  float4 exchange[2][1024];
  union {
    float triangles[64][PITCH];  // R on and above the diagonal, Tᵀ below it
    double2 norms[WARPGROUPS][64];
  };
  float gram_row[2][64], multipliers[2][64], top_column[2][64];
  float local_unit[2][64], inverse_norm[64], shifted_inverse_norm[64], output_factor[64];
  float negligible[64], tau[64], inverse_root[2];
  u32 dead[2];
  int next_strip;
  int2 first_strip_norms;
  u64 loaded[2], scattered, gathered;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch must provide this much");

// Where this thread stands.
struct Place {
  int thread, lane, warp, group, rank;
  int column;  // the first of its two columns
  int row;     // the first of its rows in a tile

  DEVICE Place() {
    thread = threadIdx.x;
    lane = thread & 31;
    // The shuffle tells the compiler that a warp agrees, which puts descriptors in uniform registers.
    warp = __shfl_sync(ALL_LANES, thread >> 5, 0);
    group = warp >> 2;
    rank = blockIdx.x % CLUSTER;
    column = 16 * (warp & 3) + 2 * (lane >> 2);
    row = 2 * (lane & 3);
  }
  DEVICE int tile(int slot) const { return tile_of(group, slot); }
  DEVICE int tile_of(int warpgroup, int slot) const { return slot * WARPGROUPS + warpgroup * CLUSTER + rank; }
  DEVICE int n(int element) const { return 8 * (element >> 2) + row + (element & 1); }
  // The column that place n stands for, where both sides of a fragment are columns.
  DEVICE int n_column(int element) const {
    return 16 * (element >> 3) + 2 * (row + (element & 1)) + (element >> 2 & 1);
  }
};

DEVICE constexpr int side(int element) { return element >> 1 & 1; }  // which of a thread's two columns

// Bit b is the parity that the next wait on barrier b expects.
struct Phases {
  u32 bits = 0;

  DEVICE void wait(u64* barrier, int bit) {
    const u32 parity = bits >> bit & 1;
    bits ^= 1 << bit;
    if (mbarrier_try(barrier, parity)) return;
    const long long since = clock64();
    while (!mbarrier_try(barrier, parity)) check_patience(since);
  }
};

DEVICE void sync_strip() {
  if (CLUSTER > 1) sync_cluster();
  else __syncthreads();
}

DEVICE float power_of_two(int exponent) { return __int_as_float((exponent + 127) << 23); }

DEVICE void clear(Fragment& x) {
  UNROLL for (int i = 0; i < 32; i++) x[i] = 0.f;
}

DEVICE void scale_columns(Fragment& x, float2 factor) {
  UNROLL for (int i = 0; i < 32; i++) x[i] *= side(i) ? factor.y : factor.x;
}

DEVICE void round_to_halves(const Fragment& x, u32 (&high)[16]) {
  UNROLL for (int i = 0; i < 16; i++) high[i] = pack_halves(x[2 * i], x[2 * i + 1]);
}

DEVICE void split(const Fragment& x, u32 (&high)[16], u32 (&low)[16]) {
  round_to_halves(x, high);
  UNROLL for (int i = 0; i < 16; i++) {
    const float2 kept = unpack_halves(high[i]);
    low[i] = pack_halves(x[2 * i] - kept.x, x[2 * i + 1] - kept.y);
  }
}

DEVICE void store_split(const Place& at, const Fragment& x, Tile& high_tile, Tile& low_tile) {
  u32 high[16], low[16];
  split(x, high, low);
  const int row = 64 * (at.lane >> 4) + 16 * (at.warp & 3) + (at.lane & 15);
  UNROLL for (int i = 0; i < 16; i += 4) {
    store_matrices(&high_tile.rows[row + 32 * i], high[i], high[i + 1], high[i + 2], high[i + 3]);
    store_matrices(&low_tile.rows[row + 32 * i], low[i], low[i + 1], low[i + 2], low[i + 3]);
  }
}

// Three FP16 products give nearly FP32. The small ones go first, because the sums truncate.
template <bool TRANSPOSED>
DEVICE void split_product(Fragment& d, const u32 (&high)[16], const u32 (&low)[16], const Tile& b_high,
                          const Tile& b_low) {
  start_product<TRANSPOSED>(d, low, &b_high);
  start_product<TRANSPOSED>(d, high, &b_low);
  start_product<TRANSPOSED>(d, high, &b_high);
  finish_products(d);
}

DEVICE float4 quad(const Fragment& x, int q) { return make_float4(x[4 * q], x[4 * q + 1], x[4 * q + 2], x[4 * q + 3]); }
DEVICE float4 operator+(float4 a, float4 b) { return make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w); }

DEVICE void set_quad(Fragment& x, int q, float4 v) {
  x[4 * q] = v.x, x[4 * q + 1] = v.y, x[4 * q + 2] = v.z, x[4 * q + 3] = v.w;
}

// Adds the other warpgroup's quads FIRST to FIRST + 3 to ours, and sends each to the block that sums it.
template <int FIRST>
DEVICE void scatter_half(Shared& s, const Place& at, const Fragment& x) {
  const int t = at.thread & 127;
  UNROLL for (int q = 4 - FIRST; q < 8 - FIRST; q++) s.exchange[0][128 * q + t] = quad(x, q);
  sync_threads(4, THREADS);
  UNROLL for (int q = FIRST; q < FIRST + 4; q++) {
    float4* target = &s.exchange[1][1024 / CLUSTER * at.rank + q / CLUSTER * 128 + t];
    send_to_peer(target, &s.scattered, q % CLUSTER, quad(x, q) + s.exchange[0][128 * q + t]);
  }
}

// Leaves the same sum in every warpgroup of the cluster. A block barrier must separate two calls.
// Each block sums one share and hands it round, since the network between SMs is the slow part.
DEVICE void sum_over_strip(Shared& s, const Place& at, Phases& phases, Fragment& x) {
  const int t = at.thread & 127;
  if (CLUSTER == 1) {
    UNROLL for (int q = 0; q < 8; q++) s.exchange[at.group][128 * q + t] = quad(x, q);
    __syncthreads();
    UNROLL for (int q = 0; q < 8; q++) set_quad(x, q, quad(x, q) + s.exchange[at.group ^ 1][128 * q + t]);
    return;
  }
  if (at.thread == 0) {
    mbarrier_expect(&s.scattered, sizeof s.exchange[1]);
    mbarrier_expect(&s.gathered, sizeof s.exchange[0]);
  }
  if (at.group == 0) scatter_half<0>(s, at, x);
  else scatter_half<4>(s, at, x);
  constexpr int SHARE = 1024 / CLUSTER;
  if (at.thread < SHARE) {
    phases.wait(&s.scattered, 2);
    UNROLL for (int first = 0; first < SHARE; first += THREADS) {
      const int i = first + at.thread;
      float4 sum = s.exchange[1][i];
      UNROLL for (int rank = 1; rank < CLUSTER; rank++) sum = sum + s.exchange[1][SHARE * rank + i];
      float4* target = &s.exchange[0][128 * (i / 128 * CLUSTER + at.rank) + t];
      UNROLL for (int rank = 0; rank < CLUSTER; rank++) send_to_peer(target, &s.gathered, rank ^ at.rank, sum);
    }
  }
  phases.wait(&s.gathered, 3);
  UNROLL for (int q = 0; q < 8; q++) set_quad(x, q, s.exchange[0][128 * q + t]);
}

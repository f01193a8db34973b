// How a strip of 64 columns is laid over a cluster.
//
// A strip is cut into tiles of 64 rows, dealt in turn to the cluster's warpgroups so that all stay
// equally busy as the active part shrinks. A tile lives transposed in the accumulators of a wgmma:
// m is the column and n the row. In that form it is also a valid left operand, so the strip never
// leaves the registers between its one read and its one write.
//
// A thread's element 4i + 2h + e has m = 16·warp + lane/4 + 8h and n = 8i + 2·(lane%4) + e. Places
// m and m + 8 hold neighbouring columns, so that memory is reached eight bytes at a time.
//
// A strip that runs through over 6,500 instructions outgrows their cache, and is up to a quarter slower. So a
// loop over tiles stays rolled where it can use them up, even at the price of moving registers.

#pragma once

#include "ptx.cuh"

constexpr int THREADS = 256;
constexpr int WARPGROUPS = 2 * CLUSTER;
constexpr int PITCH = 68;  // of a row of 64 FP32 values: 16-byte aligned, and spread over the banks
constexpr double EPS = 1.0 / (1 << 23);

// Bits of a thread's index, and of a place m.
constexpr int IN_WARPGROUP = 127, WARP_IN_WARPGROUP = 96;
constexpr int WARP_OF_M = 48;

typedef float Fragment[32];
typedef u32 Halves[16];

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
  float values[64][PITCH];
};

// 64×64 FP32 as the copy engine writes it: two halves, whose rows have their eight vectors shuffled.
struct Swizzled {
  float halves[2][64][32];

  // Row 8·k + `row` is 256·k further on.
  DEVICE float* at(int row, int column) { return &halves[column >> 5][row][(column & 31) ^ 4 * (row & 7)]; }
};

// Of a part of a column. FP32 lacks the range, so two of them are the upper words of doubles.
struct alignas(16) Norms {
  double squares;
  int sum;       // of magnitudes
  int contrast;  // the squared differences of magnitude within pairs of rows
};

enum Signal {
  ARRIVED,
  LOADED,
  LOADED_OTHER,
  SWAPPED,
  SWAPPED_OTHER,
  SCATTERED,
  GATHERED,
  NORMS,
  TOP,
  TICKET,
  SIGNALS
};
enum Barrier { ROWS_READY = 1, COLUMNS_READY, UPDATE_READY, WHOLE_CHAIN, HALVES_SWAPPED, OWN_WARPGROUP };

struct Shared {
  union {
    struct {
      Tile operand[2][2 * SLOTS];  // two panels' reflectors, or one panel's high and low
      Square square[2];            // their T, and later the chain's two matrices
    };
    Swizzled incoming[2 * SLOTS];  // the next strip, on its way from A
  };
  union {
    uint4 exchange[2][1024];
    Norms norms[WARPGROUPS][64];
    float4 column_sums[4][16][32];  // only the last two are used, which lie in exchange[1]
  };
  union {
    float triangles[64][PITCH];  // R on and above the diagonal, Tᵀ below it
    uint4 inbox[2][512];
  };
  float4 gram_rows[2][64], top_rows[2][64];
  float4 top_columns[4][36];
  uint4 r_vectors[2][64], multipliers[64], column_vectors[64];
  float local_unit[2][64], inverse_norm[64], output_factor[64], negligible[64], tau[64];
  float switches[64], kept[64], new_tau[64], zeros[4];
  int4 ticket;
  u64 signals[SIGNALS], first_strip_norms;
  int stop, requested, errors[8];
  float aligned[2], headroom;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the launch must provide this much");

// Tells the compiler that a warp agrees on a value. It then needs no code for a divided warp.
DEVICE int uniform(int value) { return __reduce_max_sync(ALL_LANES, value); }

// Where this thread stands.
struct Place {
  int thread, lane, warp, group, rank;
  int column;  // the first of its two columns
  int row;     // the first of its rows in a tile

  DEVICE explicit Place(int warp) : warp(warp) {
    thread = thread_index();
    lane = thread & 31;
    group = warp >> 2;
    rank = blockIdx.x % CLUSTER;
    column = (thread >> 1 & WARP_OF_M) + 2 * (lane >> 2);
    row = 2 * (lane & 3);
  }
  DEVICE Place afresh() const { return Place(warp); }
  // How many of the tiles before `tile` are this block's.
  DEVICE int local(int tile) const { return (u32)(tile + CLUSTER - 1 - rank) / CLUSTER; }
  DEVICE int n(int element) const { return 8 * (element >> 2) + row + (element & 1); }
  // The column that place n stands for, where both sides of a fragment are columns.
  DEVICE int n_column(int element) const {
    return 16 * (element >> 3) + 2 * (row + (element & 1)) + (element >> 2 & 1);
  }
};

// A warpgroup's active tiles. Finished ones are shifted out, so that only slot 0 ever meets the diagonal.
struct Strip {
  Fragment x[SLOTS];
  int first;  // slot s holds the block's tile first + 2s
  int count;

  DEVICE int tile(const Place& at, int slot) const { return (first + 2 * slot) * CLUSTER + at.rank; }
  DEVICE void move_up() {
    UNROLL
    for (int slot = 1; slot < SLOTS; slot++) {
      UNROLL
      for (int i = 0; i < 32; i++) x[slot - 1][i] = moved(x[slot][i]);
    }
  }
  // Frees slot 0.
  DEVICE void move_down() {
    UNROLL
    for (int slot = SLOTS - 1; slot > 0; slot--) {
      UNROLL
      for (int i = 0; i < 32; i++) x[slot][i] = moved(x[slot - 1][i]);
    }
  }
  DEVICE void shift() { move_up(), first += 2, count--; }
};

#define FOR_ACTIVE(slot, strip)            \
  UNROLL                                   \
  for (int slot = 0; slot < SLOTS; slot++) \
    if (slot < (strip).count)

DEVICE constexpr int side(int element) { return element >> 1 & 1; }  // which of a thread's two columns

// Bit b is the parity that the next wait on signal b expects.
struct Phases {
  u32 bits = 0;

  DEVICE void skip(int signal) { bits ^= 1 << signal; }
  DEVICE int swap_turn() const { return (bits >> SWAPPED ^ bits >> SWAPPED_OTHER) & 1; }
  DEVICE void wait(Shared& s, int signal) {
    const u32 parity = bits >> signal & 1;
    skip(signal);
    ROLLED
    for (int tries = 0; !mbarrier_try(&s.signals[signal], parity); tries++) check_patience(tries);
  }
};

DEVICE float power_of_two(int exponent) { return __int_as_float((exponent + 127) << 23); }

DEVICE float inverse_of_power(float power) { return __int_as_float((254 << 23) - __float_as_int(power)); }

DEVICE void scale_columns(Fragment& x, float2 factor) {
  UNROLL
  for (int i = 0; i < 32; i++) x[i] *= side(i) ? factor.y : factor.x;
}

// Of a row indexed by column, the 16 values that a fragment's elements stand for: one vector for each eight.
struct ByColumn {
  float4 vectors[4];

  DEVICE ByColumn(const float* row, const Place& at) {
    UNROLL
    for (int b = 0; b < 4; b++) vectors[b] = *(const float4*)&row[16 * b + 2 * at.row];
  }
  DEVICE float operator[](int element) const {
    const float4& v = vectors[element >> 3];
    return element & 1 ? (element & 4 ? v.w : v.z) : (element & 4 ? v.y : v.x);
  }
};

DEVICE void round_to_halves(const Fragment& x, Halves& high) {
  UNROLL
  for (int i = 0; i < 16; i++) high[i] = pack_halves(x[2 * i], x[2 * i + 1]);
}

DEVICE u32 remainder_of(float first, float second, u32 high) {
  const float2 kept = unpack_halves(high);
  return pack_halves(first - kept.x, second - kept.y);
}

DEVICE void remainders(const Fragment& x, const Halves& high, Halves& low) {
  UNROLL
  for (int i = 0; i < 16; i++) low[i] = remainder_of(x[2 * i], x[2 * i + 1], high[i]);
}

DEVICE void split(const Fragment& x, Halves& high, Halves& low) {
  round_to_halves(x, high);
  remainders(x, high, low);
}

DEVICE void store_values(const Place& at, const Fragment& x, float (&values)[64][PITCH]) {
  UNROLL
  for (int i = 0; i < 32; i++)
    if (!side(i)) *(float2*)&values[at.n(i)][at.column] = make_float2(x[i], x[i + 2]);
}

DEVICE void load_values(const Place& at, Fragment& x, const float (&values)[64][PITCH]) {
  UNROLL
  for (int i = 0; i < 32; i++) {
    if (side(i)) continue;
    const float2 pair = *(const float2*)&values[at.n(i)][at.column];
    x[i] = pair.x, x[i + 2] = pair.y;
  }
}

// The row of a tile that this thread names to stmatrix and ldmatrix.
DEVICE int matrix_row(const Place& at) {
  return 64 * (at.lane >> 4) + (at.thread >> 1 & WARP_OF_M) + (at.lane & 15);
}

DEVICE void store_shared(const Place& at, const Halves& h, Tile& tile) {
  const int row = matrix_row(at);
  UNROLL
  for (int i = 0; i < 16; i += 4)
    store_matrices(&tile.rows[row + 32 * i], h[i], h[i + 1], h[i + 2], h[i + 3]);
}

DEVICE void load_shared(const Place& at, Halves& h, const Tile& tile) {
  const int row = matrix_row(at);
  UNROLL
  for (int i = 0; i < 16; i += 4) load_matrices(h + i, &tile.rows[row + 32 * i]);
}

// A warp's register is one core, a full 128-byte line.
DEVICE void store_global(const Place& at, const Halves& h, Tile& tile) {
  u32* words = (u32*)&tile + 2 * (at.thread & WARP_IN_WARPGROUP) + at.lane;
  UNROLL
  for (int i = 0; i < 16; i++) words[256 * (i >> 1) + 32 * (i & 1)] = h[i];
}

// Three FP16 products give nearly FP32. The small ones go first, because the sums truncate.
template <bool TRANSPOSED>
DEVICE void start_split_product(Fragment& d, const Halves& high, const Halves& low, const Tile& b_high,
                                const Tile& b_low) {
  start_product<TRANSPOSED>(d, low, &b_high);
  start_product<TRANSPOSED>(d, high, &b_low);
  start_product<TRANSPOSED>(d, high, &b_high);
}

template <bool TRANSPOSED>
DEVICE void split_product(Fragment& d, const Halves& high, const Halves& low, const Tile& b_high,
                          const Tile& b_low) {
  start_split_product<TRANSPOSED>(d, high, low, b_high, b_low);
  finish_products(d);
}

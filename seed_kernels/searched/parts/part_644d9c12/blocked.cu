// Left-looking blocked Householder QR, as one persistent cooperative kernel.
//
// An item of work is 32 columns of one matrix. A block (or a cluster, which shares the rows) loads them once into
// tensor-core accumulators, applies each earlier panel's reflectors as soon as its flag is up, factors its own panel
// (chain.cuh) and publishes V and T in FP16. Items start in an order in which each waits only for earlier ones.
//
// Tiles of 16 rows are dealt to the warps in turn. In registers a tile is transposed: lane (g, t) holds columns
// 4g .. 4g+3 of rows 8h + 2t + {0, 1}. In FP16 it takes 1 KiB: two halves h, each with 16 bytes for every column.
//
// Columns are scaled to a norm near 2^12. An item uses single FP16 products if its columns' 2-norms are small enough
// against the matrix's 1-norm, and split operands (head + rest) otherwise. In the first case the rounded V is also the
// output, with tau and T to match, so that later columns lose nothing by it.
#include "ptx.cuh"
#include "panel.cuh"
#include "chain.cuh"
#include "small.cuh"

constexpr int TEAM = WARPS * CLUSTER;  // the warps that share an item
constexpr int BUFFER = TILES * 1024;   // each warp has two: V for this step and the next, or heads and rests
constexpr int T_BYTES = 3072;
constexpr int RECORD = 2 * TEAM * BUFFER + CLUSTER * T_BYTES;  // a published panel: heads, rests, T
enum { PENDING, ROUNDED, SPLIT, IDENTITY };                    // the low bits of a panel's flag

constexpr int AT_PARTS = WARPS * 2 * BUFFER;
constexpr int AT_T = AT_PARTS + WARPS * 4096;
constexpr int AT_Y = AT_T + 2 * T_BYTES;
constexpr int AT_B = AT_T, AT_G = AT_B + 32 * LD * 4;  // these take over once the updates are done
constexpr int AT_R = AT_Y + 4096;
constexpr int AT_SMALL = AT_R + 36 * 32 * 4;
constexpr int AT_BARRIERS = AT_SMALL + 1536;
constexpr int AT_MAIL = AT_SMALL + 2048;

// How far the 1-norm must exceed norm2 / sqrt(n) for single products. Errors then stay near 0.65 of the limit.
constexpr float CAUTION = CLUSTER > 1 ? 400.f : HALF_PARTS ? 350.f : 320.f;

struct Small {
  float factor[32], restore[32], taus[32];
  Chain chain;
  int settled;
  float norm1, norm2;  // the largest among this item's columns
  int next;            // the next item, with what is known of its panels and of its matrix's norm
  u32 low, high;
  float bound;
  u32 cycles[16], then;
};

#if TRACE
#define MARK(phase) { if (threadIdx.x == 96) { const u32 now = clock(); small.cycles[phase] += now - small.then; small.then = now; } __syncwarp(); }
#else
#define MARK(phase)
#endif

typedef float Tiles[TILES][2][2][4];  // [tile][half of the rows][pair of columns][2 * column + row]
typedef float Square[2][4][4];        // 32 x 32, as accumulators

DEVICE int uniform(int x) { return __shfl_sync(~0u, x, 0); }  // tells the compiler that the lanes agree
DEVICE void read_fragment(u32 (&f)[4], int offset) {
  const uint4 v = *(const uint4 *)(smem + offset);
  f[0] = v.x, f[1] = v.y, f[2] = v.z, f[3] = v.w;
}
DEVICE int place(int column) { return (column ^ (column >> 3)) * 16; }
DEVICE float power_of_two(int e) { return __int_as_float((e + 127) << 23); }
DEVICE int exponent_of(float x) { return ((__float_as_int(x) >> 23) & 255) - 127; }

// w += C' V over the tiles from `first` on, with C's heads or its rests.
template <bool RESTS>
DEVICE void project(Square &w, const Tiles &c, u32 left, u32 right, int first) {
  u32 v[2][2][4];
  load_tiles(v[(TILES - 1) & 1][0], left + (TILES - 1) * 1024);
  load_tiles(v[(TILES - 1) & 1][1], right + (TILES - 1) * 1024);
#pragma unroll
  for (int i = TILES - 1; i >= 0; i--) {
    if (i < first) break;
    if (i > 0) {
      load_tiles(v[(i - 1) & 1][0], left + (i - 1) * 1024);
      load_tiles(v[(i - 1) & 1][1], right + (i - 1) * 1024);
    }
#pragma unroll
    for (int m = 0; m < 2; m++) {
      u32 a[4], head;
#pragma unroll
      for (int x = 0; x < 4; x++) {
        const float even = c[i][x >> 1][m][2 * (x & 1)], odd = c[i][x >> 1][m][2 * (x & 1) + 1];
        if (RESTS) split(even, odd, head, a[x]);
        else a[x] = pack(even, odd);
      }
#pragma unroll
      for (int r = 0; r < 4; r++) mma(w[m][r], a, v[i & 1][r >> 1][2 * (r & 1)], v[i & 1][r >> 1][2 * (r & 1) + 1]);
    }
  }
}

// C += V Y.
DEVICE void update(Tiles &c, u32 ys, u32 vs, int first) {
  u32 y[2][2][4], v[2][2][4];
#pragma unroll
  for (int h = 0; h < 2; h++) load_transposed(v[(TILES - 1) & 1][h], vs + (TILES - 1) * 1024 + h * 512);
#pragma unroll
  for (int x = 0; x < 4; x++) load_transposed(y[x & 1][x >> 1], ys + (x & 1) * 1024 + (x >> 1) * 256);
#pragma unroll
  for (int i = TILES - 1; i >= 0; i--) {
    if (i < first) break;
    if (i > 0) {
#pragma unroll
      for (int h = 0; h < 2; h++) load_transposed(v[(i - 1) & 1][h], vs + (i - 1) * 1024 + h * 512);
    }
#pragma unroll
    for (int x = 0; x < 8; x++) {
      const int k = x >> 2, h = (x >> 1) & 1, m = x & 1;
      mma(c[i][h][m], y[m][k], v[i & 1][h][2 * k], v[i & 1][h][2 * k + 1]);
    }
  }
}

// Sums eight values for each lane over the same warp of all blocks of the cluster, in the same order everywhere.
DEVICE void cluster_sum(float (&x)[8], u32 &turn, int rank, int warp, int lane) {
#if CLUSTER > 1
  const int box = AT_MAIL + (warp * 2 + (turn & 1)) * (CLUSTER - 1) * 1024 + lane * 16;
  const u32 bar = shared_base() + AT_BARRIERS + warp * 32 + 16 + (turn & 1) * 8;
  if (lane == 0) barrier_expect(bar, (CLUSTER - 1) * 1024);
#pragma unroll
  for (int d = 1; d < CLUSTER; d++) {
    const int peer = (rank + d) % CLUSTER;
    const u32 to = shared_base() + box + (rank - (rank > peer)) * 1024;
    send(peer, to, bar, x[0], x[1], x[2], x[3]);
    send(peer, to + 512, bar, x[4], x[5], x[6], x[7]);
  }
  barrier_wait(bar, (turn >> 1) & 1);
  turn++;
  float total[8] = {};
#pragma unroll
  for (int peer = 0; peer < CLUSTER; peer++) {
    const float *from = (const float *)(smem + box + min(peer - (peer > rank), CLUSTER - 2) * 1024);
    float other[8];
    read4(other, from), read4(other + 4, from + 128);
#pragma unroll
    for (int i = 0; i < 8; i++) total[i] += peer == rank ? x[i] : other[i];
  }
#pragma unroll
  for (int i = 0; i < 8; i++) x[i] = total[i];
  __syncwarp();
#endif
}
// The same for eight values in FP16.
DEVICE void cluster_sum_halves(u32 (&x)[4], u32 &turn, int rank, int warp, int lane) {
#if CLUSTER > 1
  const int box = AT_MAIL + (warp * 2 + (turn & 1)) * (CLUSTER - 1) * 1024 + lane * 16;
  const u32 bar = shared_base() + AT_BARRIERS + warp * 32 + 16 + (turn & 1) * 8;
#pragma unroll
  for (int d = 1; d < CLUSTER; d++)  // the sender's place is its rank XOR the receiver's
    send(rank ^ d, shared_base() + box + (d - 1) * 1024, bar, __uint_as_float(x[0]), __uint_as_float(x[1]),
         __uint_as_float(x[2]), __uint_as_float(x[3]));
  if (lane == 0) barrier_expect(bar, (CLUSTER - 1) * 512);
  barrier_wait(bar, (turn >> 1) & 1);
  turn++;
  u32 other[CLUSTER - 1][4];
#pragma unroll
  for (int d = 0; d < CLUSTER - 1; d++) read_fragment(other[d], box + d * 1024);
#pragma unroll
  for (int i = 0; i < 4; i++) {  // summed in pairs, so that every block gets the same bits
    float a = unpack(x[i]).x + unpack(other[0][i]).x, b = unpack(x[i]).y + unpack(other[0][i]).y;
#if CLUSTER == 4
    a += unpack(other[1][i]).x + unpack(other[2][i]).x, b += unpack(other[1][i]).y + unpack(other[2][i]).y;
#endif
    x[i] = pack(a, b);
  }
  __syncwarp();
#endif
}
// The warps' partial squares meet in shared memory. Warp q < 4 gets row 8q + g, columns 8r + 2t + e, in x[2r + e].
DEVICE void scatter(const Square &w, int warp, int lane) {
  float2 *to = (float2 *)(smem + AT_PARTS) + warp * 512 + lane;
#pragma unroll
  for (int q = 0; q < 4; q++)
#pragma unroll
    for (int r = 0; r < 4; r++) to[(q * 4 + r) * 32] = make_float2(w[q >> 1][r][2 * (q & 1)], w[q >> 1][r][2 * (q & 1) + 1]);
}
DEVICE void gather(float (&x)[8], int warp, int lane) {
  const float2 *from = (const float2 *)(smem + AT_PARTS) + warp * 128 + lane;
#pragma unroll
  for (int p = 0; p < WARPS; p++)
#pragma unroll
    for (int r = 0; r < 4; r++) {
      const float2 v = from[p * 512 + r * 32];
      x[2 * r] = p ? x[2 * r] + v.x : v.x, x[2 * r + 1] = p ? x[2 * r + 1] + v.y : v.y;
    }
}

// The same in FP16, where the traffic limits. Products with an identity add the parts up in FP32.
DEVICE void scatter_halves(const Square &w, int warp, int lane) {
#pragma unroll
  for (int q = 0; q < 4; q++) {
    u32 p[4];
#pragma unroll
    for (int r = 0; r < 4; r++) p[r] = pack(w[q >> 1][r][2 * (q & 1)], w[q >> 1][r][2 * (q & 1) + 1]);
    ((uint4 *)(smem + AT_PARTS))[(warp * 4 + q) * 32 + lane] = make_uint4(p[0], p[1], p[2], p[3]);
  }
}
DEVICE void gather_halves(float (&x)[8], int warp, int lane) {
  const u32 one = lane >> 3 == (lane & 3) ? 0x3c00u << (lane & 4) * 4 : 0;
  u32 parts[WARPS][4];
  float sums[4][4] = {};
#pragma unroll
  for (int p = 0; p < WARPS; p++) read_fragment(parts[p], AT_PARTS + (p * 4 + warp) * 512 + lane * 16);
#pragma unroll
  for (int p = 0; p < WARPS; p++) mma(sums[2 * (p & 1)], parts[p], one, 0), mma(sums[2 * (p & 1) + 1], parts[p], 0, one);
#pragma unroll
  for (int i = 0; i < 8; i++) x[i] = sums[i >> 2][i & 3] + sums[2 + (i >> 2)][i & 3];
}

// Stores the tile with a given number, found by bisection since registers cannot be indexed.
template <int FROM, int TO>
DEVICE void store_rows(const Tiles &c, int tile, float *to, int n, const float (&s)[4], bool inside) {
  if constexpr (FROM + 1 < TO) {
    if (tile < (FROM + TO) / 2) store_rows<FROM, (FROM + TO) / 2>(c, tile, to, n, s, inside);
    else store_rows<(FROM + TO) / 2, TO>(c, tile, to, n, s, inside);
  } else if (inside) {
#pragma unroll
    for (int x = 0; x < 4; x++) {
      const int h = x >> 1, e = x & 1;
      store_once(to + (8 * h + e) * n, c[FROM][h][0][e] * s[0], c[FROM][h][0][2 + e] * s[1], c[FROM][h][1][e] * s[2],
                 c[FROM][h][1][2 + e] * s[3]);
    }
  }
}
// Half a tile from shared memory, as FP32.
DEVICE void read_half(float (&x)[4][2], u32 at, bool rests) {
  u32 f[4];
  load_tiles(f, at);
#pragma unroll
  for (int q = 0; q < 4; q++) x[q][0] = unpack(f[q]).x, x[q][1] = unpack(f[q]).y;
  if (rests) {
    load_tiles(f, at + BUFFER);
#pragma unroll
    for (int q = 0; q < 4; q++) x[q][0] += unpack(f[q]).x, x[q][1] += unpack(f[q]).y;
  }
}
DEVICE void write_half(u32 at, const float (&x)[2][4], bool rests) {
  u32 f[4];
#pragma unroll
  for (int q = 0; q < 4; q++) f[q] = pack(x[q >> 1][2 * (q & 1)], x[q >> 1][2 * (q & 1) + 1]);
  store_tiles(at, f);
  if (rests) {
#pragma unroll
    for (int q = 0; q < 4; q++)
      f[q] = pack(x[q >> 1][2 * (q & 1)] - unpack(f[q]).x, x[q >> 1][2 * (q & 1) + 1] - unpack(f[q]).y);
    store_tiles(at + BUFFER, f);
  }
}

DEVICE void gram(Square &w, u32 left, u32 right, int first, bool rests) {
#pragma unroll 1
  for (int i = first; i < TILES; i++) {
    u32 b[2][4], low[2][4];
    load_tiles(b[0], left + i * 1024), load_tiles(b[1], right + i * 1024);
    if (rests) load_tiles(low[0], left + BUFFER + i * 1024), load_tiles(low[1], right + BUFFER + i * 1024);
    const u32 a[2][4] = {{b[0][0], b[0][2], b[0][1], b[0][3]}, {b[1][0], b[1][2], b[1][1], b[1][3]}};
#pragma unroll
    for (int x = 0; x < 8; x++) mma(w[x >> 2][x & 3], a[x >> 2], b[(x >> 1) & 1][2 * (x & 1)], b[(x >> 1) & 1][2 * (x & 1) + 1]);
    if (rests) {
      const u32 l[2][4] = {{low[0][0], low[0][2], low[0][1], low[0][3]}, {low[1][0], low[1][2], low[1][1], low[1][3]}};
#pragma unroll
      for (int x = 0; x < 8; x++) mma(w[x >> 2][x & 3], l[x >> 2], b[(x >> 1) & 1][2 * (x & 1)], b[(x >> 1) & 1][2 * (x & 1) + 1]);
#pragma unroll
      for (int x = 0; x < 8; x++) mma(w[x >> 2][x & 3], a[x >> 2], low[(x >> 1) & 1][2 * (x & 1)], low[(x >> 1) & 1][2 * (x & 1) + 1]);
    }
  }
}

// Applies a round's steps, start .. stop, to the tiles below the top block: X = X M, where Z holds the triangle M.
DEVICE void transform(const float *Z, u32 at, int first, int start, int stop, bool rests_in, bool rests_out, int lane) {
  if (first >= TILES) return;
  const int g = lane >> 2, t = lane & 3;
  u32 head[3][4], rest[3][4];  // blocks 00, 10 and 11 of M', each row scaled into FP16's range
  float back[4];
#pragma unroll
  for (int q = 0; q < 4; q++) {
    const int column = 8 * q + g, limit = column < start ? 0 : min(column + 1, stop);
    float m[8], largest = 0.f;
#pragma unroll
    for (int x = 0; x < 8; x++) {
      const int row = 8 * (x >> 1) + 2 * t + (x & 1);
      m[x] = 0.f;
      if ((x >> 1) > q) continue;
      const float z = Z[row * LD + column];
      m[x] = row < limit ? z : (x >> 1) == q && row == column ? 1.f : 0.f;
      largest = fmaxf(largest, fabsf(m[x]));
    }
    largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 1));
    largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 2));
    const int e = exponent_of(largest) - 14;
    const float scale = power_of_two(-e);
    back[q] = power_of_two(e);
#pragma unroll
    for (int r = 0; r < (q < 2 ? 2 : 4); r++) {
      const int block = (q >> 1) + (r >> 1), a = (q & 1) + 2 * (r & 1);
      if (r > q) head[block][a] = rest[block][a] = 0;
      else split(m[2 * r] * scale, m[2 * r + 1] * scale, head[block][a], rest[block][a]);
    }
  }
#pragma unroll 1
  for (int i = first; i < TILES; i++) {
    u32 b[2][4];
    float x[2][2][4] = {};
    auto product = [&](const u32 (&a)[3][4]) {
#pragma unroll
      for (int h = 0; h < 2; h++) mma(x[h][1], a[1], b[h][0], b[h][1]);
#pragma unroll
      for (int h = 0; h < 2; h++) mma(x[h][0], a[0], b[h][0], b[h][1]);
#pragma unroll
      for (int h = 0; h < 2; h++) mma(x[h][1], a[2], b[h][2], b[h][3]);
    };
    if (rests_in) {
      load_transposed(b[0], at + BUFFER + i * 1024), load_transposed(b[1], at + BUFFER + i * 1024 + 512);
      product(head);
    }
    load_transposed(b[0], at + i * 1024), load_transposed(b[1], at + i * 1024 + 512);
    product(rest);
    product(head);
#pragma unroll
    for (int h = 0; h < 2; h++) {
#pragma unroll
      for (int y = 0; y < 8; y++) x[h][y >> 2][y & 3] *= back[y >> 1];
      write_half(at + i * 1024 + h * 512, x[h], rests_out);
    }
  }
}

// An entry of `schedule` is 128 * matrix + panel. Panels before `keep` stay in L2 in preference to the later ones.
extern "C" __global__ void __launch_bounds__(32 * WARPS, BLOCKS)
blocked_qr(const float *A, float *H, float *taus, char *all_records, u32 *all_flags, float *norms, u32 *counters,
           const int *schedule, int size, int items, int keep, u32 epoch) {
  const int lane = threadIdx.x & 31, warp = uniform(threadIdx.x >> 5), g = lane >> 2, t = lane & 3;
  const int rank = blockIdx.x % CLUSTER, member = rank * WARPS + warp;
  const int n = SIZE ? SIZE : size, panels = (n + 31) >> 5;  // a SIZE fills all tiles
  Small &small = *(Small *)(smem + AT_SMALL);
  float *const B = (float *)(smem + AT_B), *const G = (float *)(smem + AT_G), *const R = (float *)(smem + AT_R);

  const u32 tiles = shared_base() + warp * 2 * BUFFER, bars = shared_base() + AT_BARRIERS + warp * 32;
  // Row addresses for ldmatrix: half a tile with columns 8q + g, or 4g + q; both halves of 16 columns.
  const u32 natural = tiles + place(lane), by_fours = tiles + place(4 * (lane & 7) + (lane >> 3));
  const u32 left = tiles + (lane & 8) * 64 + place((lane >> 4) * 8 + (lane & 7));
  const u32 right = tiles + (lane & 8) * 64 + place(16 + (lane >> 4) * 8 + (lane & 7));
  u32 parities = 0, turn = 0;

  if (lane < 4) barrier_init(bars + lane * 8);
  if (threadIdx.x == 0) small.next = schedule[blockIdx.x / CLUSTER], small.low = small.high = 0, small.bound = 0.f;
#if TRACE
  if (threadIdx.x < 16) small.cycles[threadIdx.x] = 0;
  if (threadIdx.x == 96) small.then = clock();
#endif
  __syncthreads();
  if (CLUSTER > 1) cluster_sync();

  auto first_tile = [&](int k) { return (int)((u32)(2 * k - member + TEAM - 1) / TEAM); };
  // Lane l looks at the flag of panel k + l. `digest` turns those into two masks, one for each bit of the mode.
  auto peek = [&](int matrix, int k, int j) {
    return k + lane < j ? load_flag(all_flags + (matrix * CLUSTER + rank) * panels + k + lane) : epoch * 4 + IDENTITY;
  };
  auto digest = [&](u32 flag, u32 &low, u32 &high) {
    low = __ballot_sync(~0u, (flag | 2) == epoch * 4 + 3), high = __ballot_sync(~0u, (flag | 1) == epoch * 4 + 3);
  };
  auto acquire = [&]() { fence_acquire(), __syncwarp(), fence_bulk_global(); };

#pragma unroll 1
  for (int ticket = blockIdx.x / CLUSTER;;) {
    const int item = uniform(small.next);
    if (item < 0) break;
    const int matrix = item >> 7, j = item & 127;
    u32 low = uniform(small.low), high = uniform(small.high);  // of the panels from the current one on
    float norm1 = small.bound;                                 // a lower bound of the matrix's 1-norm, from panel 0
    const long long corner = (long long)matrix * n * n + 2 * t * n + 32 * j + 4 * g;
    const int rows = 32 * j + 4 * g < n ? n - 2 * t : 0;  // from this lane's first on
    float *const out = H + corner;
    char *const records = all_records + (long long)matrix * panels * RECORD;
    const int kept = j + 1 < panels ? keep : 0;

    auto await_panel = [&](int k) {
      u32 flag;
      int tries = 0;
#pragma unroll 1
      do {
        if (++tries > (1 << 22)) __trap();
        flag = peek(matrix, k, j);
        digest(flag, low, high);
      } while (!((low | high) & 1));
      acquire();
    };
    auto fetch = [&](int k, int buffer, bool rests) {
      const int skipped = first_tile(k) * 1024, bytes = BUFFER - skipped;
      const bool with_t = !rests && warp == WARPS - 1;
      const u32 bar = bars + buffer * 8;
      if (elected()) {
        barrier_expect(bar, bytes + (with_t ? T_BYTES : 0));
        if (bytes)
          bulk_copy(tiles + buffer * BUFFER + skipped, records + (u32)(k * RECORD + (rests * TEAM + member) * BUFFER + skipped),
                    bytes, bar, k < kept && !rests);
        if (with_t)
          bulk_copy(shared_base() + AT_T + buffer * T_BYTES, records + (u32)(k * RECORD + 2 * TEAM * BUFFER + rank * T_BYTES),
                    T_BYTES, bar, k < kept);
      }
      __syncwarp();
    };
    auto await_buffer = [&](int buffer) {
      barrier_wait(bars + buffer * 8, (parities >> buffer) & 1);
      parities ^= 1 << buffer;
      __syncwarp();
    };
    // The last warp takes the next item, starts it on its way to L2, and looks at its flags.
    auto claim = [&]() {
      ticket += gridDim.x / CLUSTER;
      if (CLUSTER == 1) {
        if (lane == 0) ticket = gridDim.x + atomicInc(counters, items - 1);  // wraps to 0 by the end of the launch
        ticket = uniform(ticket);
      }
      const int next = uniform(ticket < items ? schedule[ticket] : -1);
      small.next = next;
      if (next >= 0) {
        const int other = next >> 7, k = next & 127;
        const u32 flag = peek(other, 0, k);
        if (AHEAD) {
          const float *from = A + (long long)other * n * n + 32 * k;
#pragma unroll 2
          for (int row = lane + 32 * rank; row < n; row += 32 * CLUSTER) prefetch(from + row * n);
        }
        u32 low, high;
        digest(flag, low, high);
        acquire();
        small.low = low, small.high = high;
        small.bound = k > 0 && ((low | high) & 1) ? load_fresh(norms + other * CLUSTER + rank) : 0.f;
      }
      __syncwarp();
    };
    auto publish = [&](int mode) {
      if (lane == 0) {
        if (j == 0) norms[matrix * CLUSTER + rank] = small.norm1;
        store_release(all_flags + (matrix * CLUSTER + rank) * panels + j, epoch * 4 + mode);
      }
      __syncwarp();
    };

    // ---- Load and scale the columns. A second pass is needed only if squares left FP32's range.
    float raw[TILES * 4][4], factor[4];
    bool fetched = (low ^ high) & 1;
#pragma unroll 1
    for (int pass = 0, exponent = 0;; pass++) {
#pragma unroll
      for (int x = 0; x < TILES * 4; x++) {
        const int row = 16 * member + 16 * TEAM * (x >> 2) + 4 * (x & 2) + (x & 1);
        const float4 v = load_once(A + corner + row * n, SIZE || row < rows);
        raw[x][0] = v.x, raw[x][1] = v.y, raw[x][2] = v.z, raw[x][3] = v.w;
      }
      if (pass) {
        read4(factor, small.factor + 4 * g);
#pragma unroll
        for (int x = 0; x < TILES * 16; x++) raw[x >> 2][x & 3] *= factor[x & 3];
      }
      float2 *const sums = (float2 *)(smem + AT_PARTS);
      float sum[4] = {}, squares[4] = {};
#pragma unroll
      for (int x = 0; x < TILES * 16; x++) sum[x & 3] += fabsf(raw[x >> 2][x & 3]), squares[x & 3] += raw[x >> 2][x & 3] * raw[x >> 2][x & 3];
#pragma unroll
      for (int d = 2; d; d >>= 1)  // lane t ends with column 4g + t
#pragma unroll
        for (int q = 0; q < d; q++) {
          const bool upper = t & d;
          sum[q] = (upper ? sum[q + d] : sum[q]) + __shfl_xor_sync(~0u, upper ? sum[q] : sum[q + d], d);
          squares[q] = (upper ? squares[q + d] : squares[q]) + __shfl_xor_sync(~0u, upper ? squares[q] : squares[q + d], d);
        }
      sums[warp * 32 + lane] = make_float2(sum[0], squares[0]);
      MARK(0)
      fence_bulk_shared();
      __syncthreads();  // also ends the previous item
      if (pass == 0 && fetched) fetch(0, 0, false);
      if (warp == 0) {
        float x[8] = {};
#pragma unroll
        for (int p = 0; p < WARPS; p++) x[0] += sums[p * 32 + lane].x, x[1] += sums[p * 32 + lane].y;
        cluster_sum(x, turn, rank, warp, lane);
        const bool zero = x[0] == 0.f, safe = x[1] > 1e-30f && x[1] < 1e36f;
        const float length = safe ? x[1] * inverse_root(x[1]) : x[0], before = power_of_two(-exponent);
        const int total = zero ? 0 : min(max(exponent + (safe ? 12 : 0) - exponent_of(length), -126), 126);
        small.factor[lane] = power_of_two(min(max(total - exponent, -126), 126));
        small.restore[lane] = zero ? 0.f : power_of_two(-total);
        exponent = total;
        small.norm1 = __int_as_float(__reduce_max_sync(~0u, __float_as_int(fminf(x[0] * before, 3e38f))));
        small.norm2 = __int_as_float(__reduce_max_sync(~0u, __float_as_int(length * before)));
        small.settled = __all_sync(~0u, zero || safe) || pass == 1;
      }
      __syncthreads();
      if (__any_sync(~0u, small.settled)) break;
    }
    Tiles c;
    read4(factor, small.factor + 4 * g);
#pragma unroll
    for (int x = 0; x < TILES * 16; x++) c[x >> 4][(x >> 3) & 1][(x >> 1) & 1][2 * (x & 1) + ((x >> 2) & 1)] = raw[x >> 2][x & 3] * factor[x & 3];
    MARK(1)
    if (j > 0 && !((low | high) & 1)) {
      await_panel(0);
      norm1 = load_fresh(norms + matrix * CLUSTER + rank);
      fetched = (low ^ high) & 1;
      if (fetched) fetch(0, 0, false);
    }
    MARK(2)
    // Errors of a share x of a column's 2-norm reach at most x * sqrt(n) * norm2, against 20 n eps norm1.
    const float allowance = fmaxf(norm1, small.norm1) * (n * inverse_root(n) * 0x1p-10f);
    const bool negligible = __any_sync(~0u, small.norm2 <= allowance * 0x1p-12f);  // a tenth of the limit, if dropped whole
    const bool precise = !__any_sync(~0u, small.norm2 * (CAUTION * 0x1p-10f) <= allowance);

    if (negligible) {
      if (fetched) await_buffer(0);
      if (warp == 2) publish(IDENTITY);
      if (warp == WARPS - 1) claim();
      if (member == 0 && 32 * j + lane < n) taus[(long long)matrix * n + 32 * j + lane] = 0.f;
#pragma unroll 4
      for (int x = 0; x < TILES * 4; x++) {
        const int row = 16 * member + 16 * TEAM * (x >> 2) + 4 * (x & 2) + (x & 1);
        if (SIZE || row < rows) store_once(out + row * n, 0.f, 0.f, 0.f, 0.f);
      }
      __syncthreads();
      continue;
    }

    // ---- Apply the earlier panels: W = V'C, Y = -T'W, C += V Y.
#pragma unroll 1
    for (int k = 0, buffer = 0; k < j; k++) {
      const int first = first_tile(k);
      if (!((low | high) & 1)) await_panel(k);
      MARK(2)
      const bool applies = (low ^ high) & 1, rests = precise && (high & 1);
      low >>= 1, high >>= 1;
      if (applies) {
        if (!fetched) fetch(k, buffer, false);
        fetched = !precise && ((low ^ high) & 1);
        if (rests || fetched) fetch(k + fetched, buffer ^ 1, rests);

        Square w = {};
#pragma unroll 1
        for (int pass = 0; pass <= rests; pass++) {
          await_buffer(buffer + pass);
          MARK(3)
          if (precise && pass == 0) project<true>(w, c, left, right, first);
          project<false>(w, c, left + (buffer + pass) * BUFFER, right + (buffer + pass) * BUFFER, first);
          MARK(4)
        }
        const bool refresh = ((low | high) & 3) != 3;
        u32 flag = 0;
        if (refresh) flag = peek(matrix, k + 1, j);
        const bool halves = HALF_PARTS && !precise;
        if (halves) scatter_halves(w, warp, lane);
        else scatter(w, warp, lane);
        __syncthreads();
        if (warp < 4) {
          float x[8], y[3][4] = {};
          u32 triangle[6][4], head[4], rest[4];
          if (halves) gather_halves(x, warp, lane);
          else gather(x, warp, lane);
#pragma unroll
          for (int b = 0; b < 6; b++) read_fragment(triangle[b], AT_T + buffer * T_BYTES + b * 512 + lane * 16);
          if (precise) cluster_sum(x, turn, rank, warp, lane);
#pragma unroll
          for (int r = 0; r < 4; r++) split(x[2 * r], x[2 * r + 1], head[r], rest[r]);
#pragma unroll
          for (int b = 0; b < 3; b++) mma(y[b], triangle[2 * b + 1], head[b & 2], head[(b & 2) + 1]);
#pragma unroll
          for (int b = 0; b < 3; b++) mma(y[b], triangle[2 * b], head[b & 2], head[(b & 2) + 1]);
#pragma unroll
          for (int b = 0; b < 3; b++) mma(y[b], triangle[2 * b], rest[b & 2], rest[(b & 2) + 1]);
#pragma unroll
          for (int e = 0; e < 4; e++) y[1][e] += y[2][e];
#pragma unroll
          for (int r = 0; r < 4; r++) head[r] = pack(y[r >> 1][2 * (r & 1)], y[r >> 1][2 * (r & 1) + 1]);
          if (!precise) cluster_sum_halves(head, turn, rank, warp, lane);
          store_tiles(shared_base() + AT_Y + warp * 512 + lane * 16, head);
          if (precise) {
#pragma unroll
            for (int r = 0; r < 4; r++) split(y[r >> 1][2 * (r & 1)], y[r >> 1][2 * (r & 1) + 1], head[r], rest[r]);
            store_tiles(shared_base() + AT_Y + 2048 + warp * 512 + lane * 16, rest);
          }
        }
        __syncthreads();
        MARK(5)
        const u32 ys = shared_base() + AT_Y + (lane & 8) * 64 + (lane >> 4) * 128 + (lane & 7) * 16;
#pragma unroll 1
        for (int pass = precise + rests; pass >= 0; pass--)
          update(c, ys + (pass == 1 ? 2048 : 0), natural + (pass == 2 ? 1 : buffer) * BUFFER, first);
        if (!precise) buffer ^= 1;
        if (refresh) digest(flag, low, high), acquire();
        MARK(6)
      }
      // Final rows of R leave when every warp has a tile of them, and at the end.
      const int finished = (u32)(2 * k) % TEAM + 2, tile = (u32)(2 * k) / TEAM;
      if (finished == TEAM || (k + 1 == j && member < finished)) {
        float s[4];
        read4(s, small.restore + 4 * g);
        store_rows<0, TILES>(c, tile, out + 16 * (TEAM * tile + member) * n, n, s, SIZE || rows);
      }
      MARK(7)
    }

    // ---- Factor the panel, which moves to shared memory.
    const int first = first_tile(j), width = SIZE ? 32 : min(32, n - 32 * j);
    const int top_row = 16 * (first * TEAM + member) - 32 * j;
    const bool top = top_row < 32;
    char *const record = records + (long long)j * RECORD;
#pragma unroll
    for (int i = TILES - 1; i >= 0; i--) {
      if (i < first) break;
      write_half(by_fours + i * 1024, c[i][0], false);
      write_half(by_fours + i * 1024 + 512, c[i][1], false);
    }
    if (precise) {
#pragma unroll
      for (int i = TILES - 1; i >= 0; i--) {
        if (i < first) break;
        write_half(by_fours + i * 1024, c[i][0], true);
        write_half(by_fours + i * 1024 + 512, c[i][1], true);
      }
    }
    auto copy_top = [&](bool rests) {
      __syncwarp();
#pragma unroll
      for (int h = 0; h < 2; h++) {
        float x[4][2];
        read_half(x, natural + first * 1024 + h * 512, rests);
#pragma unroll
        for (int y = 0; y < 8; y++) B[(top_row + 8 * h + 2 * t + (y & 1)) * LD + 8 * (y >> 1) + g] = x[y >> 1][y & 1];
      }
    };
    if (!SIZE && CLUSTER == 1 && width <= 16) {  // a last corner, small enough for plain Householder steps
      if (top_row == 0) {
        copy_top(precise);
        __syncwarp();
        Column column;
#pragma unroll
        for (int i = 0; i < 16; i++) column.r[i] = B[i * LD + lane];
        column.restore = small.restore[lane], column.inverse = column.tau = 0.f;
        float *const to = H + (long long)matrix * n * n + 32 * j * (n + 1) + lane;
        eight_steps<16>(column, to, n, 0, width, lane);
        eight_steps<8>(column, to, n, 8, width, lane);
        if (lane < width) taus[(long long)matrix * n + 32 * j + lane] = column.tau;
      }
      if (warp == WARPS - 1) claim();
      __syncthreads();
      continue;
    }

    bool rests = precise, claimed = false;
#pragma unroll 1
    for (int start = 0, limit = width;;) {
      const bool done = start >= width;  // then the tiles hold V, whose Gram matrix gives tau and T
      __syncwarp();
      if (!done && top) {
        // No column may vanish. A diagonal entry under 2^-21 of its column's norm is raised to that.
        unsigned short *entry = (unsigned short *)(smem + warp * 2 * BUFFER + first * 1024 + (lane & 8) * 64 + place(top_row + (lane & 15))) + (lane & 7);
        if ((*entry & 0x7fff) < 0x1800) *entry = 0x1800;
        copy_top(rests);
      }
      if (done && j + 1 < panels) {
#pragma unroll 1
        for (int part = 0; part <= rests; part++) {
          const uint4 *from = (const uint4 *)(smem + (warp * 2 + part) * BUFFER) + lane;
          uint4 *to = (uint4 *)(record + (part * TEAM + member) * BUFFER) + lane;
#pragma unroll
          for (int i = TILES - 1; i >= 0; i -= 2) {  // two tiles at a time, one of which may be of no use
            if (i < first) break;
            uint4 v[4];
#pragma unroll
            for (int x = 0; x < (i ? 4 : 2); x++) v[x] = from[(2 * i + 1 - x) * 32];
#pragma unroll
            for (int x = 0; x < (i ? 4 : 2); x++)
              if (x < 2 || i > first) to[(2 * i + 1 - x) * 32] = v[x];
          }
        }
      }
      Square w = {};
      gram(w, left, right, first, rests);
      scatter(w, warp, lane);
      __syncthreads();
      if (warp < 4 || (CLUSTER > 1 && !done)) {  // in a cluster, the other four warps pass the top block around
        float x[8];
        float *const to = (warp < 4 ? G : B) + 2 * t * LD + 8 * (warp & 3) + g;
        if (CLUSTER == 1 || warp < 4) gather(x, warp, lane);
        else {
#pragma unroll
          for (int y = 0; y < 8; y++) x[y] = 2 * j % TEAM / WARPS == rank ? to[(8 * (y >> 1) + (y & 1)) * LD] : 0.f;
        }
        cluster_sum(x, turn, rank, warp, lane);
#pragma unroll
        for (int y = 0; y < 8; y++) to[(8 * (y >> 1) + (y & 1)) * LD] = x[y];
      }
      __syncthreads();
      MARK(done ? 11 : 8)
      if (done) break;

      // Tensor cores truncate, so G's diagonal falls short in proportion to the tiles that a warp sums, and the square
      // of U^-1 multiplies that. Taller panels may therefore grow less.
      const float growth = fminf(0.5f * n, 256.f);
      const int depth = ((n + 15) / 16 - 2 * j + TEAM - 1) / TEAM;
      const float slack = fminf((n > 512 ? 16.f : 8.f) * reciprocal(depth), 8.f);
#if TRACE
      const u32 began = clock();
#endif
      if (warp == 0) cholesky(small.chain, G, R, start, limit, growth, lane);
      else if (warp == 1) eliminate(small.chain, G, B, R, start, limit, slack * growth, lane);
      else if (warp == WARPS - 1 && !claimed) claim();
#if TRACE
      if (threadIdx.x == 0) small.cycles[15] += clock() - began;
      MARK(14)
#endif
      claimed = true;
      __syncthreads();
      MARK(9)
      const int stop = uniform(small.chain.stop), sound = uniform(small.chain.sound);
      limit = sound < stop ? sound : width;
      if (sound < stop) continue;
      const bool whole = precise || stop < width;
      transform(B, natural, first + top, start, stop, rests, whole, lane);
      if (top) {
#pragma unroll
        for (int h = 0; h < 2; h++) {
          float x[2][4];
#pragma unroll
          for (int y = 0; y < 8; y++) {
            const int row = top_row + 8 * h + 2 * t + (y & 1), column = 8 * (y >> 1) + g;
            const float z = B[row * LD + column];
            x[y >> 2][y & 3] = row >= min(column + 1, stop) ? z : row == column ? 1.f : 0.f;
          }
          write_half(natural + first * 1024 + h * 512, x, whole);
        }
      }
      start = stop, rests = whole;
      if (stop < width) __syncthreads();
      MARK(10)
    }

    if (warp == 3) {
      const float tau = 2.f * reciprocal(G[lane * (LD + 1)]);
      if (j + 1 < panels) {
        small.taus[lane] = tau;
        __syncwarp();
        form_triangle(G, B, small.taus, (uint4 *)(record + 2 * TEAM * BUFFER + rank * T_BYTES), lane);
        __syncwarp();
        MARK(12)
        publish(precise ? SPLIT : ROUNDED);
      }
      if (rank == 0 && lane < width) taus[(long long)matrix * n + 32 * j + lane] = tau;
      __syncwarp();
      MARK(13)
    } else {  // the other warps write the panel to H
      const u32 begin = (u32)(2 * j) / TEAM * WARPS + min(max((int)((u32)(2 * j) % TEAM) - rank * WARPS, 0), WARPS);
#pragma unroll 1
      for (u32 local = begin + warp - (warp > 3); local < TILES * WARPS; local += WARPS - 1) {
        const int i = local / WARPS, owner = local % WARPS, row0 = 16 * (i * TEAM + rank * WARPS + owner);
        const u32 at = by_fours + (owner - warp) * 2 * BUFFER + i * 1024;
        float x[2][4][2];
        read_half(x[0], at, precise), read_half(x[1], at + 512, precise);
        if (row0 < 32 * j + 32) {
          float s[4];
          read4(s, small.restore + 4 * g);
#pragma unroll
          for (int y = 0; y < 4; y++) {
            const int row = (row0 & 16) + 4 * (y & 2) + 2 * t + (y & 1);
            const float sign = small.chain.signs[row], *r = R + r_index(row, 4 * g);
#pragma unroll
            for (int q = 0; q < 4; q++) {
              const float entry = r[8 * q] * sign * s[q];
              if (row <= 4 * g + q) x[y >> 1][q][y & 1] = entry;
            }
          }
        }
#pragma unroll
        for (int y = 0; y < 4; y++) {
          const int h = y >> 1, e = y & 1, row = row0 + 8 * h + e;
          if (SIZE || row < rows) store_once(out + row * n, x[h][0][e], x[h][1][e], x[h][2][e], x[h][3][e]);
        }
      }
    }
  }
#if TRACE
  __syncthreads();
  if (threadIdx.x < 16) atomicAdd(counters + 32 + threadIdx.x, small.cycles[threadIdx.x] >> 4);
#endif
  if (CLUSTER > 1) cluster_sync();
}

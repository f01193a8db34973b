// Sizes, layouts and block-wide sums of dataflow.cu.
//
// N      the size, a multiple of 16        NW    warps of a block, 4 or 8
// CTAS   blocks on an SM                   CL    blocks of a cluster, which share an item's rows
// STEP   the Householder panel is compiled for every STEP-th height, in slots
// BUSY   whether throughput bounds the shape, rather than the chain of panels
// LIMIT  by how much a panel may amplify the errors of its Gram matrix
// SPLIT  operands as FP16 head + rest: 0 only T and X; 1 also the panel and each warp's tile next to the diagonal;
//        2 everything. Where V has no rest, it is rounded in the output too, so that the updates agree with it.
#pragma once
#include "ptx.cuh"

constexpr int W = 32, NB = (N + W - 1) / W, THREADS = 32 * NW, ALL = CL * NW;
// Rows come in tiles of 16, dealt to the warps in turn: slot s of warp w holds tile s * ALL + w - PAD.
constexpr int S = (2 * NB + ALL - 1) / ALL, PAD = S * ALL - 2 * NB;
constexpr int PARTS = SPLIT == 2 ? 2 : 1, EXTRA = SPLIT == 1;
constexpr bool RAGGED = N % W != 0;
// A record is V as [warp][EXTRA + slot][part][8 reflectors][8 rows] of 8x8 blocks, and then -T as [8 columns][part][row].
// With SPLIT 1, the rest of a warp's first tile lies just before that tile.
constexpr int TILE_BYTES = 1024 * PARTS, WARP_BYTES = (S + EXTRA) * TILE_BYTES, V_BYTES = NW * WARP_BYTES, RECORD = V_BYTES + 4096;
constexpr int PITCH = 36, SQUARE_BYTES = 4 * W * PITCH;
constexpr int AT_PARTIALS = 2 * RECORD, AT_WEIGHTS = AT_PARTIALS + NW * 4096, AT_HEAD = AT_WEIGHTS + 4096;
constexpr int AT_TOP = AT_HEAD + SQUARE_BYTES, AT_BARRIERS = AT_TOP + SQUARE_BYTES, AT_INBOX = AT_BARRIERS + 256;

extern __shared__ __align__(128) char memory[];
DEVICE float *floats(int at) { return (float *)(memory + at); }

// A tile lies transposed in mma accumulators. Entry (q, r) is in row 2t + ROW(r), and at position 8q + g among the
// columns. That position holds column 4g + q, so that a lane's four columns are neighbours in memory.
typedef float Tile[2][2][4];
typedef float Square[2][4][4];
#define AT(tile, q, r) tile[(q) >> 1][(r) >> 1][((q) & 1) * 2 + ((r) & 1)]
#define ROW(r) (8 * ((r) >> 1) + ((r) & 1))
#define FOR(i, count) UNROLL for (int i = 0; i < (count); ++i)
#define EACH_ENTRY FOR(r, 4) FOR(q, 4)

struct Place { int warp, lane, g, t, rank; u32 shared; };
DEVICE int tile_of(int slot, Place at) { return slot * ALL + at.rank * NW + at.warp - PAD; }
DEVICE int first_slot(int block, Place at) { return (u32)(2 * block - tile_of(0, at) + ALL - 1) / ALL; }
DEVICE bool has_column(int block, int column) { return !RAGGED || block * W + column < N; }

DEVICE float4 get_row(const Tile &c, int r, float scale = 1.f) {
  return make_float4(AT(c, 0, r) * scale, AT(c, 1, r) * scale, AT(c, 2, r) * scale, AT(c, 3, r) * scale);
}
DEVICE void set_row(Tile &c, int r, float4 v) { AT(c, 0, r) = v.x, AT(c, 1, r) = v.y, AT(c, 2, r) = v.z, AT(c, 3, r) = v.w; }
DEVICE void heads(u32 (&a)[2][4], const Tile &c) {
  FOR(m, 2) FOR(i, 4) a[m][i] = pack(c[m][i >> 1][2 * (i & 1)], c[m][i >> 1][2 * (i & 1) + 1]);
}
DEVICE void rests(u32 (&rest)[2][4], const Tile &c, const u32 (&a)[2][4]) {
  FOR(m, 2) FOR(i, 4) rest[m][i] = pack_rest(c[m][i >> 1][2 * (i & 1)], c[m][i >> 1][2 * (i & 1) + 1], a[m][i]);
}

DEVICE void sync_item() {
  if (CL > 1) cluster_sync();
  else __syncthreads();
}
// Stores to the same place in every block of the cluster.
template <class T> DEVICE void store_to_all(T *to, T value) {
  if (CL == 1) *to = value;
  else FOR(rank, CL) *in_block(to, rank) = value;
}

// Sums the first four warps' values over the cluster, in the same order everywhere. `round` counts the calls.
DEVICE void sum_over_cluster(float2 (&sum)[4], u32 &round, Place at) {
  if (CL == 1) return;
  const u32 box = 2 * at.warp + (round & 1), barrier = at.shared + AT_BARRIERS + 128 + 8 * box;
  const u32 inbox = at.shared + AT_INBOX + box * CL * 1024 + at.lane * 16;
  if (at.lane == 0) barrier_expect(barrier, CL * 1024);
  FOR(rank, CL) FOR(i, 2) send(inbox + at.rank * 1024 + i * 512, barrier, rank, sum[2 * i], sum[2 * i + 1]);
  barrier_wait(barrier, round >> 1 & 1);
  FOR(q, 4) sum[q] = make_float2(0.f, 0.f);
  FOR(rank, CL) FOR(i, 2) {
    u32 v[4];
    load_words(v, inbox + rank * 1024 + i * 512);
    FOR(e, 2) sum[2 * i + e].x += __uint_as_float(v[2 * e]), sum[2 * i + e].y += __uint_as_float(v[2 * e + 1]);
  }
  ++round;
}

// Sums a W x W product over the block's warps. Warp i < 4 gets the rows at positions 8i + g.
DEVICE void sum_over_warps(float2 (&sum)[4], const Square &w, Place at) {
  const u32 partials = at.shared + AT_PARTIALS + at.lane * 8;
  FOR(i, 4) FOR(q, 4) store_pair(partials + at.warp * 4096 + (i * 4 + q) * 256, w[i >> 1][q][2 * (i & 1)], w[i >> 1][q][2 * (i & 1) + 1]);
  __syncthreads();
  if (NW == 4 || at.warp < 4) {
    FOR(from, NW) FOR(q, 4) {
      const float2 v = load_pair(partials + at.warp * 1024 + from * 4096 + q * 256);
      sum[q] = from ? make_float2(sum[q].x + v.x, sum[q].y + v.y) : v;
    }
  }
}
// The same in FP16, with half the traffic.
DEVICE void sum_halves_over_warps(u32 (&sum)[4], const Square &w, Place at) {
  const u32 partials = at.shared + AT_PARTIALS + at.lane * 16;
  FOR(i, 4) {
    u32 v[4];
    FOR(q, 4) v[q] = pack(w[i >> 1][q][2 * (i & 1)], w[i >> 1][q][2 * (i & 1) + 1]);
    store_words(partials + at.warp * 2048 + i * 512, v);
  }
  __syncthreads();
  if (NW == 4 || at.warp < 4) {
    u32 v[NW][4];
    FOR(from, NW) load_words(v[from], partials + at.warp * 512 + from * 2048);
    FOR(i, NW / 4) FOR(q, 4) {
      const u32 four = add_halves(add_halves(v[4 * i][q], v[4 * i + 1][q]), add_halves(v[4 * i + 2][q], v[4 * i + 3][q]));
      sum[q] = i ? add_halves(sum[q], four) : four;
    }
  }
}
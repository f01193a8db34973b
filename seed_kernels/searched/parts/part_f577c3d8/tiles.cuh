// 16 x 16 tiles that a warp holds as mma fragments, and their products X Y' in split FP16.
#pragma once
#include "ptx.cuh"

// With g = lane / 4 and t = lane % 4, v[4c + 2h + e] is the entry (g + 8h, 2t + 8c + e).
struct Tile { float v[8]; };
struct Split { unsigned head[4], rest[4]; };
struct SharedTile { float4 part[2][32]; };
struct SharedSplit { uint4 head[32], rest[32]; };

DEVICE int lane_id() { return threadIdx.x & 31; }
DEVICE int row_of(int i) { return (lane_id() >> 2) + 4 * (i & 2); }
DEVICE int column_of(int i) { return 2 * (lane_id() & 3) + 2 * (i & 4) + (i & 1); }

DEVICE Tile operator-(Tile x, const Tile &y) {
#pragma unroll
  for (int i = 0; i < 8; ++i) x.v[i] -= y.v[i];
  return x;
}

DEVICE Split split(const Tile &x) {
  Split s;
  split(x.v, s.head, s.rest);
  return s;
}

DEVICE float4 part_of(const Tile &x, int c) {
  return make_float4(x.v[4 * c], x.v[4 * c + 1], x.v[4 * c + 2], x.v[4 * c + 3]);
}

DEVICE void store(SharedTile &to, const Tile &x) {
  to.part[0][lane_id()] = part_of(x, 0), to.part[1][lane_id()] = part_of(x, 1);
}

DEVICE Tile load(const SharedTile &from) {
  const float4 a = from.part[0][lane_id()], b = from.part[1][lane_id()];
  return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

DEVICE void store(SharedSplit &to, const Split &x) {
  store_tiles(x.head, shared_address(to.head + lane_id()));
  store_tiles(x.rest, shared_address(to.rest + lane_id()));
}

// The factor of a product that a tile is loaded for. RIGHT has its middle quarters exchanged in the registers,
// which saves moves and changes no value.
enum Side { LEFT, RIGHT };
constexpr bool TRANSPOSED = true;

DEVICE int exchange_middle(int quarter) { return (quarter >> 1) + 2 * (quarter & 1); }

template <Side SIDE, bool TRANSPOSE>
DEVICE void load_quarters(unsigned (&r)[4], const void *row) {
  unsigned m[4];
  if (TRANSPOSE) load_transposed(m, shared_address(row));
  else load_tiles(m, shared_address(row));
#pragma unroll
  for (int i = 0; i < 4; ++i) r[i] = m[SIDE == RIGHT ? exchange_middle(i) : i];
}

template <Side SIDE, bool TRANSPOSE = false>
DEVICE Split load(const SharedSplit &from) {
  const int lane = lane_id(), row = (SIDE == RIGHT) != TRANSPOSE ? 8 * exchange_middle(lane >> 3) + (lane & 7) : lane;
  Split s;
  load_quarters<SIDE, TRANSPOSE>(s.head, from.head + row);
  load_quarters<SIDE, TRANSPOSE>(s.rest, from.rest + row);
  return s;
}

// to = from + X Y'
DEVICE void multiply_add(Tile &to, const unsigned (&x)[4], const unsigned (&y)[4], const Tile &from) {
#pragma unroll
  for (int c = 0; c < 2; ++c) mma_f16(to.v + 4 * c, x, y[c], y[2 + c], from.v + 4 * c);
}

// A sum of products X Y'. The small terms are kept apart, which shortens the chain and truncates less often.
struct Sum {
  Tile large = {}, small = {};

  DEVICE Sum &add(const Split &x, const Split &y) {
    multiply_add(small, x.head, y.rest, small);
    multiply_add(large, x.head, y.head, large);
    multiply_add(small, x.rest, y.head, small);
    return *this;
  }

  DEVICE Tile total() const {
    Tile x;
#pragma unroll
    for (int i = 0; i < 8; ++i) x.v[i] = large.v[i] + small.v[i];
    return x;
  }
};

DEVICE Tile product(const Split &x, const Split &y) { return Sum().add(x, y).total(); }
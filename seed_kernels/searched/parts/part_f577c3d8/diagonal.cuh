// Eliminations of one 16 x 16 tile by one warp, in the layout of an mma accumulator.
//
// Step j = 8b + 2 pair + e needs b and e as constants. The loops over `pair` stay rolled, and end with the shuffles
// for their next turn. Otherwise ptxas puts shuffles off, and then runs them one after another.
#pragma once
#include "square.cuh"
#include "tiles.cuh"

// An upper triangle in shared memory, with its zeros. pairs[i][g] holds the entries (i, g) and (i, g + 8).
struct alignas(16) SharedTriangle {
  float2 pairs[16][8];

  DEVICE float at(int i, int j) const { return (&pairs[i][j & 7].x)[j >> 3]; }
};

// Row and column j of a tile, as far as they meet a lane's entries.
struct Cross {
  float pivot, row[4], column[2];

  DEVICE Cross(const Tile &a, int b, int pair, int e) {
    pivot = __shfl_sync(FULL, a.v[6 * b + e], 9 * pair + 4 * e);
#pragma unroll
    for (int h = 0; h < 2; ++h) column[h] = __shfl_sync(FULL, a.v[4 * b + 2 * h + e], pair, 4);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      row[i] = __shfl_sync(FULL, a.v[4 * (i >> 1) + 2 * b + (i & 1)], 8 * pair + 4 * e + (lane_id() & 3));
  }
};

// The inverse takes the place of the entries that are eliminated.
DEVICE void cholesky_step(Tile &a, Cross x, int b, int pair, int e, float &my_pivot) {
  const float reciprocal = fast_rcp(x.pivot);
  const bool has_column = (lane_id() & 3) == pair;
  if (row_of(0) == 2 * pair + e) my_pivot = x.pivot;
  if (has_column) x.row[2 * b + e] = 1.f;
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    if (h < b) continue;
    const bool below = h > b || row_of(0) > 2 * pair + e;
    const float multiplier = (below ? x.column[h] : 0.f) * reciprocal;
    if (below && has_column) a.v[4 * b + 2 * h + e] = 0.f;
#pragma unroll
    for (int i = 0; i < 4; ++i) a.v[4 * (i >> 1) + 2 * h + (i & 1)] -= multiplier * x.row[i];
  }
}

// For a = R'R, finds R and inv(R').
DEVICE void cholesky(Tile a, Tile &r, Tile &inverse) {
  float pivots[2] = {};
#pragma unroll
  for (int b = 0; b < 2; ++b) {
    Cross x(a, b, 0, 0);
#pragma unroll 1
    for (int pair = 0; pair < 4; ++pair) {
      cholesky_step(a, x, b, pair, 0, pivots[b]);
      cholesky_step(a, Cross(a, b, pair, 1), b, pair, 1, pivots[b]);
      x = Cross(a, b, pair + 1, 0);
    }
  }
  const float roots[2] = {fast_rsqrt(pivots[0]), fast_rsqrt(pivots[1])};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float root = roots[i >> 1 & 1], scaled = a.v[i] * root;
    r.v[i] = column_of(i) >= row_of(i) ? scaled : 0.f;
    inverse.v[i] = column_of(i) < row_of(i) ? scaled : column_of(i) == row_of(i) ? root : 0.f;
  }
}

// Row j of R: its diagonal entry, and those that meet a lane's rows.
struct AddedRow {
  float diagonal;
  float2 entries;

  DEVICE AddedRow(const SharedTriangle &r, int b, int pair, int e) {
    const float2 *row = r.pairs[8 * b + e] + 16 * pair;
    diagonal = (&row[2 * pair + e].x)[b], entries = row[row_of(0)];
  }
};

DEVICE void gauss_jordan_step(Tile &a, Cross x, AddedRow r, int b, int pair, int e, Tile &factors, unsigned &signs) {
  const bool has_row = row_of(0) == 2 * pair + e, has_column = (lane_id() & 3) == pair;
  const float reciprocal = fast_rcp(fabsf(x.pivot) + r.diagonal), sign = copysignf(1.f, x.pivot);
  signs = __funnelshift_l(__float_as_uint(x.pivot), signs, 1);
  float column[2] = {sign * x.column[0] + r.entries.x, sign * x.column[1] + r.entries.y};
  if (has_row) column[b] = sign;
  if (has_column) x.row[2 * b + e] = -1.f;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int h = i >> 1 & 1, at = 2 * (i >> 2) + (i & 1);
    const bool in_row = h == b && has_row, in_column = at == 2 * b + e && has_column;
    a.v[i] = (in_row || in_column ? 0.f : a.v[i]) - x.row[at] * (column[h] * reciprocal);
    if (in_row) factors.v[i] = a.v[i];
  }
}

// Turns a = C' into inv(C + S R)', where S holds the signs that keep each pivot from cancelling. With C + S R = V U,
// `factors` gets the transpose of inv(U) + I - V. Returns S, with bit 15 - j set if sign j is negative.
DEVICE unsigned gauss_jordan(Tile &a, const SharedTriangle &r, Tile &factors) {
  unsigned signs = 0;
  factors = {};
#pragma unroll
  for (int b = 0; b < 2; ++b) {
    AddedRow added(r, b, 0, 0);
    Cross x(a, b, 0, 0);
#pragma unroll 1
    for (int pair = 0; pair < 4; ++pair) {
      const AddedRow second(r, b, pair, 1);
      gauss_jordan_step(a, x, added, b, pair, 0, factors, signs);
      gauss_jordan_step(a, Cross(a, b, pair, 1), second, b, pair, 1, factors, signs);
      added = AddedRow(r, b, (pair + 1) & 3, 0);
      x = Cross(a, b, pair + 1, 0);
    }
  }
  return signs;
}

// -X S, for the signs of `gauss_jordan`.
DEVICE Tile with_opposite_signs(Tile x, unsigned signs) {
#pragma unroll
  for (int i = 0; i < 8; ++i)
    x.v[i] = __uint_as_float(__float_as_uint(x.v[i]) ^ (~signs << (16 + column_of(i)) & 0x80000000u));
  return x;
}
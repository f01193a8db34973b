// Applies one record of reflectors to the columns in registers.
#pragma once
#include "deflate.cuh"

template <int I> struct Index { static constexpr int value = I; };
// Calls f for the slots from I down to `first`.
template <int I, class F> DEVICE void descend(int first, F f) {
  f(Index<I>{});
  if constexpr (I > 0)
    if (I > first) descend<I - 1>(first, f);
}

// C -= V T' V' C with record k, at the shared address `record`. Writes out the rows of R that this finishes.
// Returns whether the columns looked spent to all threads (see deflate.cuh).
DEVICE bool apply(Tile (&c)[S], u32 record, int k, bool writes, float *out, float restore, u32 &round, Place at) {
  const int first = first_slot(k, at);
  const u32 mine = record + at.warp * WARP_BYTES + EXTRA * TILE_BYTES;
  u32 v[2][2 * PARTS][4];

  Square w = {};
  if (first < S) {
    const u32 from = mine + at.lane * 16;
    FOR(p, 2 * PARTS) load_tiles(v[(S - 1) & 1][p], from + (S - 1) * TILE_BYTES + p * 512);
    descend<S - 1>(first, [&](auto index) {
      constexpr int s = decltype(index)::value;
      if (s + EXTRA > 0) FOR(p, 2 * PARTS) load_tiles(v[~s & 1][p], from + (s - 1) * TILE_BYTES + p * 512);
      auto product = [&](const u32 (&a)[2][4], int side, int part) {
        FOR(m, 2) FOR(q, 4) mma(w[m][q], a[m], v[side][2 * part + (q >> 1)][2 * (q & 1)], v[side][2 * part + (q >> 1)][2 * (q & 1) + 1]);
      };
      u32 a[2][4], rest[2][4];
      heads(a, c[s]);
      product(a, s & 1, 0);
      if (SPLIT == 2 || (SPLIT == 1 && s == first)) {
        product(a, (s + EXTRA) & 1, PARTS - 1);
        rests(rest, c[s], a);
        product(rest, s & 1, 0);
      }
    });
  }

  float2 sum[4];
  u32 halves[4];
  if (SPLIT) sum_over_warps(sum, w, at);
  else sum_halves_over_warps(halves, w, at);
  if (NW == 4 || at.warp < 4) {  // Times -T. The heads ride in the operand's upper rows, and the rests in its lower ones.
    u32 a[2][4], t[4][2][4];
    FOR(q, 4) FOR(part, 2) load_tiles_transposed(t[q][part], record + V_BYTES + (2 * q + part) * 512 + at.lane * 16);
    if (!SPLIT) FOR(q, 4) sum[q] = unpack(halves[q]);
    sum_over_cluster(sum, round, at);
    FOR(q, 4) {
      const u32 head = a[q >> 1][2 * (q & 1)] = SPLIT || CL > 1 ? pack(sum[q].x, sum[q].y) : halves[q];
      a[q >> 1][2 * (q & 1) + 1] = SPLIT ? pack_rest(sum[q].x, sum[q].y, head) : 0;
    }
    const u32 weights = at.shared + AT_WEIGHTS + (at.warp >> 1) * 1024 + (at.warp & 1) * 128 + at.lane * 4;
    float y[4][4] = {};
    FOR(part, 2) FOR(p, 2) FOR(q, 4) mma(y[q], a[p], t[q][part][2 * p], t[q][part][2 * p + 1]);
    FOR(q, 4) {
      if (SPLIT) y[q][0] += y[q][2], y[q][1] += y[q][3];
      const u32 head = pack(y[q][0], y[q][1]);
      store_word(weights + q * 256, head);
      if (SPLIT) store_word(weights + q * 256 + 2048, pack_rest(y[q][0], y[q][1], head));
    }
  }
  const u32 from = mine + (at.lane >> 3 & 1) * 256 + (at.lane >> 4) * 128 + (at.lane & 7) * 16;
  FOR(p, 2 * PARTS) load_tiles_transposed(v[(S - 1) & 1][p], from + (S - 1) * TILE_BYTES + p * 512);
  bool hint = false;
  if (DEFLATES) hint = __syncthreads_and(looks_spent(c, k + 1));
  else __syncthreads();

  if (first < S) {
    const bool finishes = writes && tile_of(first, at) < 2 * (k + 1);
    u32 y[2][4][4];
    FOR(part, SPLIT ? 2 : 1) FOR(i, 4) load_tiles(y[part][i], at.shared + AT_WEIGHTS + at.lane * 16 + part * 2048 + i * 512);
    descend<S - 1>(first, [&](auto index) {
      constexpr int s = decltype(index)::value;
      if (s + EXTRA > 0) FOR(p, 2 * PARTS) load_tiles_transposed(v[~s & 1][p], from + (s - 1) * TILE_BYTES + p * 512);
      auto product = [&](int y_part, int side, int part) {
        FOR(p, 2) FOR(m, 2) FOR(h, 2) mma(c[s][m][h], y[y_part][2 * m + p], v[side][2 * part + p][2 * h], v[side][2 * part + p][2 * h + 1]);
      };
      product(0, s & 1, 0);
      if (SPLIT == 2) product(0, s & 1, PARTS - 1), product(1, s & 1, 0);
      if (s == first) {
        if (SPLIT == 1) product(0, ~s & 1, 0), product(1, s & 1, 0);
        if (finishes) FOR(r, 4) __stcs((float4 *)(out + (s * ALL * 16 + ROW(r)) * N), get_row(c[s], r, restore));
      }
    });
  }
  return hint;
}
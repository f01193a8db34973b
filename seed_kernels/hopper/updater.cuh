// Warpgroup 1's part of the chain. It hands over the next pivot rows before it knows whether the last four
// steps were safe, and commits those steps only afterwards.

#pragma once

#include "chain.cuh"

struct Updater {
  Shared& s;
  const Place& at;
  Span span;
  const int column;    // and column + 8
  Fragment gram, top;  // -G, and the top square or M; m is the column

  DEVICE Updater(Shared& s, const Place& at, Span span)
      : s(s), at(at), span(span), column((at.thread >> 1 & WARP_OF_M) + (at.lane >> 2)) {}

  DEVICE int row(int element) const {
    return ((span.first + 8 * (element >> 2)) & EIGHT_ROWS) + at.row + (element & 1);
  }

  DEVICE void load() {
    UNROLL
    for (int i = 0; i < 32; i++) {
      const int r = row(i), c = column + 8 * side(i);
      const float both = s.square[0].values[r][c] + s.square[0].values[c][r];
      gram[i] = both * (-0.5f * s.inverse_norm[c]) * s.inverse_norm[r];
      top[i] = s.square[1].values[r][c] * s.inverse_norm[c];
    }
  }

  // Takes the four elements of each matrix that hold the pivot rows.
  template <int HALF>
  DEVICE void hand_over_rows(const float* of_gram, const float* of_top) {
    if (at.row >> 2 != HALF) return;
    UNROLL
    for (int h = 0; h < 2; h++) {
      const int c = column + 8 * h;
      ((float2*)&s.gram_rows[HALF][c])[at.lane & 1] = make_float2(of_gram[2 * h], of_gram[2 * h + 1]);
      ((float2*)&s.top_rows[HALF][c])[at.lane & 1] = make_float2(of_top[2 * h], of_top[2 * h + 1]);
    }
  }

  template <int HALF>
  DEVICE void hand_over_columns() {
    UNROLL
    for (int i = 0; i < 4; i++) top[i] = at.row >> 2 == HALF ? row(i) == column + 8 * side(i) : top[i];
    if (((column ^ span.first) & (WARP_OF_M | HALF_OF_EIGHT)) == 0) {  // one of its two columns is a pivot
      UNROLL
      for (int i = 0; i < 8; i++)
        s.top_columns[column & 3][4 * i + (at.lane & 3)] =
            make_float4(top[4 * i], top[4 * i + 1], top[4 * i + 2], top[4 * i + 3]);
    }
    sync_threads(COLUMNS_READY, THREADS);
  }

  // The left operand repeats its vector along k; the right one has the highs and then the lows.
  DEVICE uint2 right_operand(const uint4* vectors, int block) const {
    return ((const uint2*)vectors)[16 * block + (at.lane >> 1)];
  }

  // Applies four steps. Returns whether more follow.
  template <int HALF>
  DEVICE bool advance() {
    const int left = (column & WARP_OF_M) + (at.lane & 15);
    const uint4* r = s.r_vectors[HALF];
    u32 r_left[4], multipliers[4];
    uint2 pivots[8];
    float next_gram[4], next_top[4];
    ROLLED
    for (;;) {
      sync_threads(UPDATE_READY, THREADS);
      load_matrices(multipliers, &s.multipliers[left]);
      pivots[0] = right_operand(s.column_vectors, HALF);
      load_matrices(r_left, &r[span.rotated(left)]);
      small_product(next_top, top + 4 * HALF, multipliers, pivots[0]);
      small_product(next_gram, gram + 4 * HALF, r_left, right_operand(r, HALF));
      UNROLL
      for (int i = 1; i < 8; i++) pivots[i] = right_operand(s.column_vectors, (i + HALF) & 7);
      hand_over_rows<1 - HALF>(next_gram, next_top);
      if (!sync_threads_or(ROWS_READY, THREADS, false)) break;
      span.cut_short(s, at);
      if (span.end <= span.first) return false;
      sync_threads(COLUMNS_READY, THREADS);
    }
    Fragment old_gram, old_top;
    UNROLL
    for (int i = 0; i < 32; i++) old_gram[i] = gram[i], old_top[i] = top[i];
    UNROLL
    for (int i = 0; i < 4; i++) gram[i] = next_gram[i], top[i] = next_top[i];
    UNROLL
    for (int i = 1; i < 8; i++)
      small_product(top + 4 * i, old_top + 4 * ((i + HALF) & 7), multipliers, pivots[i]);
    span.first += 4;
    if (span.first >= span.end) return false;
    hand_over_columns<1 - HALF>();
    UNROLL
    for (int i = 1; i < 8 - HALF; i++)
      small_product(gram + 4 * i, old_gram + 4 * (i + HALF), r_left, right_operand(r, i + HALF));
    return true;
  }

  DEVICE int run() {
    load();
    hand_over_rows<0>(gram, top);
    sync_threads(WHOLE_CHAIN, THREADS);
    hand_over_columns<0>();
    ROLLED
    while (advance<0>() && advance<1>()) {
    }
    if (span.begin == 0 && span.end == 64) return 64;
    // The solver wrote M's new columns. Earlier reflectors pass through; later columns take what was done.
    UNROLL
    for (int i = 0; i < 32; i++) {
      const int r = row(i), c = column + 8 * side(i);
      if (c < span.begin || c >= span.end)
        s.square[1].values[c][r] = c >= span.end && r < span.end ? top[i] : r == c;
    }
    return span.end;
  }
};

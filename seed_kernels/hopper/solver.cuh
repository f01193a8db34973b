// Warpgroup 0's part of the chain. Every thread factors the 4×4 pivot block for itself, which is quicker than
// any shuffle, and carries one column or one row along.

#pragma once

#include "chain.cuh"

// The four pivot rows of both matrices, in one column.
struct PivotRows {
  float gram[4], top[4];  // the first is negated

  DEVICE void read(const Shared& s, int half, int column) {
    read_four(&s.gram_rows[half][column], gram);
    read_four(&s.top_rows[half][column], top);
  }
};

// Four steps on the pivot block. A column without a reflector leaves its top row to R as it is.
struct PivotBlock {
  PivotRows columns[4];  // each entry ends as it was when its row or column became the pivot
  float switches[4];     // 0 for a step that has a reflector
  float kept[4];         // 1 for one that is due and has none
  float r[4][4], multiplier[4][4];
  float pivot[4], inverse_beta[4], lead[4], inverse_lead[4];

  DEVICE void read_switches(const Shared& s, int first) {
    read_four(&s.switches[first], switches), read_four(&s.kept[first], kept);
  }

  DEVICE void read(const Shared& s, int half, int first) {
    UNROLL
    for (int k = 0; k < 4; k++) columns[k].read(s, half, first + k);
  }

  DEVICE float& gram(int row, int column) { return columns[column].gram[row]; }
  DEVICE float& top(int row, int column) { return columns[column].top[row]; }
  DEVICE float row_of_r(int j, const PivotRows& of) const {
    return fmaf(of.gram[j], -inverse_beta[j], of.top[j] * kept[j]);
  }

  DEVICE void factor() {
    UNROLL
    for (int j = 0; j < 4; j++) {
      pivot[j] = switches[j] - gram(j, j);
      inverse_beta[j] = -copysignf(fast_rsqrt(pivot[j]), top(j, j));
      lead[j] = top(j, j) + gram(j, j) * inverse_beta[j];
      inverse_lead[j] = fast_reciprocal(lead[j] + switches[j]);
      UNROLL
      for (int k = j + 1; k < 4; k++) {
        r[j][k] = row_of_r(j, columns[k]);
        multiplier[j][k] = (top(j, k) - r[j][k]) * inverse_lead[j];
        UNROLL
        for (int i = j + 1; i <= k; i++) gram(i, k) += r[j][i] * r[j][k];
        UNROLL
        for (int i = j + 1; i < 4; i++) top(i, k) -= top(i, j) * multiplier[j][k];
      }
    }
  }
};

// The loop's shape is for ptxas, which would otherwise put each load just before its use,
// and the recording ahead of what the updater is waiting for.
// A carrier either reads pivot rows of its own, or WATCHES_M and may find a step unsafe.
template <class Carrier>
DEVICE void solve(Shared& s, const Place& at, Span& span, Carrier& carrier) {
  sync_threads(WHOLE_CHAIN, THREADS);
  ROLLED
  do {
    int half = span.first >> 2 & 1;
    bool is_cut, has_more;
    PivotBlock block;
    block.read_switches(s, span.first);
    block.read(s, half, span.first);
    if constexpr (!Carrier::WATCHES_M) carrier.read(s, span, half);
    ROLLED
    do {
      block.factor();
      carrier.carry(s, span, half, block);
      sync_threads(UPDATE_READY, THREADS);
      bool is_unsafe = false;
      if (span.first + 4 > span.begin) {
        carrier.record(s, span, block);
        if constexpr (Carrier::WATCHES_M) is_unsafe = carrier.is_unsafe();
      }
      span.first += 4, half ^= 1, has_more = span.first < span.end;
      block.read_switches(s, span.first & 63);
      is_cut = sync_threads_or(ROWS_READY, THREADS, is_unsafe);
      block.read(s, half, span.first & 63);
      if constexpr (!Carrier::WATCHES_M) carrier.read(s, span, half);
    } while (!is_cut & has_more);
    if (!is_cut) return;
    span.first -= 4;
    if constexpr (Carrier::WATCHES_M)
      span.cut_short(s, at, carrier.unsafe_step(span));
    else
      span.cut_short(s, at);
  } while (span.first < span.end);
}

// Square 0 keeps each pivot row of the top square. G's column for τ·v is a multiple of G's pivot row
// less that row, and the row is taken off only when its entries are due.
struct ColumnCarrier {
  static constexpr bool WATCHES_M = false;

  const int c;
  const float norm;
  const bool reflects;
  float aligned = 0.f;
  PivotRows own;
  float due[4], r[4];

  DEVICE int own_step(const Span& span) const { return reflects && c < span.end ? c : 64; }

  DEVICE void read(const Shared& s, const Span& span, int half) {
    own.read(s, half, c);
    read_four(own_step(span) < span.first ? &s.square[0].values[c][span.first] : s.zeros, due);
  }

  DEVICE void carry(Shared& s, const Span& span, int half, PivotBlock& block) {
    sync_threads(COLUMNS_READY, THREADS);
    float removed[4], multiplier[4];
    UNROLL
    for (int j = 0; j < 4; j++) own.gram[j] += due[j];
    UNROLL
    for (int j = 0; j < 4; j++) {
      const float is_pivot = own_step(span) == span.first + j;
      r[j] = block.row_of_r(j, own);
      removed[j] = r[j] - is_pivot * own.top[j] * block.inverse_beta[j];
      multiplier[j] = is_pivot ? -1.f - block.inverse_beta[j] : (r[j] - own.top[j]) * block.inverse_lead[j];
      UNROLL
      for (int k = j + 1; k < 4; k++) {
        own.gram[k] += is_pivot * block.top(j, k);
        own.gram[k] += block.r[j][k] * removed[j];
        own.top[k] += block.top(k, j) * multiplier[j];
      }
    }
    s.r_vectors[half][span.rotated(c)] = split_four(removed);
    s.multipliers[c] = split_four(multiplier);
  }

  DEVICE void record(Shared& s, const Span& span, const PivotBlock& block) {
    const float distance = span.first - c;  // factors of 0 and 1 are quicker than predicates
    UNROLL
    for (int j = 0; j < 4; j++) {
      const float of_t = __saturatef(distance + j - block.switches[j]) * (r[j] - own.top[j]);
      const float of_r = __saturatef(1 - j - distance) * norm * r[j];
      aligned += of_t * of_t;
      const int step = span.first + j;
      // An earlier round's row must stay. A harmless store is quicker than a predicate.
      (step < span.begin ? s.square[0].values : s.triangles)[step][c] = of_t + of_r;
      s.square[0].values[step][c] = own.top[j];
    }
  }

  DEVICE void finish(Shared& s, const Span& span) const {
    // The largest sum of squares in a row of T. Floats that are not negative sort as their bits do.
    const int most_aligned = __reduce_max_sync(ALL_LANES, __float_as_int(aligned));
    if (c % 32 == 0) s.aligned[c / 32] = __int_as_float(most_aligned);
    if (c >= span.begin) s.tau[c] = c < span.end ? s.new_tau[c] : 0.f;
    if (c < span.begin || c >= span.end) s.output_factor[c] = norm;
  }
};

struct RowCarrier {
  static constexpr bool WATCHES_M = true;

  const int i;
  float x[4];
  float room[4];  // for M to grow, in each of the latest four steps

  DEVICE void carry(Shared& s, const Span& span, int half, const PivotBlock& block) {
    float tau[4];
    UNROLL
    for (int j = 0; j < 4; j++) tau[j] = -block.lead[j] * block.inverse_beta[j];
    if (i == 0) write_four(&s.new_tau[span.first], tau);
    sync_threads(COLUMNS_READY, THREADS);
    const int word = 2 * (span.rotated(i) & PAIR_OF_ROWS) + (span.first >> 2 & 2) + (i & 1);
    UNROLL  // volatile, or ptxas waits for each before it asks for the next
    for (int j = 3; j >= 0; j--) x[j] = ((const volatile float*)s.top_columns[j])[word];
    UNROLL
    for (int j = 0; j < 4; j++) {
      UNROLL
      for (int k = j + 1; k < 4; k++) x[k] -= x[j] * block.multiplier[j][k];
    }
    s.column_vectors[span.rotated(i)] = split_four(x);
  }

  DEVICE void record(Shared& s, const Span& span, const PivotBlock& block) {
    if (i == 0) write_four(&s.output_factor[span.first], block.inverse_lead);
    UNROLL
    for (int j = 0; j < 4; j++) {
      const float m = i - span.first <= j ? x[j] : 0.f;
      s.square[1].values[span.first + j][i] = m;
      room[j] = GROWTH * block.pivot[j] - m * m;
    }
  }

  DEVICE bool is_unsafe() const { return fminf(fminf(room[0], room[1]), fminf(room[2], room[3])) < 0.f; }

  DEVICE int unsafe_step(const Span& span) const {
    int step = 64;
    UNROLL
    for (int j = 3; j >= 0; j--) step = room[j] < 0.f ? span.first + j : step;
    return step;
  }
};

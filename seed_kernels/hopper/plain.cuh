// Householder's own method on a panel, a column at a time and all in FP32.
//
// Each step needs a sum over the whole strip, so it is several times slower than the chain. But it is
// right on any input. It takes the panels that the chain cannot be trusted with.

#pragma once

#include "householder.cuh"
#include "sums.cuh"

// The pivot column below the diagonal, in shared memory. A thread reads the 16 rows that it has of a tile.
struct Tail {
  float4* quads;

  struct alignas(16) Rows {
    float values[16];
    DEVICE float operator[](int element) const { return values[2 * (element >> 2) + (element & 1)]; }
  };

  DEVICE Tail(Shared& s, const Place& at, int j)
      : quads((float4*)s.square[1].values[8 * (2 * (j & 1) + at.group)] + (at.lane & 3)) {}

  DEVICE void write(int slot, const Fragment& x, int h) const {
    UNROLL
    for (int b = 0; b < 8; b++)
      ((float2*)&quads[16 * slot + 4 * (b >> 1)])[b & 1] =
          make_float2(x[4 * b + 2 * h], x[4 * b + 2 * h + 1]);
  }

  DEVICE Rows read(int slot) const {
    Rows rows;
    UNROLL
    for (int q = 0; q < 4; q++) read_four(&quads[16 * slot + 4 * q], &rows.values[4 * q]);
    return rows;
  }

  // Each slot's rows are read during the work on the slot before it.
  template <class Work>
  DEVICE void for_active(Strip& strip, Rows rows, Work work) const {
    UNROLL
    for (int slot = 0; slot < SLOTS; slot++) {
      if (slot >= strip.count) return;
      const Rows next = slot + 1 < SLOTS ? read(slot + 1) : rows;
      work(strip.x[slot], rows);
      rows = next;
    }
  }
};

struct PlainPanel {
  Shared& s;
  const Place& at;
  Phases& phases;
  Strip& strip;
  const bool has_top;
  float factor[2] = {1.f, 1.f};  // what turns each finished column into v

  // Returns row j of this thread's two columns, and clears it in those that are not yet reflectors.
  DEVICE float2 take_row(int j) {
    const bool odd = j & 1;
    float row[2];
    UNROLL
    for (int h = 0; h < 2; h++) {
      float &even_row = strip.x[0][2 * h], &odd_row = strip.x[0][2 * h + 1];
      const float upper = even_row, lower = odd_row;
      const bool clears = has_top && at.row == (j & 6) && at.column + h >= j;
      row[h] = __shfl_sync(ALL_LANES, odd ? lower : upper, j >> 1, 4);
      even_row = clears && !odd ? 0.f : upper, odd_row = clears && odd ? 0.f : lower;
    }
    return has_top ? make_float2(row[0], row[1]) : make_float2(0.f, 0.f);
  }

  DEVICE void step(int j) {
    const Tail tail(s, at, j);
    const float2 top = take_row(j);
    UNROLL
    for (int h = 0; h < 2; h++) {
      if (at.column + h != j) continue;
      FOR_ACTIVE (slot, strip) tail.write(slot, strip.x[slot], h);
    }
    __syncthreads();

    float2 product = make_float2(0.f, 0.f);
    const Tail::Rows first_rows = tail.read(0);
    tail.for_active(strip, first_rows,
                    [&](Fragment& x, const Tail::Rows& rows) { add_products(product, x, rows); });
    product = over_four_lanes(product);
    const ColumnSums sums(s, at, phases, make_float4(product.x, product.y, top.x, top.y));
    sums.wait(s, phases);
    const float alpha = sums.total(s, at, j, 2), squares = sums.total(s, at, j, 0);
    float entries[2], products[2];  // read ahead of the stores below, which the compiler cannot move them past
    UNROLL
    for (int h = 0; h < 2; h++)
      entries[h] = sums.total(s, at, at.column + h, 2), products[h] = sums.total(s, at, at.column + h, 0);
    const Reflector reflector(alpha, squares, squares <= s.negligible[j]);

    const bool writes = at.row == 0 && at.group == 0;
    float multiplier[2];
    UNROLL
    for (int h = 0; h < 2; h++) {
      const int c = at.column + h;
      const float entry = entries[h], taken = reflector.taken_from(entry, products[h]);
      multiplier[h] = c > j ? taken * reflector.inverse_lead : 0.f;
      if (writes && c >= j) s.triangles[j][c] = entry - taken;
      if (writes && c < j) s.square[0].values[c][j] = taken * factor[h];
      if (writes && c == j) s.tau[j] = reflector.tau;
      if (c == j) factor[h] = reflector.inverse_lead;
    }
    if (reflector.tau == 0.f) return;  // as in every step on a triangular matrix
    tail.for_active(strip, first_rows, [&](Fragment& x, const Tail::Rows& rows) {
      UNROLL
      for (int i = 0; i < 32; i++) x[i] -= rows[i] * multiplier[side(i)];
    });
  }

  // The first tile turns by eight rows at a time, so that row j is always in the same registers.
  DEVICE void run(int begin) {
    ROLLED
    for (int first = 0; first < 64; first += 8) {
      ROLLED
      for (int j = max(first, begin); j < first + 8; j++) step(j);
      Fragment old;
      UNROLL
      for (int i = 0; i < 32; i++) old[i] = strip.x[0][i];
      UNROLL
      for (int i = 0; i < 32; i++) strip.x[0][i] = old[(i + 4) & 31];
    }
    UNROLL
    for (int slot = 0; slot < SLOTS; slot++) scale_columns(strip.x[slot], make_float2(factor[0], factor[1]));
    UNROLL
    for (int i = 0; i < 32; i++)
      if (has_top && at.n(i) == at.column + side(i)) strip.x[0][i] = 1.f;
    __syncthreads();
  }
};

DEVICE void reflect_columns(Shared& s, const Place& at, Phases& phases, Strip& strip, int diagonal,
                            int begin) {
  PlainPanel{s, at, phases, strip, strip.tile(at, 0) == diagonal}.run(begin);
}

// T's columns from `begin` on, given vₖᵀ·vⱼ·τⱼ at [k][j]. Rows do not depend on each other; four lanes share
// one.
DEVICE void extend_t(Shared& s, const Place& at, const Square& products, int begin) {
  const int i = at.thread >> 2;
  const float tau = s.tau[i];
  ROLLED
  for (int first = begin & ~3; first < 64; first += 4) {
    float t[4] = {};
    _Pragma("unroll 2")
    for (int k = i + (at.lane & 3); k < first; k += 4) {
      const float known = k == i ? tau : s.triangles[k][i];
      const float4 p = *(const float4*)&products.values[k][first];
      t[0] += known * p.x, t[1] += known * p.y, t[2] += known * p.z, t[3] += known * p.w;
    }
    __syncwarp();
    UNROLL
    for (int u = 0; u < 4; u++) t[u] = over_four_lanes(t[u]);
    UNROLL
    for (int u = 0; u < 4; u++) {
      const int j = first + u;
      UNROLL
      for (int w = 0; w < u; w++) t[u] += t[w] * products.values[first + w][j];
      t[u] = j < i ? 0.f : j == i ? tau : j < begin ? s.triangles[j][i] : -t[u];
      if (j > i && j >= begin && at.row == 0) s.triangles[j][i] = t[u];
    }
    __syncwarp();
  }
  __syncthreads();
}

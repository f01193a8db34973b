// Householder's own method on a panel, a column at a time and all in FP32.
//
// Each step needs a sum over the whole strip, so it is several times slower than the chain. But it is
// right on any input. It takes the panels that the chain cannot be trusted with, and the last one, which
// is square and so always ends in nearly dependent columns.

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
    for (int q = 0; q < 4; q++) *(float4*)&rows.values[4 * q] = quads[16 * slot + 4 * q];
    return rows;
  }
};

// Adds Σ x·y to each column's total, in short runs: a long one would lose small terms behind a large one.
template <class Other>
DEVICE void add_products(float2& total, const Fragment& x, const Other& y) {
  float sum[4] = {};
  UNROLL
  for (int i = 0; i < 32; i++) sum[i & 3] += x[i] * y[i];
  total.x += sum[0] + sum[1], total.y += sum[2] + sum[3];
}

// The last panel is one tile. Its warpgroup needs no sum with any other, and nothing needs its T.
template <bool LAST>
struct PlainPanel {
  static constexpr int TILES = LAST ? 1 : SLOTS;
  Shared& s;
  const Place& at;
  Phases& phases;
  Strip& strip;
  const bool has_top;
  float factor[2] = {1.f, 1.f};  // what turns each finished column into v

  DEVICE bool is_active(int slot) const { return LAST ? has_top : slot < strip.count; }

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
    float2 top = take_row(j);
    UNROLL
    for (int h = 0; h < 2; h++) {
      if (at.column + h != j) continue;
      UNROLL
      for (int slot = 0; slot < TILES; slot++)
        if (is_active(slot)) tail.write(slot, strip.x[slot], h);
      if (LAST && has_top && at.row == 0) s.output_factor[j] = h ? top.y : top.x;
    }
    __syncthreads();
    if (LAST && !has_top) return;

    float2 product = make_float2(0.f, 0.f);
    Tail::Rows rows;
    UNROLL
    for (int slot = 0; slot < TILES; slot++)
      if (is_active(slot)) add_products(product, strip.x[slot], rows = tail.read(slot));
    product = make_float2(over_four_lanes(product.x), over_four_lanes(product.y));
    float alpha, squares;
    if (LAST) {
      float sum[2] = {};
      UNROLL
      for (int i = 0; i < 16; i++) sum[i & 1] += rows.values[i] * rows.values[i];
      alpha = s.output_factor[j], squares = over_four_lanes(sum[0] + sum[1]);
    } else {
      const ColumnSums sums(s, at, phases, make_float4(product.x, product.y, top.x, top.y));
      sums.wait(s, phases);
      squares = sums.total(s, at, j, 0), alpha = sums.total(s, at, j, 2);
      product = make_float2(sums.total(s, at, at.column, 0), sums.total(s, at, at.column + 1, 0));
      top = make_float2(sums.total(s, at, at.column, 2), sums.total(s, at, at.column + 1, 2));
    }

    const bool live = !(squares <= s.negligible[j]);
    const float squared = alpha * alpha + squares, inverse_beta = -copysignf(fast_rsqrt(squared), alpha);
    const float lead = alpha - squared * inverse_beta;
    const float inverse_lead = live ? fast_reciprocal(lead) : 0.f, tau = live ? -lead * inverse_beta : 0.f;
    const bool writes = at.row == 0 && (LAST || at.group == 0);
    float multiplier[2];
    UNROLL
    for (int h = 0; h < 2; h++) {
      const int c = at.column + h;
      const float entry = h ? top.y : top.x;
      const float taken = tau * (entry + (h ? product.y : product.x) * inverse_lead);
      multiplier[h] = c > j ? taken * inverse_lead : 0.f;
      if (writes && c >= j) s.triangles[j][c] = entry - taken;
      if (writes && c < j && !LAST) s.square[0].values[c][j] = taken * factor[h];
      if (writes && c == j) s.tau[j] = tau;
      if (c == j) factor[h] = inverse_lead;
    }
    UNROLL
    for (int slot = 0; slot < TILES; slot++) {
      if (!is_active(slot)) continue;
      if (!LAST) rows = tail.read(slot);
      UNROLL
      for (int i = 0; i < 32; i++) strip.x[slot][i] -= rows[i] * multiplier[side(i)];
    }
  }

  // The first tile turns by eight rows at a time, so that row j is always in the same registers.
  DEVICE void run(int begin, int end) {
    ROLLED
    for (int first = 0; first < 64; first += 8) {
      ROLLED
      for (int j = max(first, begin); j < min(first + 8, end); j++) step(j);
      Fragment old;
      UNROLL
      for (int i = 0; i < 32; i++) old[i] = strip.x[0][i];
      UNROLL
      for (int i = 0; i < 32; i++) strip.x[0][i] = old[(i + 4) & 31];
    }
    UNROLL
    for (int slot = 0; slot < TILES; slot++) scale_columns(strip.x[slot], make_float2(factor[0], factor[1]));
    UNROLL
    for (int i = 0; i < 32; i++)
      if (!LAST && has_top && at.n(i) == at.column + side(i)) strip.x[0][i] = 1.f;
    __syncthreads();
  }
};

template <bool LAST>
DEVICE void reflect_columns(Shared& s, const Place& at, Phases& phases, Strip& strip, int diagonal, int begin,
                            int end) {
  PlainPanel<LAST>{s, at, phases, strip, strip.tile(at, 0) == diagonal}.run(begin, end);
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

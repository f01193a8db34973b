// Householder's own method on a panel, a column at a time and all in FP32.
//
// Each step needs a sum over the whole strip, so it is several times slower than the chain. But it is
// right on any input. It takes the panels that the chain cannot be trusted with, and the last one, which
// is square and so always ends in nearly dependent columns.

// Returns row j of this thread's two columns, and clears it in those that are not yet reflectors.
// A search by halves, because an index that is not a constant would move the strip to local memory.
template <int FIRST = 0, int COUNT = 8>
DEVICE float2 take_row(const Place& at, Fragment& x, int j) {
  if constexpr (COUNT > 1) {
    constexpr int MIDDLE = FIRST + COUNT / 2;
    return j < 8 * MIDDLE ? take_row<FIRST, COUNT / 2>(at, x, j) : take_row<MIDDLE, COUNT / 2>(at, x, j);
  } else {
    const bool odd = j & 1;
    float row[2];
    UNROLL
    for (int h = 0; h < 2; h++) {
      const float even_row = x[4 * FIRST + 2 * h], odd_row = x[4 * FIRST + 2 * h + 1];
      const bool clears = at.row == (j & 6) && at.column + h >= j;
      row[h] = __shfl_sync(ALL_LANES, odd ? odd_row : even_row, j >> 1, 4);
      x[4 * FIRST + 2 * h] = clears && !odd ? 0.f : even_row;
      x[4 * FIRST + 2 * h + 1] = clears && odd ? 0.f : odd_row;
    }
    return make_float2(row[0], row[1]);
  }
}

// The pivot column below the diagonal, in shared memory. A thread reads the 16 rows that it has of a tile.
struct Tail {
  float4* quads;

  DEVICE Tail(Shared& s, const Place& at, int j)
      : quads((float4*)s.square[1].values[8 * (2 * (j & 1) + at.group)] + (at.lane & 3)) {}

  DEVICE void write(int slot, const Fragment& x, int h) const {
    UNROLL
    for (int q = 0; q < 4; q++) {
      const float* v = x + 8 * q + 2 * h;
      quads[16 * slot + 4 * q] = make_float4(v[0], v[1], v[4], v[5]);
    }
  }

  // The entry in the row of a fragment's element.
  DEVICE float operator()(int slot, int element) const {
    const float4 v = quads[16 * slot + 4 * (element >> 3)];
    return element & 4 ? (element & 1 ? v.w : v.z) : (element & 1 ? v.y : v.x);
  }
};

// Σ x·other over this warpgroup's rows, in short runs: a long one would lose small terms behind a large one.
template <int TILES, class Other>
DEVICE float2 column_products(const Strip& strip, Other other) {
  float2 total = make_float2(0.f, 0.f);
  UNROLL
  for (int slot = 0; slot < TILES; slot++) {
    if (slot >= strip.count) continue;
    float sum[4] = {};
    UNROLL
    for (int i = 0; i < 32; i++) sum[i & 3] += strip.x[slot][i] * other(slot, i);
    total.x += sum[0] + sum[1], total.y += sum[2] + sum[3];
  }
  return make_float2(over_four_lanes(total.x), over_four_lanes(total.y));
}

// The last panel is one tile. Its warpgroup needs no sum with any other, and nothing needs its T.
template <bool LAST>
DEVICE void reflect_columns(Shared& s, const Place& at, Phases& phases, Strip& strip, int diagonal, int begin,
                            int end) {
  constexpr int TILES = LAST ? 1 : SLOTS;
  const bool has_top = strip.tile(at, 0) == diagonal;
  float factor[2] = {1.f, 1.f};  // what turns each finished column into v
  ROLLED
  for (int j = begin; j < end; j++) {
    const Tail tail(s, at, j);
    float2 top = has_top ? take_row(at, strip.x[0], j) : make_float2(0.f, 0.f);
    UNROLL
    for (int h = 0; h < 2; h++) {
      if (at.column + h != j) continue;
      UNROLL
      for (int slot = 0; slot < TILES; slot++)
        if (slot < strip.count) tail.write(slot, strip.x[slot], h);
      if (LAST && has_top && at.row == 0) s.output_factor[j] = h ? top.y : top.x;
    }
    __syncthreads();
    if (LAST && !has_top) continue;

    float2 product = column_products<TILES>(strip, tail);
    float alpha, squares;
    if (LAST) {
      float sum[2] = {};
      UNROLL
      for (int i = 0; i < 32; i++)
        if (!side(i)) sum[i & 1] += tail(0, i) * tail(0, i);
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
    float multiplier[2];
    UNROLL
    for (int h = 0; h < 2; h++) {
      const int c = at.column + h;
      const float entry = h ? top.y : top.x;
      const float taken = tau * (entry + (h ? product.y : product.x) * inverse_lead);
      multiplier[h] = c > j ? taken * inverse_lead : 0.f;
      if (at.row == 0 && (LAST || at.group == 0)) {
        if (c >= j) s.triangles[j][c] = entry - taken;
        if (c < j && !LAST) s.square[0].values[j][c] = taken * factor[h];
        if (c == j) s.tau[j] = tau;
      }
      if (c == j) factor[h] = inverse_lead;
    }
    UNROLL
    for (int slot = 0; slot < TILES; slot++) {
      if (slot >= strip.count) continue;
      UNROLL
      for (int i = 0; i < 32; i++) strip.x[slot][i] -= tail(slot, i) * multiplier[side(i)];
    }
  }
  UNROLL
  for (int slot = 0; slot < TILES; slot++) scale_columns(strip.x[slot], make_float2(factor[0], factor[1]));
  UNROLL
  for (int i = 0; i < 32; i++)
    if (has_top && at.n(i) == at.column + side(i)) strip.x[0][i] = 1.f;
  __syncthreads();
}

// T's columns from `begin` on. Square 0 has τ·vᵀV for each. Rows do not depend on each other, and four
// lanes share one.
DEVICE void extend_t(Shared& s, const Place& at, int begin) {
  const int i = at.thread >> 2;
  ROLLED
  for (int j = begin; j < 64; j++) {
    float sum = 0.f;
    _Pragma("unroll 4")
    for (int k = i + (at.lane & 3); k < j; k += 4)
      sum += (k == i ? s.tau[i] : s.triangles[k][i]) * s.square[0].values[j][k];
    __syncwarp();
    sum = over_four_lanes(sum);
    if (i < j && at.row == 0) s.triangles[j][i] = -sum;
    __syncwarp();
  }
  __syncthreads();
}

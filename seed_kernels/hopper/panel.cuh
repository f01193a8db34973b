// Turns the strip's rows from the diagonal down into reflectors: a Gram matrix, the chain, a product.

// Puts the active tiles in shared memory as high + low. Each warpgroup scales its part of each column
// on its own, so a column that the updates have all but cancelled still gets its 22 bits.
DEVICE float2 stage_panel(Shared& s, const Place& at, const Strip& x, int diagonal, int tiles) {
  float largest[2] = {0.f, 0.f};
  UNROLL for (int slot = 0; slot < SLOTS; slot++) {
    if (at.tile(slot) < diagonal || at.tile(slot) >= tiles) continue;
    UNROLL for (int i = 0; i < 32; i++) largest[side(i)] = fmaxf(largest[side(i)], fabsf(x[slot][i]));
  }
  int exponent[2];
  UNROLL for (int h = 0; h < 2; h++) {
    largest[h] = fmaxf(largest[h], __shfl_xor_sync(ALL_LANES, largest[h], 1));
    largest[h] = fmaxf(largest[h], __shfl_xor_sync(ALL_LANES, largest[h], 2));
    exponent[h] = max((__float_as_int(largest[h]) >> 23) - 127 - 10, -50);
  }
  const float2 unit = make_float2(power_of_two(exponent[0]), power_of_two(exponent[1]));
  if (at.row == 0) *(float2*)&s.local_unit[at.group][at.column] = unit;
  UNROLL for (int slot = 0; slot < SLOTS; slot++) {
    if (at.tile(slot) < diagonal || at.tile(slot) >= tiles) continue;
    Fragment scaled;
    UNROLL for (int i = 0; i < 32; i++) scaled[i] = x[slot][i] * power_of_two(-exponent[side(i)]);
    store_split(at, scaled, s.operand[0][at.group][slot], s.operand[1][at.group][slot]);
  }
  fence_async_shared();
  sync_threads(2 + at.group, 128);
  return unit;
}

DEVICE void form_gram(Shared& s, const Place& at, Phases& phases, float2 unit, int diagonal, int tiles) {
  Fragment gram;
  clear(gram);
  const Tile *high = s.operand[0][at.group], *low = s.operand[1][at.group];
  const int first = (diagonal - at.tile(0) + WARPGROUPS - 1) / WARPGROUPS;
  _Pragma("unroll 1") for (int slot = first; at.tile(slot) < tiles; slot++) {
    start_shared_product(gram, high + slot, low + slot);
    start_shared_product(gram, low + slot, high + slot);
    finish_products(gram);
  }
  _Pragma("unroll 1") for (int slot = first; at.tile(slot) < tiles; slot++) {
    start_shared_product(gram, high + slot, high + slot);
    finish_products(gram);
  }
  scale_columns(gram, unit);
  UNROLL for (int i = 0; i < 32; i++) gram[i] *= s.local_unit[at.group][at.n_column(i)];
  sum_over_strip(s, at, phases, gram);
  if (at.group != 0) return;
  UNROLL for (int i = 0; i < 32; i++)
    if (!side(i)) *(float2*)&s.square[0].values[at.n_column(i) * PITCH + at.column] = make_float2(gram[i], gram[i + 2]);
}

// Every block of the cluster runs the same chain, which is quicker than sending its results round.
DEVICE void share_top(Shared& s, const Place& at, Phases& phases, const Strip& x, int diagonal) {
  Fragment top;
  clear(top);
  UNROLL for (int slot = 0; slot < SLOTS; slot++) {
    if (at.tile(slot) != diagonal) continue;
    UNROLL for (int i = 0; i < 32; i++) top[i] = x[slot][i];
  }
  if (CLUSTER > 1) sum_over_strip(s, at, phases, top);
  if (at.group == diagonal % 2) {
    UNROLL for (int i = 0; i < 32; i++)
      if (!side(i)) *(float2*)&s.square[1].values[at.n(i) * PITCH + at.column] = make_float2(top[i], top[i + 2]);
  }
  if (CLUSTER > 1) __syncthreads();
}

// Columns [begin, stop) become reflectors, and later ones receive those reflections.
DEVICE void combine_columns(Shared& s, const Place& at, Strip& x, int begin, int stop, int width, int diagonal,
                            int tiles) {
  constexpr float LIFT = 16384.f;  // keeps the coefficients' low halves out of FP16's subnormal range
  const bool open[2] = {at.column >= begin && at.column < width, at.column + 1 >= begin && at.column + 1 < width};
  Fragment coefficients;
  UNROLL for (int i = 0; i < 32; i++) {
    const int source = at.n_column(i);
    const float weight = LIFT * s.inverse_norm[source] * s.local_unit[at.group][source];
    const float value = s.square[1].values[(at.column + side(i)) * PITCH + source] * weight;
    coefficients[i] = open[side(i)] ? value : 0.f;
  }
  u32 high[16], low[16];
  split(coefficients, high, low);
  const float2 factor = make_float2(open[0] ? s.output_factor[at.column] / LIFT : 1.f,
                                    open[1] ? s.output_factor[at.column + 1] / LIFT : 1.f);
  UNROLL for (int slot = 0; slot < SLOTS; slot++) {
    if (at.tile(slot) < diagonal || at.tile(slot) >= tiles) continue;
    UNROLL for (int i = 0; i < 32; i++) x[slot][i] = open[side(i)] ? 0.f : x[slot][i];
    split_product<true>(x[slot], high, low, s.operand[0][at.group][slot], s.operand[1][at.group][slot]);
    scale_columns(x[slot], factor);
    if (at.tile(slot) != diagonal) continue;
    UNROLL for (int i = 0; i < 32; i++) {
      const int row = at.n(i), column = at.column + side(i);
      if (row < stop && row <= column) x[slot][i] = row == column ? 1.f : 0.f;
    }
  }
}

// After a restart the chain carried the earlier v, not the earlier V·Tᵀ. This supplies the missing T.
DEVICE void join_t(Shared& s, const Place& at, int begin, int stop) {
  const int i = at.thread & 63;
  _Pragma("unroll 1") for (int first = begin; first < stop; first += 16) {
    const int j = first + 4 * (at.thread >> 6);
    float sum[4] = {};
    for (int k = 0; k < begin; k++) {
      const float t = k > i ? s.triangles[k][i] : k == i ? s.tau[i] : 0.f;
      UNROLL for (int u = 0; u < 4; u++) sum[u] += t * s.triangles[min(j + u, stop - 1)][k];
    }
    __syncthreads();
    UNROLL for (int u = 0; u < 4; u++)
      if (i < begin && j + u < stop) s.triangles[j + u][i] = sum[u];
  }
}

// Leaves V in the strip, with its ones and zeros, and R, T and τ in shared memory.
DEVICE void factor_panel(Shared& s, const Place& at, Phases& phases, Strip& x, int diagonal, int tiles, int n) {
  const int rows = n - 64 * diagonal, width = min(rows, 64);
  _Pragma("unroll 1") for (int begin = 0; begin < width;) {
    share_top(s, at, phases, x, diagonal);
    const float2 unit = stage_panel(s, at, x, diagonal, tiles);
    MARK(4);
    form_gram(s, at, phases, unit, diagonal, tiles);
    __syncthreads();
    MARK(5);
    const int stop = run_chain(s, at, begin, width, rows, n);
    __syncthreads();
    MARK(6);
    combine_columns(s, at, x, begin, stop, width, diagonal, tiles);
    if (begin > 0 && rows > 64) join_t(s, at, begin, stop);
    __syncthreads();
    MARK(7);
    begin = stop;
  }
}

// One round on a panel: its Gram matrix, the chain, and the product that forms V from the chain's result.

#pragma once

#include "solver.cuh"
#include "sums.cuh"
#include "updater.cuh"
#include "workspace.cuh"

// Every block of the cluster runs the same chain, which is quicker than sending its results round.
// The copy engine takes the top square to the other blocks while the Gram matrix is formed.
DEVICE void share_top(Shared& s, const Place& at, const Strip& strip, int diagonal) {
  const bool owner = strip.tile(at, 0) == diagonal;
  if (CLUSTER > 1) arrive_cluster();
  if (owner) store_values(at, strip.x[0], s.square[1].values);
  if (CLUSTER == 1) return;
  wait_cluster();
  if (owner) fence_async_shared();
  sync_threads(OWN_WARPGROUP + at.group, 128);
  if (owner) {
    const int peer = at.thread & IN_WARPGROUP;
    if (peer < CLUSTER && peer != at.rank) copy_to_peer(&s.square[1], sizeof(Square), &s.signals[TOP], peer);
  } else if (at.thread == 0 && diagonal % CLUSTER != at.rank) {
    mbarrier_expect(&s.signals[TOP], sizeof(Square));
  }
}

// Each warpgroup scales its part of each column on its own, so that a column which the updates have all
// but cancelled still gets its 22 bits.
DEVICE int2 local_exponents(const Strip& strip) {
  float largest[4] = {};
  FOR_ACTIVE (slot, strip) {
    UNROLL
    for (int i = 0; i < 32; i++) largest[i & 3] = fmaxf(largest[i & 3], fabsf(strip.x[slot][i]));
  }
  int exponent[2];
  UNROLL
  for (int h = 0; h < 2; h++) {
    float value = fmaxf(largest[2 * h], largest[2 * h + 1]);
    value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, 1));
    value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, 2));
    exponent[h] = max((__float_as_int(value) >> 23) - 127 - 10, -50);
  }
  return make_int2(exponent[0], exponent[1]);
}

// Moves the active tiles to shared memory as high + low, and leaves highᵀ·(high + 2·low) in square 0.
// Its symmetric part is the Gram matrix, for two products instead of three.
DEVICE void form_gram(Shared& s, const Place& at, Phases& phases, Strip& strip, int diagonal) {
  const int2 exponent = local_exponents(strip);
  const float2 unit = make_float2(power_of_two(exponent.x), power_of_two(exponent.y));
  if (at.row == 0) *(float2*)&s.local_unit[at.group][at.column] = unit;
  Fragment gram, cross;
  clear(gram), clear(cross);
  ROLLED
  for (int slot = 0; slot < strip.count; slot++) {
    Tile &high_tile = s.operand[0][strip.first + 2 * slot], &low_tile = s.operand[1][strip.first + 2 * slot];
    Halves high, low;
    scale_columns(strip.x[0], make_float2(power_of_two(-exponent.x), power_of_two(-exponent.y)));
    split(strip.x[0], high, low);
    store_shared(at, high, high_tile), store_shared(at, low, low_tile);
    fence_async_shared();
    sync_threads(OWN_WARPGROUP + at.group, 128);
    start_product<false>(cross, high, &low_tile);
    start_product<false>(gram, high, &high_tile);
    strip.move_up();
    finish_products(gram), finish_products(cross);
  }
  // racecheck loses track of block barriers unless both warpgroups pass as many barriers of their own.
  ROLLED
  for (int slot = strip.count; slot < SLOTS; slot++) sync_threads(OWN_WARPGROUP + at.group, 128);
  if (strip.count > 0) {
    const ByColumn other_unit(s.local_unit[at.group], at);
    UNROLL
    for (int i = 0; i < 32; i++)
      gram[i] = (gram[i] + 2.f * cross[i]) * (side(i) ? unit.y : unit.x) * other_unit[i];
  }
  // Waiting here also tells the sender, through the sum, that it may overwrite its copy.
  if (CLUSTER > 1 && diagonal % CLUSTER != at.rank) phases.wait(s, TOP);
  sum_over_strip(s, at, phases, gram);
  if (at.group != 0) return;
  UNROLL
  for (int i = 0; i < 32; i++)
    if (!side(i))
      *(float2*)&s.square[0].values[at.n_column(i)][at.column] = make_float2(gram[i], gram[i + 2]);
}

// Takes, in square 0, a matrix whose symmetric part is G, and the top square in square 1.
// Leaves Mᵀ in square 1, and returns the first column that has no reflector yet.
DEVICE int run_chain(Shared& s, const Place& at, int begin, int end) {
  // The columns are scaled to unit norm. One of which only rounding noise is left gets no reflector.
  float norm = 0.f;
  if (at.warp < 2) {
    const int c = at.thread;
    const float squared = s.square[0].values[c][c];
    const bool dead = c >= begin && squared <= s.negligible[c];
    const float inverse = c < begin ? 1.f : dead ? 0.f : fast_rsqrt(squared);
    norm = c < begin ? 1.f : dead ? 0.f : fast_reciprocal(inverse);
    s.inverse_norm[c] = inverse;
    const bool is_due = c >= begin && c < end;
    s.switches[c] = is_due && !dead ? 0.f : SWITCHED_OFF;
    s.kept[c] = is_due && dead;
    if (c < 4) s.zeros[c] = 0.f;
    if (c == 0) s.stop = 64;
  }
  __syncthreads();
  Span span(begin, end);
  if (at.group == 1) return Updater(s, at, span).run();
  if (at.warp < 2) {
    ColumnCarrier column{at.thread, norm, s.switches[at.thread] == 0.f};
    solve(s, at, span, column);
    column.finish(s, span);
  } else {
    RowCarrier row{at.thread & 63};
    solve(s, at, span, row);
  }
  return span.end;
}

// V's top square has ones on its diagonal and zeros above it, in the first `stop` rows.
DEVICE void set_ones_and_zeros(const Place& at, Fragment& x, int stop) {
  UNROLL
  for (int i = 0; i < 32; i++) {
    const int row = at.n(i), column = at.column + side(i);
    if (row <= min(column, stop - 1)) x[i] = row == column;
  }
}

// Multiplies the panel by M: columns before `stop` become reflectors, and later ones are reflected. Returns
// this thread's part of its columns' squares. If all are reflectors, they are written to the workspace at
// once, behind the products and ahead of the measurement; no strip reads them before their flag is set.
DEVICE float2 combine_columns(Shared& s, const Place& at, const Panels& panels, Strip& strip, int stop,
                              int diagonal) {
  constexpr float LIFT = 16384.f;  // keeps M's low halves out of FP16's subnormal range
  const ByColumn inverse_norm(s.inverse_norm, at), unit(s.local_unit[at.group], at);
  const ByColumn rows[2] = {{s.square[1].values[at.column], at}, {s.square[1].values[at.column + 1], at}};
  Fragment m;
  UNROLL
  for (int i = 0; i < 32; i++) m[i] = rows[side(i)][i] * (LIFT * inverse_norm[i] * unit[i]);
  Halves high, low;
  split(m, high, low);
  const float2 factor =
      make_float2(s.output_factor[at.column] * (1 / LIFT), s.output_factor[at.column + 1] * (1 / LIFT));
  UNROLL  // which frees their registers for the chain
  for (int slot = 0; slot < SLOTS; slot++) clear(strip.x[slot]);
  float2 squares = make_float2(0.f, 0.f);
  ROLLED
  for (int slot = strip.count - 1; slot >= 0; slot--) {
    const int local = strip.first + 2 * slot;
    Fragment product, &x = strip.x[0];
    clear(product);
    start_split_product<true>(product, high, low, s.operand[0][local], s.operand[1][local]);
    strip.move_down();
    finish_products(product);
    UNROLL
    for (int i = 0; i < 32; i++) x[i] = product[i] * (side(i) ? factor.y : factor.x);
    if (strip.tile(at, slot) == diagonal) set_ones_and_zeros(at.afresh(), x, stop);
    add_products(squares, x, x);
    if (stop == 64) publish_tile(at, panels, diagonal, local, x);
  }
  return squares;
}

// After a restart the chain carried the earlier v, not the earlier V·Tᵀ. This supplies the missing T.
DEVICE void join_t(Shared& s, const Place& at, int begin, int stop) {
  const int i = at.thread & 63;
  ROLLED
  for (int first = begin; first < stop; first += 16) {
    const int j = first + 4 * (at.thread >> 6);
    float sum[4] = {};
    _Pragma("unroll 2")
    for (int k = 0; k < begin; k++) {
      const float t = k > i ? s.triangles[k][i] : k == i ? s.tau[i] : 0.f;
      UNROLL
      for (int u = 0; u < 4; u++) sum[u] += t * s.triangles[min(j + u, stop - 1)][k];
    }
    __syncthreads();
    UNROLL
    for (int u = 0; u < 4; u++)
      if (i < begin && j + u < stop) s.triangles[j + u][i] = sum[u];
  }
}

// Takes the panel back from where form_gram put it.
DEVICE void reload_panel(const Shared& s, const Place& at, Strip& strip) {
  const float2 unit = *(const float2*)&s.local_unit[at.group][at.column];
  FOR_ACTIVE (slot, strip) {
    Halves high, low;
    load_shared(at, high, s.operand[0][strip.first + 2 * slot]);
    load_shared(at, low, s.operand[1][strip.first + 2 * slot]);
    UNROLL
    for (int i = 0; i < 16; i++) {
      const float2 a = unpack_halves(high[i]), b = unpack_halves(low[i]);
      strip.x[slot][2 * i] = a.x + b.x, strip.x[slot][2 * i + 1] = a.y + b.y;
    }
    scale_columns(strip.x[slot], unit);
  }
  __syncwarp();
}

// Turns the strip's rows from the diagonal down into reflectors: a Gram matrix, the chain, a product.
// The result is then measured, and a panel that fails goes to plain.cuh.

// Limits on a panel's estimated error. The true one has been up to 7 times the estimate, relative to a
// column's length. An error in R stays in the panel's own columns, so it may take a share of the residual's
// whole limit: OWN_SHARE times ‖A‖₁ over their length, but no more than MOST_OWN_SHARE.
constexpr float OWN_SHARE = 0.06f, MOST_OWN_SHARE = 0.2f;
// An error in T reaches all later columns, where those of all panels may add up. The limit comes to 1.5e-4
// for each. Beyond this much, T is formed afresh from V.
constexpr float T_ERROR = 2.2e-5f;
// A round that fails is tried again on a third as many columns, in which errors have less room to grow.
constexpr int NARROWEST_ROUND = 8;
// A round of the chain that gains fewer columns than this costs more than plain steps.
constexpr int LEAST_PROGRESS = 5;

// Every block of the cluster runs the same chain, which is quicker than sending its results round.
// The copy engine takes the top square to the other blocks while the Gram matrix is formed.
DEVICE void share_top(Shared& s, const Place& at, const Strip& strip, int diagonal) {
  const bool owner = strip.tile(at, 0) == diagonal;
  if (CLUSTER > 1) arrive_cluster();
  if (owner) {
    const Fragment& x = strip.x[0];
    UNROLL
    for (int i = 0; i < 32; i++)
      if (!side(i)) *(float2*)&s.square[1].values[at.n(i)][at.column] = make_float2(x[i], x[i + 2]);
  }
  if (CLUSTER == 1) return;
  wait_cluster();
  if (owner) fence_async_shared();
  sync_threads(OWN_WARPGROUP + at.group, 128);
  if (owner) {
    const int peer = at.thread & 127;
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

// Multiplies the panel by M: columns before `stop` become reflectors, and later ones are reflected.
DEVICE void combine_columns(Shared& s, const Place& at, Strip& strip, int stop, int diagonal) {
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
  UNROLL
  for (int slot = 0; slot < SLOTS; slot++) {
    clear(strip.x[slot]);  // idle slots too, which frees their registers for the chain
    if (slot >= strip.count) continue;
    const int local = strip.first + 2 * slot;
    split_product<true>(strip.x[slot], high, low, s.operand[0][local], s.operand[1][local]);
    scale_columns(strip.x[slot], factor);
  }
  if (strip.tile(at, 0) != diagonal) return;
  UNROLL
  for (int i = 0; i < 32; i++) {
    const int row = at.n(i), column = at.column + side(i);
    if (row <= min(column, stop - 1)) strip.x[0][i] = row == column;
  }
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

// An error in the Gram matrix shows as τ·‖v‖² ≠ 2. This mends τ, and returns an estimate of the error in R
// and T. A reflector's error adds to the others' as far as M has mixed its column with theirs. It does so
// again where the reflectors move one vector along, as in a Hessenberg matrix, which shows as a full T.
DEVICE float measure_round(Shared& s, const Place& at, Phases& phases, const Strip& strip, int begin,
                           int stop) {
  float2 own = make_float2(0.f, 0.f);
  FOR_ACTIVE (slot, strip) add_products(own, strip.x[slot], strip.x[slot]);
  const ColumnSums sums(s, at, phases, make_float4(over_four_lanes(own.x), over_four_lanes(own.y), 0.f, 0.f));
  const int j = at.column + at.group;
  const ByColumn m(s.square[1].values[j], at);
  float m_squares = 0.f;
  UNROLL
  for (int i = 0; i < 32; i++)
    if (!side(i)) m_squares += m[i] * m[i];
  const float weight = 1.f - fast_reciprocal(over_four_lanes(m_squares)) + fmaxf(s.aligned[0], s.aligned[1]);
  sums.wait(s, phases);
  const float tau = s.tau[j], half_squares = 0.5f * sums.total(s, at, j, 0);
  const bool is_new = at.row == 0 && j >= begin && j < stop && tau != 0.f;
  constexpr float STEPS = 1 << 24;  // integers, for a sum in one instruction; a NaN counts as the most
  const float error = fminf(fabsf(fmaf(tau, half_squares, -1.f) * weight), 1.f);
  const int warp_error = __reduce_add_sync(ALL_LANES, is_new ? __float2int_rn(STEPS * error) : 0);
  if (at.lane == 0) s.errors[at.warp] = warp_error;
  __syncwarp();
  if (is_new) s.tau[j] = fast_reciprocal(half_squares);
  __syncthreads();
  return __reduce_add_sync(ALL_LANES, at.lane < 8 ? s.errors[at.lane] : 0) / STEPS;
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

// Square 0 has the Gram matrix of the finished V, in which no error has grown.
DEVICE void rebuild_t(Shared& s, const Place& at) {
  const int j = at.thread & 63;
  _Pragma("unroll 4")
  for (int k = at.thread >> 6; k < 64; k += 4)
    s.square[1].values[k][j] = (s.square[0].values[k][j] + s.square[0].values[j][k]) * (0.5f * s.tau[j]);
  __syncthreads();
  extend_t(s, at, s.square[1], 0);
}

// Leaves V in the strip, with its ones and zeros, and R, T and τ in the shared memory of the block that
// has the diagonal. Unless the panel is the last, the other blocks have them too.
DEVICE void factor_panel(Shared& s, const Place& at, Phases& phases, Strip& strip, int diagonal, int n) {
  const int rows = n - 64 * diagonal;
  if (rows <= 64) {
    if (diagonal % CLUSTER == at.rank)
      reflect_columns<true>(s, at.afresh(), phases, strip, diagonal, 0, rows);
    return;
  }
  const float share = fminf(OWN_SHARE * s.headroom, MOST_OWN_SHARE);
  const float allowed_per_column = share * 20 * (float)EPS * min(n, 1024) / 64;
  int begin = 0, width = 64;
  float spent = 0.f;
  ROLLED
  for (int round = 0;; round++) {
    share_top(s, at.afresh(), strip, diagonal);
    form_gram(s, at.afresh(), phases, strip, diagonal);
    __syncthreads();
    const bool is_over = begin == 64 || width < NARROWEST_ROUND;
    if (!is_over) {
      const int stop = uniform(run_chain(s, at.afresh(), begin, min(begin + width, 64)));
      __syncthreads();
      combine_columns(s, at.afresh(), strip, stop, diagonal);
      if (begin > 0) join_t(s, at.afresh(), begin, stop);
      const float error = spent + measure_round(s, at.afresh(), phases, strip, begin, stop);
      if (uniform(stop == 64 && error <= T_ERROR)) return;
      if (uniform(error <= stop * allowed_per_column)) {
        begin = stop, spent = error;
        if (begin < LEAST_PROGRESS * round) width = 0;
        continue;
      }
      width = (width + 2) / 3;
    }
    reload_panel(s, at.afresh(), strip);
    if (is_over) break;
  }
  if (begin > 0) rebuild_t(s, at.afresh());
  if (begin == 64) return;
  reflect_columns<false>(s, at.afresh(), phases, strip, diagonal, begin, 64);
  extend_t(s, at.afresh(), s.square[0], begin);
}

// What a strip's column norms decide: its scaling, its precision, and whether it matters at all.
//
// QR commutes with scaling the columns, and reflections keep a column's length. So one power of two
// per column, chosen when it is read, holds every later value within FP16's range.

constexpr double EPS = 1.0 / (1 << 23);

// With 11-bit operands a column gathers an error of about 5e-4 of its 2-norm, spread over n rows:
// 0.8·√n times as much in the 1-norm. That may take half of the allowed 20·n·eps·‖A‖₁.
constexpr double ROUNDING_ROOM = 0.5 * 20 * EPS / (0.8 * 5e-4);
// In a column that a few entries dominate, roundings do not average out.
constexpr double PEAKED_PENALTY = 1.6;
// A strip this far below the first one is under FP32's rank threshold, and is taken as zero.
constexpr double RANK_THRESHOLD = 8 * EPS;

struct Verdict {
  float2 unit;  // undoes the scaling of this thread's columns
  bool precise, negligible;
};

// The 1-norm and the squared 2-norm of this thread's part of column h, times `factor`.
DEVICE float2 partial_norms(const Strip& x, int h, float factor) {
  float sum[2] = {}, squares[2] = {};
  UNROLL for (int slot = 0; slot < SLOTS; slot++) {
    UNROLL for (int i = 0; i < 32; i++) {
      if (side(i) != h) continue;
      const float value = x[slot][i] * factor;
      sum[i & 1] += fabsf(value);
      squares[i & 1] += value * value;
    }
  }
  return make_float2(sum[0] + sum[1], squares[0] + squares[1]);
}

DEVICE void share_norms(Shared& s, const Place& at, const Strip& x) {
  UNROLL for (int h = 0; h < 2; h++) {
    float2 part = partial_norms(x, h, 1.f);
    double unit = 1;
    if (part.x > 1e15f || (part.x < 1e-15f && part.x > 0.f)) {  // the squares left FP32's range
      const int exponent = part.x > 1.f ? 80 : -80;
      part = partial_norms(x, h, power_of_two(-exponent));
      unit = power_of_two(exponent);
    }
    double2 norms = make_double2(part.x * unit, part.y * unit * unit);
    UNROLL for (int distance = 1; distance <= 2; distance *= 2) {
      norms.x += __shfl_xor_sync(ALL_LANES, norms.x, distance);
      norms.y += __shfl_xor_sync(ALL_LANES, norms.y, distance);
    }
    double2* target = &s.norms[at.tile(0)][at.column + h];
    if (CLUSTER == 1 && at.row == 0) *target = norms;
    if (CLUSTER > 1)
      for (int rank = at.lane & 3; rank < CLUSTER; rank += 4) store_to_peer(target, rank, norms);
  }
}

// The upper words of non-negative doubles sort as the doubles do, and a warp has a one-step integer maximum.
DEVICE int warp_maximum(double a, double b) {
  return __reduce_max_sync(ALL_LANES, max(__double2hiint(fabs(a)), __double2hiint(fabs(b))));
}
DEVICE double widened(int upper_word) { return __hiloint2double(upper_word, 0); }

// Scales the strip. Any column's 1-norm is a lower bound of ‖A‖₁; this uses the first strip's and its own.
DEVICE Verdict judge_strip(Shared& s, const Place& at, Strip& x, int strip, int n, int2* first_strip_norms) {
  double sum[2] = {}, squares[2] = {}, exposure[2];
  int exponent[2];
  UNROLL for (int h = 0; h < 2; h++) {
    const int column = 2 * at.lane + h;
    UNROLL for (int group = 0; group < WARPGROUPS; group++) {
      const double2 part = s.norms[group][column];
      sum[h] += part.x, squares[h] += part.y;
    }
    const bool peaked = sum[h] * sum[h] < 0.3 * n * squares[h];
    exposure[h] = squares[h] * (peaked ? PEAKED_PENALTY * PEAKED_PENALTY : 1.0);
    exponent[h] = min(max((__double2hiint(sum[h]) >> 20 & 0x7ff) - 1023 - 13, -126), 126);
    const double noise = power_of_two(-exponent[h]) * (EPS / 2);
    if (at.warp == 0) s.negligible[column] = fmaxf(squares[h] * noise * noise, 1e-24f);
    exponent[h] = __shfl_sync(ALL_LANES, exponent[h], at.column / 2);
  }
  const int2 own = make_int2(warp_maximum(sum[0], sum[1]), warp_maximum(squares[0], squares[1]));
  if (strip == 0 && at.rank == 0 && at.thread == 0) *first_strip_norms = own;
  const int2 first = strip == 0 ? own : s.first_strip_norms;
  const double room = ROUNDING_ROOM * widened(max(own.x, first.x));
  Verdict verdict;
  verdict.precise = widened(warp_maximum(exposure[0], exposure[1])) > room * room * n;
  verdict.negligible = strip > 0 && widened(own.y) <= RANK_THRESHOLD * RANK_THRESHOLD * widened(first.y);
  verdict.unit = make_float2(power_of_two(exponent[0]), power_of_two(exponent[1]));
  const float2 factor = make_float2(power_of_two(-exponent[0]), power_of_two(-exponent[1]));
  UNROLL for (int slot = 0; slot < SLOTS; slot++) scale_columns(x[slot], verdict.negligible ? make_float2(0.f, 0.f) : factor);
  return verdict;
}

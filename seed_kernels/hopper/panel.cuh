// Turns the strip's rows from the diagonal down into reflectors. Each round is measured, and that decides
// whether the panel is finished, goes on, is tried again or takes the plain method.

#pragma once

#include "last.cuh"
#include "limits.cuh"
#include "plain.cuh"
#include "rounds.cuh"

// A round that fails is tried again on this many columns, in which errors have less room to grow.
constexpr int NARROW_ROUND = 22;
// A round of the chain that gains fewer columns than this costs more than plain steps.
constexpr int LEAST_PROGRESS = 10;

// An error in the Gram matrix shows as τ·‖v‖² ≠ 2. This mends τ, and returns an estimate of the error in R
// and T. A reflector's error adds to the others' as far as M has mixed its column with theirs. It does so
// again where the reflectors move one vector along, as in a Hessenberg matrix, which shows as a full T.
DEVICE float measure_round(Shared& s, const Place& at, Phases& phases, float2 squares, int begin, int stop) {
  const float2 own = over_four_lanes(squares);
  const ColumnSums sums(s, at, phases, make_float4(own.x, own.y, 0.f, 0.f));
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
// Returns whether V is in the workspace too.
DEVICE bool factor_panel(Shared& s, const Place& at, Phases& phases, const Panels& panels, Strip& strip,
                         int diagonal, int n) {
  const int rows = n - 64 * diagonal;
  if (rows <= 64) {
    if (diagonal % CLUSTER == at.rank) factor_last_panel(s, at.afresh(), strip, diagonal, rows);
    return false;
  }
  const float allowed_per_column = allowed_error(s.headroom, n) / 64;
  int begin = 0, width = 64;
  float spent = 0.f;
  ROLLED
  for (int round = 0;; round++) {
    share_top(s, at.afresh(), strip, diagonal);
    form_gram(s, at.afresh(), phases, strip, diagonal);
    __syncthreads();
    const bool is_over = begin == 64 || width == 0;
    if (!is_over) {
      const int stop = uniform(run_chain(s, at.afresh(), begin, min(begin + width, 64)));
      __syncthreads();
      const float2 squares = combine_columns(s, at.afresh(), panels, strip, stop, diagonal);
      if (begin > 0) join_t(s, at.afresh(), begin, stop);
      const float error = spent + measure_round(s, at.afresh(), phases, squares, begin, stop);
      if (uniform(stop == 64 && error <= T_ERROR)) return true;
      if (uniform(error <= stop * allowed_per_column)) {
        begin = stop, spent = error;
        if (begin < LEAST_PROGRESS * round) width = 0;
        continue;
      }
      width = stop - begin > NARROW_ROUND ? NARROW_ROUND : 0;
    }
    reload_panel(s, at.afresh(), strip);
    if (is_over) break;
  }
  if (begin > 0) rebuild_t(s, at.afresh());
  if (begin == 64) return true;
  reflect_columns(s, at.afresh(), phases, strip, diagonal, begin);
  extend_t(s, at.afresh(), s.square[0], begin);
  return false;
}

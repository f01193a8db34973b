// Finds columns that the reflectors so far already explain, so that their item can end early.
//
// Dropping the last m rows of a column adds at most sqrt(m) times their 2-norm to the residual's 1-norm, however later
// reflectors turn them. That is held against a share of the limit, taken from the columns measured so far.
#pragma once
#include "layout.cuh"
#include "report.cuh"

constexpr bool DEFLATES = CL == 1 && SPLIT == 0;
__shared__ float allowance;  // squared, in the item's scale
__shared__ float remainders[NW][32];

// The share is 0.4 for Gaussian columns. It falls to nothing for spiky ones, whose rounding errors need the room.
DEVICE float droppable_norm(const Report *report) {
  const float sum = __uint_as_float((u32)__ldcg(&report->sum)), length = __uint_as_float((u32)__ldcg(&report->length));
  return fmaxf(sum - 0.27f * sqrtf((float)N) * length, 0.f) * (0.6f * 20.f * N * N * 0x1p-23f);
}

// A cheap hint from four entries, which only decides whether the full test is worth running.
DEVICE bool looks_spent(const Tile (&c)[S], int done) {
  float square = 0.f;
  FOR(q, 4) square = fmaf(AT(c[S - 1], q, 0), AT(c[S - 1], q, 0), square);
  const int rows = N - W * done;
  return square * (float)(rows * rows) <= 24.f * allowance;
}

// Whether every column can do without its rows below the first `done` blocks. All threads get the same answer.
DEVICE bool is_spent(const Tile (&c)[S], int done, Place at) {
  const int first = first_slot(done, at);
  float d[4] = {};
  FOR(s, S) if (s >= first) EACH_ENTRY d[q] = fmaf(AT(c[s], q, r), AT(c[s], q, r), d[q]);
  FOR(step, 2) FOR(q, 4) d[q] += __shfl_xor_sync(~0u, d[q], 1 << step);
  if (at.t == 0) FOR(q, 4) remainders[at.warp][4 * at.g + q] = d[q];
  __syncthreads();
  float square = 0.f;
  FOR(w, NW) square += remainders[w][at.lane];
  return __all_sync(~0u, square * (float)(N - W * done) <= allowance);
}
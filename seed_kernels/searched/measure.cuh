// Column norms of the input, by which redo.cu judges whether FP16 operands were good enough.
#pragma once
#include "layout.cuh"
#include "report.cuh"

__shared__ float2 column_sums[NW][32];  // of magnitudes and of squares

DEVICE void measure_columns(const Tile (&c)[S], Report *report, int block, int epoch, Place at) {
  float sums[4] = {}, squares[4] = {};
  bool wide = false;
  FOR(s, S) {
    EACH_ENTRY squares[q] = fmaf(AT(c[s], q, r), AT(c[s], q, r), squares[q]);
    float part[4];
    EACH_ENTRY part[q] = r ? part[q] + fabsf(AT(c[s], q, r)) : fabsf(AT(c[s], q, r));
    FOR(q, 4) sums[q] += part[q];
    wide |= ((u32)(tile_of(s, at) - 2 * block + 2) >= 6) & ((part[0] + part[1]) + (part[2] + part[3]) > 0.f);
  }
  auto over_rows = [&](const float (&d)[4]) {  // leaves column 4g + t in a lane
    const bool odd = at.t & 1, upper = at.t & 2;
    const float high = (odd ? d[3] : d[2]) + __shfl_xor_sync(~0u, odd ? d[2] : d[3], 1);
    const float low = (odd ? d[1] : d[0]) + __shfl_xor_sync(~0u, odd ? d[0] : d[1], 1);
    return (upper ? high : low) + __shfl_xor_sync(~0u, upper ? low : high, 2);
  };
  column_sums[at.warp][at.lane] = make_float2(over_rows(sums), over_rows(squares));
  if (__any_sync(~0u, wide) && at.lane == 0) report->wide = stamped(epoch, 0);
}

// For one warp of the item, after a barrier.
DEVICE void report_norms(Report *report, float restore, int epoch, Place at) {
  float sum = 0.f, square = 0.f;
  FOR(rank, CL) {
    const float2 *from = &column_sums[0][at.lane];
    if (CL > 1) from = in_block(from, rank);
    FOR(w, NW) {
      const float2 v = from[32 * w];
      sum += v.x, square += v.y;
    }
  }
  const float length = square * fast_rsqrt(square + 1e-30f);
  const u32 most_sum = __reduce_max_sync(~0u, __float_as_uint(sum * (1.f / N) * restore));
  const u32 most_length = __reduce_max_sync(~0u, __float_as_uint(length * (1.f / N) * restore));
  if (at.lane < 2) atomicMax(at.lane ? &report->length : &report->sum, stamped(epoch, at.lane ? most_length : most_sum));
}
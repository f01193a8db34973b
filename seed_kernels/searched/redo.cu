// Factors again, in plain FP32, the matrices for which FP16 operands are too coarse. Without any, it ends at once.
//
// Rounding errors are relative to a column's 2-norm, and Q spreads them over up to N rows, but the limit is relative
// to A's 1-norm. So a matrix is at risk when a few entries carry its largest columns. The Q of a narrow band spreads
// less. The two thresholds are empirical. Work items are four whole columns, left-looking, in a cooperative launch.
#include "report.cuh"

constexpr int THREADS = 256, ROWS = N / THREADS;
constexpr float LEAST_RATIO = 0.27f, LEAST_RATIO_OF_BAND = 0.135f;  // 1-norm / (2-norm * sqrt(N)); 0.8 if Gaussian
#define FOR(i, count) UNROLL for (int i = 0; i < (count); ++i)
#define EACH_ROW UNROLL for (int i = 0, row = threadIdx.x; i < ROWS; ++i, row += THREADS)

__shared__ float partials[2][THREADS / 32][4];
__shared__ int chosen[THREADS], chosen_count, finished;

DEVICE bool at_risk(const Report *report, int epoch) {
  const float ratio = report->wide == stamped(epoch, 0) ? LEAST_RATIO : LEAST_RATIO_OF_BAND;
  return __uint_as_float((u32)report->sum) < ratio * sqrtf((float)N) * __uint_as_float((u32)report->length);
}

template <class F> DEVICE void reduce(float (&d)[4], int &side, F join) {
  FOR(step, 5) FOR(q, 4) d[q] = join(d[q], __shfl_xor_sync(~0u, d[q], 1 << step));
  if (threadIdx.x % 32 == 0) FOR(q, 4) partials[side][threadIdx.x / 32][q] = d[q];
  __syncthreads();
  FOR(w, THREADS / 32) FOR(q, 4) d[q] = w ? join(d[q], partials[side][w][q]) : partials[side][w][q];
  side ^= 1;
}
DEVICE void add_up(float (&d)[4], int &side) { reduce(d, side, [](float a, float b) { return a + b; }); }
DEVICE void load_four(float (&to)[4], const float *from) {
  const float4 v = __ldcg((const float4 *)from);
  to[0] = v.x, to[1] = v.y, to[2] = v.z, to[3] = v.w;
}

// Applies reflector j, whose tail is in column p of `v`, to the columns of c from `first` on.
DEVICE void reflect(float (&c)[ROWS][4], int first, const float (&v)[ROWS][4], int p, int j, float tau, int &side) {
  float x[ROWS], d[4] = {};
  EACH_ROW {
    x[i] = row > j ? v[i][p] : row == j ? 1.f : 0.f;
    FOR(q, 4) d[q] += x[i] * c[i][q];
  }
  add_up(d, side);
  FOR(i, ROWS) FOR(q, 4) if (q >= first) c[i][q] -= tau * d[q] * x[i];
}

DEVICE void factor_columns(const float *a, float *h, float *taus, volatile u64 *redone, int start, int epoch) {
  float c[ROWS][4], peaks[4] = {};
  int side = 0;
  EACH_ROW {
    load_four(c[i], a + row * N + start);
    FOR(q, 4) peaks[q] = fmaxf(peaks[q], fabsf(c[i][q]));
  }
  reduce(peaks, side, [](float x, float y) { return fmaxf(x, y); });
  int exponent[4];
  FOR(q, 4) exponent[q] = min(max(__float_as_int(peaks[q]) >> 23, 1), 253);
  FOR(i, ROWS) FOR(q, 4) c[i][q] *= __int_as_float((254 - exponent[q]) << 23);

  for (int k = 0, ready = 0; k < start; k += 4) {
    if (ready <= k) {
      if (threadIdx.x == 0) {
        u64 seen;
        for (int tries = 0; (seen = *redone) <= stamped(epoch, k); ++tries)
          if (tries > 1 << 22) __trap();
        __threadfence();
        finished = (int)seen;
      }
      __syncthreads();
      ready = finished;
    }
    float v[ROWS][4] = {}, tau[4];
    load_four(tau, taus + k);
    EACH_ROW if (row > k) load_four(v[i], h + row * N + k);
    FOR(p, 4) if (p == 0 || tau[p] != 0.f) reflect(c, 0, v, p, k + p, tau[p], side);
  }

  FOR(p, 4) {
    const int j = start + p;
    float d[4] = {};
    EACH_ROW d[0] += row > j ? c[i][p] * c[i][p] : 0.f, d[1] += row == j ? c[i][p] : 0.f;
    add_up(d, side);
    const bool reflects = d[0] > 1e-30f;
    const float alpha = d[1], beta = reflects ? -copysignf(sqrtf(alpha * alpha + d[0]), alpha) : alpha;
    const float tau = reflects ? (beta - alpha) / beta : 0.f, inverse = reflects ? 1.f / (alpha - beta) : 0.f;
    EACH_ROW c[i][p] = row > j ? c[i][p] * inverse : (row == j ? beta : c[i][p]) * __int_as_float(exponent[p] << 23);
    if (threadIdx.x == 0) taus[j] = tau;
    if (p < 3) reflect(c, p + 1, c, p, j, tau, side);
  }
  EACH_ROW *(float4 *)(h + row * N + start) = make_float4(c[i][0], c[i][1], c[i][2], c[i][3]);
  __syncthreads();
  if (threadIdx.x == 0) __threadfence(), *redone = stamped(epoch, start + 4);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
redo_qr(const float *input, float *output, float *taus, Report *reports, int batch, int epoch) {
  for (int base = 0; base < batch; base += THREADS) {
    const bool risky = base + threadIdx.x < batch && at_risk(reports + base + threadIdx.x, epoch);
    if (!__syncthreads_or(risky)) continue;
    chosen[threadIdx.x] = risky;
    __syncthreads();
    if (threadIdx.x == 0) {  // the same list in every block
      int count = 0;
      for (int i = 0; i < THREADS; ++i)
        if (chosen[i]) chosen[count++] = base + i;
      chosen_count = count;
    }
    __syncthreads();
    const int count = chosen_count;
    for (int item = blockIdx.x; item < count * (N / 4); item += gridDim.x) {
      const size_t m = chosen[item % count];
      factor_columns(input + m * N * N, output + m * N * N, taus + m * N, &reports[m].redone, item / count * 4, epoch);
    }
  }
}
#include "warp.cuh"

// One warp for each matrix of n <= 32.
extern "C" __global__ void __launch_bounds__(32) small_qr(const float *a, float *h, float *taus, int n) {
  const int lane = threadIdx.x;
  const size_t corner = (size_t)blockIdx.x * n * n;
  float b[32], largest = 0.f, shrink, restore;
  FOR(i, 32) b[i] = i < n && lane < n ? a[corner + i * n + lane] : 0.f;
  FOR(i, 32) largest = fmaxf(largest, fabsf(b[i]));
  powers_of_two(largest, shrink, restore);
  FOR(i, 32) b[i] *= shrink;
  square_qr(b, n, restore, h + corner, n, taus + (size_t)blockIdx.x * n);
}
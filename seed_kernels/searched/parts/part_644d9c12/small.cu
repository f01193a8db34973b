// Householder QR for n <= 32, a warp for each matrix.
#include "ptx.cuh"
#include "small.cuh"

extern "C" __global__ void __launch_bounds__(32) small_qr(const float *__restrict__ a, float *h, float *tau, int n) {
  const int lane = threadIdx.x;
  const long long corner = (long long)blockIdx.x * n * n + lane;
  Column c;
  float largest = 0.f;
#pragma unroll
  for (int i = 0; i < 32; i++) c.r[i] = i < n && lane < n ? a[corner + i * n] : 0.f;
#pragma unroll
  for (int i = 0; i < 32; i++) largest = fmaxf(largest, fabsf(c.r[i]));
  const int exponent = min(max(__float_as_int(largest) >> 23, 1), 253);
  const float shrink = __int_as_float((254 - exponent) << 23);
#pragma unroll
  for (int i = 0; i < 32; i++) c.r[i] *= shrink;
  c.restore = __int_as_float(exponent << 23), c.inverse = 0.f, c.tau = 0.f;
  eight_steps<32>(c, h + corner, n, 0, n, lane);
  eight_steps<24>(c, h + corner, n, 8, n, lane);
  eight_steps<16>(c, h + corner, n, 16, n, lane);
  eight_steps<8>(c, h + corner, n, 24, n, lane);
  if (lane < n) tau[(long long)blockIdx.x * n + lane] = c.tau;
}
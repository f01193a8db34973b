// n = 32: one warp for each matrix.
#include "square.cuh"

extern "C" __global__ void __launch_bounds__(32) tiny_qr(const float *__restrict__ in, float *out, float *tau) {
  const int c = threadIdx.x;
  const size_t matrix = blockIdx.x;
  float a[32], largest = 0.f, shrink, restore;
#pragma unroll
  for (int i = 0; i < 32; ++i) a[i] = in[matrix * 1024 + i * 32 + c];
#pragma unroll
  for (int i = 0; i < 32; ++i) largest = fmaxf(largest, fabsf(a[i]));
  powers_of_two(largest, shrink, restore);
#pragma unroll
  for (int i = 0; i < 32; ++i) a[i] *= shrink;
  factor_square<32>(a, c, true, out + matrix * 1024, 32, tau + matrix * 32, restore);
}
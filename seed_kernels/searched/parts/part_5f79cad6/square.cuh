// Householder QR of a small square block in one warp, with a column in each lane.
#pragma once

constexpr unsigned FULL = 0xffffffffu;

__device__ __forceinline__ float fast_rsqrt(float x) {
  float y;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ __forceinline__ float fast_rcp(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// The power of two that takes `largest` into [256, 512), and its inverse.
__device__ __forceinline__ void powers_of_two(float largest, float &shrink, float &restore) {
  const int exponent = max(__float_as_int(largest) >> 23, 9);
  shrink = __int_as_float((262 - exponent) << 23);
  restore = __int_as_float((exponent - 8) << 23);
}

// Eight steps on the LEN rows that are left. Each writes out a row and moves the others up by one register, so
// the loop stays rolled. A finished column stays unscaled, and its lane remembers the factor.
template <int LEN, int SIZE>
__device__ __forceinline__ void square_steps(float (&a)[SIZE], int c, bool writes, float *out, int ld,
                                             float restore, float &my_inverse, float &my_tau) {
#pragma unroll 1
  for (int j = SIZE - LEN; j < SIZE - LEN + 8; ++j) {
    float x[LEN], dots[4] = {}, squares[4] = {};
#pragma unroll
    for (int i = 0; i < LEN; ++i) x[i] = __shfl_sync(FULL, a[i], j);
#pragma unroll
    for (int i = 1; i < LEN; ++i) {
      squares[i & 1] += x[i] * x[i];
      dots[i & 1] += x[i] * a[i];
    }
    const float dot = dots[0] + dots[1], tail = squares[0] + squares[1], alpha = x[0];
    const bool reflects = tail > 1e-24f;
    const float total = alpha * alpha + tail;
    const float signed_root = copysignf(fast_rsqrt(total), alpha);
    const float pivot = total * signed_root + alpha;
    const float inverse = reflects ? fast_rcp(pivot) : 0.f;
    const float weight = reflects && c > j ? (a[0] * pivot + dot) * signed_root : 0.f;
    const float top = a[0], u = weight * inverse;
#pragma unroll
    for (int i = 1; i < LEN; ++i) a[i - 1] = a[i] - x[i] * u;
    a[LEN - 1] = 0.f;
    float value = top - weight;
    if (c == j) {
      my_inverse = inverse;
      my_tau = reflects ? pivot * signed_root : 0.f;
      value = reflects ? -total * signed_root : alpha;
    }
    if (writes) out[j * ld + c] = value * (c < j ? my_inverse : restore);
  }
  if constexpr (LEN > 8) square_steps<LEN - 8, SIZE>(a, c, writes, out, ld, restore, my_inverse, my_tau);
}

template <int SIZE>
__device__ __forceinline__ void factor_square(float (&a)[SIZE], int c, bool writes, float *out, int ld,
                                              float *tau, float restore) {
  float my_inverse = 0.f, my_tau = 0.f;
  square_steps<SIZE, SIZE>(a, c, writes, out, ld, restore, my_inverse, my_tau);
  if (writes) tau[c] = my_tau;
}
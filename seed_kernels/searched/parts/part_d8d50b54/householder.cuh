// Plain FP32 Householder steps: for the last tile, and for matrices that the fast path rejects.
#pragma once
#include "tiles.cuh"

// 256 threads. Eight share the columns c, c + 32, ..., and each holds rows 32 q + 4 t + i of them.
DEV void factor_last_tile(const uint2 *tile, float *corner, float *tau, const float *unscale) {
  __shared__ float4 column[2][32];
  const int c = threadIdx.x >> 3, t = threadIdx.x & 7;
  float x[4][16], own_beta[4] = {}, own_scale[4] = {}, restore[4];
#pragma unroll
  for (int m = 0; m < 4; m++) {
    restore[m] = unscale[32 * m + c];
#pragma unroll
    for (int q = 0; q < 4; q++) {
      const uint2 four = tile[((4 * q + (t >> 1)) * 128 + 32 * m + c) * 2 + (t & 1)];
      const float2 a = unpack2(four.x), b = unpack2(four.y);
      x[m][4 * q] = a.x, x[m][4 * q + 1] = a.y, x[m][4 * q + 2] = b.x, x[m][4 * q + 3] = b.y;
    }
  }
#pragma unroll
  for (int q = 0; q < 4; q++) {
#pragma unroll 1
    for (int holder = 0; holder < 8; holder++) {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int s = 4 * holder + i;
        float4 *shared = column[i & 1];
        if (c == s) {
#pragma unroll
          for (int p = q; p < 4; p++) {
            float y[4];
#pragma unroll
            for (int k = 0; k < 4; k++) y[k] = p > q || 4 * t + k >= s ? x[q][4 * p + k] : 0.0f;
            shared[8 * p + t] = make_float4(y[0], y[1], y[2], y[3]);
          }
        }
        __syncthreads();
        float v[16], top[4], dot[4], squares[2] = {};
        const float alpha = ((const float *)shared)[32 * q + s];
#pragma unroll
        for (int p = q; p < 4; p++) {
          const float4 y = shared[8 * p + t];
          v[4 * p] = y.x, v[4 * p + 1] = y.y, v[4 * p + 2] = y.z, v[4 * p + 3] = y.w;
        }
#pragma unroll
        for (int k = 4 * q; k < 16; k++) squares[k & 1] += v[k] * v[k];
        float total = squares[0] + squares[1];
#pragma unroll
        for (int step = 1; step < 8; step *= 2) total += __shfl_xor_sync(ALL, total, step);
#pragma unroll
        for (int m = q; m < 4; m++) {
          top[m] = __shfl_sync(ALL, x[m][4 * q + i], holder, 8), dot[m] = 0;
#pragma unroll
          for (int k = 4 * q; k < 16; k++) dot[m] += v[k] * x[m][k];
        }
#pragma unroll
        for (int step = 1; step < 8; step *= 2)
#pragma unroll
          for (int m = q; m < 4; m++) dot[m] += __shfl_xor_sync(ALL, dot[m], step);
        const bool reflects = total > 1e-30f && 32 * q + s < 127;
        const float root = reflects ? copysignf(inverse_root(total), alpha) : 0.0f;
        const float beta = -total * root, pivot = alpha - beta, scale = reflects ? reciprocal(pivot) : 0.0f;
        if (c == s) own_beta[q] = reflects ? beta : alpha, own_scale[q] = scale;
        if (t == holder) v[4 * q + i] = pivot;
#pragma unroll
        for (int m = q; m < 4; m++) {
          const float f = m > q || c > s ? (beta * top[m] - dot[m]) * root * scale : 0.0f;
#pragma unroll
          for (int k = 4 * q; k < 16; k++) x[m][k] += f * v[k];
        }
      }
    }
  }
#pragma unroll
  for (int m = 0; m < 4; m++) {
    const int j = 32 * m + c;
    if (t == 0) tau[j] = own_scale[m] != 0 ? -1 / (own_scale[m] * own_beta[m]) : 0.0f;
#pragma unroll
    for (int k = 0; k < 16; k++) {
      const int row = 32 * (k >> 2) + 4 * t + (k & 3);
      corner[row * N + j] = row > j ? x[m][k] * own_scale[m] : (row == j ? own_beta[m] : x[m][k]) * restore[m];
    }
  }
}

// Four sums over a block of 512 threads.
DEV void block_sums(float (&x)[4], int &turn) {
  __shared__ float partial[2][16][4];
  const int lane = threadIdx.x & 31;
#pragma unroll
  for (int k = 0; k < 4; k++) {
#pragma unroll
    for (int step = 1; step < 32; step *= 2) x[k] += __shfl_xor_sync(ALL, x[k], step);
    if (lane == 0) partial[turn][threadIdx.x >> 5][k] = x[k];
  }
  __syncthreads();
  float y = partial[turn][lane >> 2][lane & 3] + partial[turn][8 + (lane >> 2)][lane & 3];
#pragma unroll
  for (int step = 4; step < 32; step *= 2) y += __shfl_xor_sync(ALL, y, step);
#pragma unroll
  for (int k = 0; k < 4; k++) x[k] = __shfl_sync(ALL, y, k);
  turn ^= 1;
}

constexpr int ROWS = N / 512;  // of each thread in general_qr

DEV void load_four_columns(float (&x)[4][ROWS], const float *from, int start) {
#pragma unroll
  for (int i = 0; i < ROWS; i++) {
    const int row = start + 512 * i + threadIdx.x;
    const float4 y = row < N ? __ldcg((const float4 *)(from + row * N)) : make_float4(0, 0, 0, 0);
    x[0][i] = y.x, x[1][i] = y.y, x[2][i] = y.z, x[3][i] = y.w;
  }
}
DEV void store_four_columns(const float (&x)[4][ROWS], float *to, int start) {
#pragma unroll
  for (int i = 0; i < ROWS; i++) {
    const int row = start + 512 * i + threadIdx.x;
    if (row < N) *(float4 *)(to + row * N) = make_float4(x[0][i], x[1][i], x[2][i], x[3][i]);
  }
}
// Applies reflector j of the panel, whose tail lies in `column`, to the columns of x from `first` on.
DEV void reflect(float (&x)[4][ROWS], int first, const float (&column)[ROWS], int j, float tau, int &turn) {
  const float head = threadIdx.x > j ? column[0] : threadIdx.x == j;
  float dot[4] = {};
#pragma unroll
  for (int k = first; k < 4; k++)
#pragma unroll
    for (int i = 0; i < ROWS; i++) dot[k] += (i ? column[i] : head) * x[k][i];
  block_sums(dot, turn);
#pragma unroll
  for (int k = first; k < 4; k++)
#pragma unroll
    for (int i = 0; i < ROWS; i++) x[k][i] -= tau * dot[k] * (i ? column[i] : head);
}

// Right for any input. Each of the matrix's `blocks` factors every panel of four columns, and updates its share.
DEV void general_qr(const float *a, float *h, float *taus, int *arrivals, int rank, int blocks) {
  int turn = 0;
  for (int start = 0; start < N; start += 4) {
    const float *source = start ? h : a;
    float panel[4][ROWS], size[4] = {}, tau[4];
    load_four_columns(panel, source + start, start);
#pragma unroll
    for (int k = 0; k < 4; k++)
#pragma unroll
      for (int i = 0; i < ROWS; i++) size[k] += fabsf(panel[k][i]);
    block_sums(size, turn);
#pragma unroll
    for (int k = 0; k < 4; k++) {
      const int exponent = min(max(__float_as_int(size[k]) >> 23, 1), 253);
      size[k] = __int_as_float(exponent << 23);
#pragma unroll
      for (int i = 0; i < ROWS; i++) panel[k][i] *= __int_as_float((254 - exponent) << 23);
    }
#pragma unroll
    for (int j = 0; j < 4; j++) {
      float sums[4] = {threadIdx.x == j ? panel[j][0] : 0.0f, 0, 0, 0};
#pragma unroll
      for (int i = 0; i < ROWS; i++)
        if (i || threadIdx.x > j) sums[1] += panel[j][i] * panel[j][i];
      block_sums(sums, turn);
      const bool reflects = sums[1] > 1e-30f;
      const float alpha = sums[0], beta = reflects ? -copysignf(sqrtf(alpha * alpha + sums[1]), alpha) : alpha;
      const float scale = reflects ? 1 / (alpha - beta) : 0.0f;
      tau[j] = reflects ? (beta - alpha) / beta : 0.0f;
#pragma unroll
      for (int i = 0; i < ROWS; i++)
        panel[j][i] = i || threadIdx.x > j ? panel[j][i] * scale : (threadIdx.x == j ? beta : panel[j][i]) * size[j];
      if (j < 3) reflect(panel, j + 1, panel[j], j, tau[j], turn);
    }
    for (int left = start + 4 + 4 * rank; left < N; left += 4 * blocks) {
      float x[4][ROWS];
      load_four_columns(x, source + left, start);
#pragma unroll
      for (int j = 0; j < 4; j++) reflect(x, 0, panel[j], j, tau[j], turn);
      store_four_columns(x, h + left, start);
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence();
      atomicAdd(arrivals, 1);
      for (int polls = 0; load_acquire(arrivals) < (start / 4 + 1) * blocks; polls++)
        if (polls > 1 << 23) __trap();
    }
    __syncthreads();
    if (rank == 0) {
      store_four_columns(panel, h + start, start);
      if (threadIdx.x == 0) *(float4 *)(taus + start) = make_float4(tau[0], tau[1], tau[2], tau[3]);
    }
  }
}
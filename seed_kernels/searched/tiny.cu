// QR for n <= 32: one warp for each matrix, one lane for each column.
extern "C" __global__ void __launch_bounds__(32) tiny_qr(const float *__restrict__ a, float *__restrict__ h, float *__restrict__ taus, int n) {
  const int lane = threadIdx.x;
  const size_t corner = (size_t)blockIdx.x * n * n + lane;
  float c[32], peak = 0.f;
#pragma unroll
  for (int r = 0; r < 32; ++r) c[r] = r < n && lane < n ? a[corner + r * n] : 0.f;
#pragma unroll
  for (int r = 0; r < 32; ++r) peak = fmaxf(peak, fabsf(c[r]));
  const int exponent = min(max(__float_as_int(peak) >> 23, 1), 253);
  const float shrink = __int_as_float((254 - exponent) << 23), restore = __int_as_float(exponent << 23);
#pragma unroll
  for (int r = 0; r < 32; ++r) c[r] *= shrink;

  float tau = 0.f, inverse = 0.f;
#pragma unroll
  for (int j = 0; j < 31; ++j) {
    float x[32], d[4] = {};
#pragma unroll
    for (int r = j; r < 32; ++r) x[r] = __shfl_sync(~0u, c[r], j);
#pragma unroll
    for (int r = j + 1; r < 32; ++r) d[r & 3] += x[r] * c[r];
    const float dot = (d[0] + d[1]) + (d[2] + d[3]);
    const float tail = __shfl_sync(~0u, dot, j), alpha = x[j];
    const bool reflects = tail > 1e-30f;
    const float square = fmaf(alpha, alpha, tail);
    float root, reciprocal;
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(square));
    root = copysignf(root, alpha);
    float norm = square * root;
    norm = fmaf(fmaf(-norm, norm, square), 0.5f * root, norm);
    const float head = reflects ? alpha + norm : 0.f;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(head));
    const float f = reflects && lane > j ? fmaf(dot, reciprocal, c[j]) * root : 0.f;
#pragma unroll
    for (int r = j + 1; r < 32; ++r) c[r] -= f * x[r];
    c[j] -= f * head;
    if (reflects && lane == j) c[j] = -norm, tau = head * root, inverse = reciprocal;
  }
  if (lane < n) {
#pragma unroll
    for (int r = 0; r < 32; ++r)
      if (r < n) h[corner + r * n] = c[r] * (r > lane ? inverse : restore);
    taus[(size_t)blockIdx.x * n + lane] = tau;
  }
}
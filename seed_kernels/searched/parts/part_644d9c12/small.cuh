// Plain Householder steps on at most 32 x 32, by one warp with a lane for each column. Each step shifts the rows up by
// one register and stores the row that leaves, so the loops stay rolled.

struct Column {
  float r[32];
  float restore;  // undoes the column's scaling
  float inverse;  // 1 / pivot, once the column is finished
  float tau;
};

template <int HEIGHT>
DEVICE void eight_steps(Column &c, float *h, int stride, int first, int size, int lane) {
  const int end = min(size, first + 8);
#pragma unroll 1
  for (int j = first; j < end; j++) {
    float x[HEIGHT], sums[4] = {0.f, 0.f, 0.f, 0.f};
#pragma unroll
    for (int i = 0; i < HEIGHT; i++) x[i] = __shfl_sync(~0u, c.r[i], j);
#pragma unroll
    for (int i = 1; i < HEIGHT; i++) sums[i & 3] += x[i] * c.r[i];
    const float dot = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    const float tail = __shfl_sync(~0u, dot, j), alpha = x[0];
    const bool reflects = tail > 1e-30f;
    const float square = alpha * alpha + tail, root = inverse_root(square);
    const float over_beta = alpha < 0.f ? root : -root;
    const float pivot = alpha - square * over_beta, inverse = reciprocal(pivot);
    const float top = reflects ? (dot + alpha * c.r[0]) * over_beta : c.r[0];
    const float weight = reflects && lane > j ? (c.r[0] - top) * inverse : 0.f;
    const float out = lane < j ? c.r[0] * c.inverse : top * c.restore;
#pragma unroll
    for (int i = 1; i < HEIGHT; i++) c.r[i - 1] = c.r[i] - x[i] * weight;
    c.r[HEIGHT - 1] = 0.f;
    if (lane == j && reflects) c.inverse = inverse, c.tau = -pivot * over_beta;
    if (lane < size) h[j * stride] = out;
  }
}
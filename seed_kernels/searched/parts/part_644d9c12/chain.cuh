// The chain of a panel, on 32 x 32 matrices in shared memory: one warp runs `cholesky`, and another `eliminate`.
//
// Householder's steps on a tall panel follow from its Gram matrix G and its top block B alone: R is G's Cholesky
// factor up to signs, B - R = L U, and the reflectors are L on top of (lower rows) U^-1. That is accurate only while
// the columns are well conditioned, so a round stops at the first small pivot. If U^-1 grows too much before that, the
// round is repeated up to that column. The caller applies what was found, forms a new Gram matrix and goes on from
// there. Each round finishes at least one column. Steps outside of it change nothing, and are marked by a norm of 0.
//
// A warp issues one shuffle or shared access in about four cycles, so their number counts.

struct Chain {
  float lines[128], norms[32], signs[32];
  int stop;   // the round covers the columns before this one
  int sound;  // the first column in which U^-1 is too large
};

// Where R's entry lies: in the order in which `eliminate` reads it. Its rows still lack their signs.
DEVICE int r_index(int row, int column) { return row * 32 + (column & 3) * 8 + (((column >> 2) - 2 * (row >> 3)) & 7); }

// A lane holds a column of G, shifted by one register in each step.
struct Cholesky {
  float r[32], least, norm;
  int j0, stop;
  bool going;

  template <int HEIGHT>
  __device__ __forceinline__ void four_steps(Chain &chain, float *R, int start, int limit, int lane) {
    if (!going) return;
    float *const row = R + r_index(j0, lane);
#pragma unroll
    for (int u = 0; u < 4; u++) {
      const int j = j0 + u;
      const float x = r[0], d = __shfl_sync(~0u, x, j);
      float line[32];
      if (HEIGHT - u > 1) {
        chain.lines[u * 32 + ((lane - j - 1) & 31)] = x;
        __syncwarp();
#pragma unroll
        for (int i = 0; i < HEIGHT - u - 1; i += 4) read4(line + i, chain.lines + u * 32 + i);
      }
      const float root = inverse_root(d), entry = (j >= start ? x : 0.f) * root, f = entry * root;
#pragma unroll
      for (int i = 1; i < HEIGHT - u; i++) r[i - 1] = r[i] - f * line[i - 1];
      going &= !__any_sync(~0u, lane == j && lane > start && !(x >= least));
      const float value = going ? entry : 0.f;
      if (j >= start) row[u * 32] = value;
      if (lane == j) norm = value;
      stop += going;
    }
    chain.norms[lane] = norm;
    __syncwarp();
    pair_arrive(1 + (j0 >> 2));
    j0 += 4;
    going &= j0 < limit;
  }
};

DEVICE void cholesky(Chain &chain, const float *G, float *R, int start, int limit, float growth, int lane) {
  Cholesky c;
  c.j0 = c.stop = start & ~3, c.going = true, c.norm = 0.f;
#pragma unroll
  for (int i = 0; i < 32; i++) c.r[i] = G[(c.j0 + i) * LD + lane];  // rows past the end are never used
  c.least = lane < limit ? G[lane * (LD + 1)] * reciprocal(growth) : 3e38f;
#if UNROLL
#define STEPS(height) c.four_steps<height>(chain, R, start, limit, lane);
  STEPS(32) STEPS(28) STEPS(24) STEPS(20) STEPS(16) STEPS(12) STEPS(8) STEPS(4)
#else
#pragma unroll 1
  while (c.going && c.j0 < 16) c.four_steps<32>(chain, R, start, limit, lane);
#pragma unroll 1
  while (c.going) c.four_steps<16>(chain, R, start, limit, lane);
#endif
  chain.stop = c.stop;
}

// Lane (g, t) holds B's rows 8a + g and columns 4b + t. Each finished row gives way to a row of U^-1. After eight steps
// the finished columns leave and the registers rotate. What they leave in B's place is Z: U^-1 in the finished rows on
// and above the diagonal, and L or the remaining block elsewhere.
struct Elimination {
  float s[4][8], square[4], sign;
  int sound;
  bool going;

  template <int WIDTH>
  __device__ __forceinline__ void eight_steps(Chain &chain, float *B, const float *R, int j0, int start, int limit, float growth, int lane) {
    const int g = lane >> 2, t = lane & 3;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int first = j0 + 4 * half;
      float scale = 0.f;
      if (going && first + 4 > start) {
        float norms[4];
        pair_wait(1 + (first >> 2));
        read4(norms, chain.norms + first);
#pragma unroll
        for (int u = 0; u < 4; u++) {
          const int holder = 4 * (4 * half + u);
          const float alpha = __shfl_sync(~0u, s[0][half], holder + u);
          float column[4], row[8], r[8];
#pragma unroll
          for (int b = 0; b < WIDTH; b += 4) read4(r + b, R + (first + u) * 32 + t * 8 + b);
#pragma unroll
          for (int a = 0; a < 4; a++) column[a] = __shfl_sync(~0u, s[a][half], 4 * g + u);
#pragma unroll
          for (int b = half + (u == 3); b < WIDTH; b++) row[b] = __shfl_sync(~0u, s[0][b], holder + t);
          const bool active = norms[u] != 0.f, mine = active && g == 4 * half + u;
          const float side = __int_as_float((__float_as_int(alpha) & 0x80000000) | 0x3f800000);
          const float inverse = active ? reciprocal(alpha + side * norms[u]) : 0.f;
          if (mine) column[0] = 1.f;
          if (mine && t == u) s[0][half] = 1.f;
#pragma unroll
          for (int a = 0; a < 4; a++) column[a] *= inverse;
#pragma unroll
          for (int b = half + (u == 3); b < WIDTH; b++) {
            const bool right = b > half || t > u;
            const float entry = right ? row[b] + side * r[b] : 0.f;
            if (mine && right) s[0][b] = 0.f;
#pragma unroll
            for (int a = 0; a < 4; a++) s[a][b] -= column[a] * entry;
          }
          if (t == u) scale = inverse, sign = -side;
        }
        if (scale != 0.f) chain.signs[first + t] = sign;
        going = __any_sync(~0u, norms[3] != 0.f) && first + 4 < limit;
      }
      float largest = 0.f;
#pragma unroll
      for (int a = 0; a < 4; a++) {
        const int row = ((j0 + 8 * a) & 31) + g;
        const float z = s[a][half] * (scale != 0.f ? scale : 1.f);
        B[row * LD + first + t] = z;
        if (row < first + t) largest += z * z * square[a];
      }
      if (scale != 0.f && !(largest <= growth)) sound = min(sound, first + t);
    }
    float turned[4][8];
    const float leaving = square[0];
#pragma unroll
    for (int x = 0; x < 4 * (WIDTH - 2); x++) turned[x & 3][x >> 2] = s[(x + 1) & 3][(x >> 2) + 2];
#pragma unroll
    for (int x = 0; x < 4 * (WIDTH - 2); x++) s[x & 3][x >> 2] = turned[x & 3][x >> 2];
    square[0] = square[1], square[1] = square[2], square[2] = square[3], square[3] = leaving;
  }
};

DEVICE void eliminate(Chain &chain, const float *G, float *B, const float *R, int start, int limit, float growth, int lane) {
  Elimination e;
  e.sound = 32, e.going = true, e.sign = 0.f;
#pragma unroll
  for (int x = 0; x < 32; x++) e.s[x & 3][x >> 2] = B[(8 * (x & 3) + (lane >> 2)) * LD + (x & ~3) + (lane & 3)];
#pragma unroll
  for (int a = 0; a < 4; a++) e.square[a] = G[(8 * a + (lane >> 2)) * (LD + 1)];
#if UNROLL
  e.eight_steps<8>(chain, B, R, 0, start, limit, growth, lane);
  e.eight_steps<6>(chain, B, R, 8, start, limit, growth, lane);
  e.eight_steps<4>(chain, B, R, 16, start, limit, growth, lane);
  e.eight_steps<2>(chain, B, R, 24, start, limit, growth, lane);
#else
#pragma unroll 1
  for (int j0 = 0; j0 < 16; j0 += 8) e.eight_steps<8>(chain, B, R, j0, start, limit, growth, lane);
#pragma unroll 1
  for (int j0 = 16; j0 < 32; j0 += 8) e.eight_steps<4>(chain, B, R, j0, start, limit, growth, lane);
#endif
  chain.sound = max(__reduce_min_sync(~0u, e.sound), start + 1);
}
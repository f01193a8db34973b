// Factors the columns in registers: from their Gram matrix where that is safe, and else by plain Householder steps.
// Both ways start from the top block in AT_TOP. They leave V in the slots below it, the top block of the output in
// AT_HEAD, and in `inverses` what each reflector was scaled by: 0 for a column without one.
#pragma once
#include "layout.cuh"

constexpr int TR = 8 / NW;  // rows of the top block in a thread
__shared__ __align__(16) float dots[2][ALL / 4][32][4], pivots[2][32], inverses[32];

DEVICE void add_gram(Square &gram, const u32 (&a)[2][4], const u32 (&b)[2][4]) {
  FOR(m, 2) FOR(q, 4) mma(gram[m][q], a[m], b[q >> 1][q & 1], b[q >> 1][2 + (q & 1)]);
}
// Sums the warps' Gram matrices into `to`, in the columns' own order. A barrier must follow.
DEVICE void collect_gram(float *to, const Square &gram, u32 &round, Place at) {
  float2 sum[4];
  sum_over_warps(sum, gram, at);
  if (NW == 4 || at.warp < 4) {
    sum_over_cluster(sum, round, at);
    float4 *row = (float4 *)(to + (4 * at.g + at.warp) * PITCH + 8 * at.t);
    row[0] = make_float4(sum[0].x, sum[1].x, sum[2].x, sum[3].x);
    row[1] = make_float4(sum[0].y, sum[1].y, sum[2].y, sum[3].y);
  }
}

// Runs the Householder steps on the Gram matrix (in AT_HEAD) and the top block alone: a Cholesky factorization, and
// an LU one beside it. Four warps hold eight rows each, and a lane one column. A used row of the top block turns into
// a row of the unit triangle X, for which V = panel * X * diag(inverses). X goes to AT_WEIGHTS as an mma operand.
// Returns whether this thread's part of X keeps the Gram matrix's errors small. NaN fails.
DEVICE bool factor_gram(Place at) {
  if (NW > 4 && at.warp >= 4) return true;
  const int lane = at.lane, mine = 8 * at.warp;
  float *head = floats(AT_HEAD), *r_rows = floats(AT_PARTIALS), *f_rows = r_rows + W * W;
  float g[8], p[8];
  FOR(i, 8) {
    g[i] = head[(mine + i) * PITCH + lane];
    const float x = floats(AT_TOP)[(mine + i) * PITCH + lane], rounded = unpack(pack(x, 0.f)).x;
    p[i] = SPLIT ? rounded + unpack(pack(x - rounded, 0.f)).x : rounded;  // as the Gram matrix saw it
  }
  const float largest = __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(head[lane * (PITCH + 1)])));
  _Pragma("unroll 1") for (int start = 0; start < W; start += 8) {
    if (start == mine) {
      float inverse;
      FOR(jj, 8) {
        const int j = start + jj;
        const float norm2 = __shfl_sync(~0u, g[jj], j), alpha = __shfl_sync(~0u, p[jj], j);
        float g_column[8], p_column[8];
        FOR(i, 8) if (i > jj) g_column[i] = __shfl_sync(~0u, g[jj], start + i), p_column[i] = __shfl_sync(~0u, p[i], j);
        FOR(i, 8) if (i < jj) p_column[i] = __shfl_sync(~0u, p[i], j);
        const float root = copysignf(fast_rsqrt(norm2), alpha), reciprocal = fast_reciprocal(fmaf(norm2, root, alpha));
        const float r = g[jj] * root, ratio = r * root, f = (lane > j ? p[jj] + r : 0.f) * reciprocal;
        FOR(i, 8) {
          if (i > jj) g[i] -= g_column[i] * ratio;
          if (i != jj) p[i] -= p_column[i] * f;
        }
        p[jj] = lane > j ? -f : lane == j ? 1.f : p[jj];
        g[jj] = -r;
        r_rows[j * W + lane] = r, f_rows[j * W + lane] = f;
        inverse = jj == 0 || lane == j ? reciprocal : inverse;
      }
      if (lane >> 3 == at.warp) inverses[lane] = inverse;
    }
    sync_four_warps();
    if (start != mine) {
      const float behind = start < mine ? 1.f : 0.f;
      FOR(jj, 8) {
        const int j = start + jj;
        const float f = f_rows[j * W + lane], r = r_rows[j * W + lane];
        FOR(i, 8) p[i] -= __shfl_sync(~0u, p[i], j) * f;
        FOR(i, 2) {
          const float4 column = *(float4 *)(r_rows + j * W + mine + 4 * i);
          const float by = r * behind;
          g[4 * i] -= column.x * by, g[4 * i + 1] -= column.y * by, g[4 * i + 2] -= column.z * by, g[4 * i + 3] -= column.w * by;
        }
      }
    }
  }
  const float inverse = inverses[lane];
  float growth = 0.f;
  FOR(i, 8) {
    const bool below = mine + i > lane;
    head[(mine + i) * PITCH + lane] = below ? p[i] * inverse : g[i];
    if (below) p[i] = 0.f;
    growth += p[i] * p[i];
  }
  u32 *x = (u32 *)floats(AT_WEIGHTS) + (at.t >> 1) * 256 + (4 * at.g + at.warp) * 4 + (at.t & 1);
  FOR(q, 4) {
    const u32 rounded = x[(q >> 1) * 128 + 2 * (q & 1)] = pack(p[q], p[4 + q]);
    x[512 + (q >> 1) * 128 + 2 * (q & 1)] = pack_rest(p[q], p[4 + q], rounded);
  }
  return growth * inverse * inverse * largest <= (float)LIMIT;
}

DEVICE void multiply_by_x(Tile (&c)[S], int body, Place at) {
  u32 x[2][4][4];
  FOR(part, 2) FOR(i, 4) load_words(x[part][i], at.shared + AT_WEIGHTS + part * 2048 + i * 512 + at.lane * 16);
  const float4 scale = *(float4 *)(inverses + 4 * at.g);
  const float inverse[4] = {scale.x, scale.y, scale.z, scale.w};
  FOR(s, S) if (s >= body) {
    u32 a[2][2][4];
    heads(a[0], c[s]);
    if (SPLIT) rests(a[1], c[s], a[0]);
    FOR(part, SPLIT ? 2 : 1) FOR(p, 2) FOR(i, 4) a[part][p][i] = transposed(a[part][p][i]);
    Tile v = {};
    FOR(term, SPLIT ? 3 : 2) FOR(p, 2) FOR(m, 2) FOR(h, 2)
      mma(v[m][h], x[term & 1][2 * m + p], a[term >> 1][p][2 * h], a[term >> 1][p][2 * h + 1]);
    EACH_ENTRY AT(c[s], q, r) = AT(v, q, r) * inverse[q];
  }
}

DEVICE int top_row(int i, Place at) { return 4 * (i * NW + at.warp) + at.t; }

// Householder on the top block and the last LIVE slots, with one barrier for each column. Here position 8q + g holds
// column 8q + g, so that finished groups drop out. Every block of a cluster has the whole top block.
template <int LIVE> DEVICE void householder_steps(Tile (&c)[S], float (&top)[TR][4], float (&inverse)[4], int block, Place at) {
  float x[LIVE][4] = {}, x_top[TR] = {}, f[4] = {};
  FOR(q, 4) if (q < 2 || has_column(block, 8 * q)) {
    _Pragma("unroll 1") for (int jj = 0; jj < 8; ++jj) {
      const int j = 8 * q + jj, owner = 4 * jj + at.t, side = jj & 1;
      // Apply the previous reflector, and multiply column j with all columns.
      float d[4] = {}, e[4] = {};
      FOR(i, TR) {
        UNROLL for (int p = q; p < 4; ++p) top[i][p] -= f[p] * x_top[i];
        x_top[i] = __shfl_sync(~0u, top[i][q], owner);
        if (top_row(i, at) < j) x_top[i] = 0.f;
        UNROLL for (int p = q; p < 4; ++p) {
          if (top_row(i, at) == j) pivots[side][4 * at.g + p] = top[i][p];
          if (at.rank == 0) e[p] += x_top[i] * top[i][p];
        }
      }
      FOR(s, LIVE) FOR(r, 4) {
        UNROLL for (int p = q; p < 4; ++p) AT(c[S - LIVE + s], p, r) -= f[p] * x[s][r];
        x[s][r] = __shfl_sync(~0u, AT(c[S - LIVE + s], q, r), owner);
      }
      FOR(s, LIVE) FOR(r, 4) UNROLL for (int p = q; p < 4; ++p) (r & 1 ? d[p] : e[p]) += x[s][r] * AT(c[S - LIVE + s], p, r);
      UNROLL for (int p = q; p < 4; ++p) d[p] += e[p];

      // From here on, a lane looks after column 8t + g.
      const bool odd = at.t & 1, upper = at.t & 2;
      const float high = (odd ? d[3] : d[2]) + __shfl_xor_sync(~0u, odd ? d[2] : d[3], 1);
      const float low = q < 2 ? (odd ? d[1] : d[0]) + __shfl_xor_sync(~0u, odd ? d[0] : d[1], 1) : high;
      store_to_all(&dots[side][(at.rank * NW + at.warp) >> 2][at.lane][at.warp & 3],
                   (upper ? high : low) + __shfl_xor_sync(~0u, upper ? low : high, 2));
      sync_item();
      float norm2, dot;
      FOR(i, ALL / 4) {
        const float4 a = *(float4 *)dots[side][i][4 * jj + q], b = *(float4 *)dots[side][i][at.lane];
        const float sa = (a.x + a.y) + (a.z + a.w), sb = (b.x + b.y) + (b.z + b.w);
        norm2 = i ? norm2 + sa : sa, dot = i ? dot + sb : sb;
      }
      if (CL > 1) norm2 = __shfl_sync(~0u, dot, 4 * jj + q);  // fewer registers
      const float alpha = pivots[side][4 * jj + q], pivot = pivots[side][at.lane];
      const bool reflects = norm2 > 1e-30f;
      const float root = reflects ? copysignf(fast_rsqrt(norm2), alpha) : 0.f;
      const float head = fmaf(norm2, root, alpha), reciprocal = fast_reciprocal(head);
      const float factor = reflects && 8 * at.t + at.g > j ? fmaf(dot, root, pivot) * reciprocal : 0.f;
      UNROLL for (int p = q; p < 4; ++p) f[p] = __shfl_sync(~0u, factor, 4 * at.g + p);
      if (at.g == jj) inverse[q] = reflects ? reciprocal : 0.f;
      FOR(i, TR) if (top_row(i, at) == j) {
        x_top[i] = head;
        if (at.g == jj) top[i][q] = -norm2 * root;
      }
    }
  }
}
template <int LIVE> DEVICE void householder_of_height(Tile (&c)[S], float (&top)[TR][4], float (&inverse)[4], int block, Place at) {
  if constexpr (LIVE > STEP)
    if (S - (2 * (block + 1) + PAD) / ALL <= LIVE - STEP) return householder_of_height<LIVE - STEP>(c, top, inverse, block, at);
  householder_steps<LIVE>(c, top, inverse, block, at);
}
DEVICE void householder(Tile (&c)[S], int block, int body, Place at) {
  float *rows = floats(AT_PARTIALS + at.warp * 4096) + 2 * at.t * PITCH;  // to reorder the columns
  FOR(s, S) {
    if (s >= body) {
      FOR(r, 4) *(float4 *)(rows + ROW(r) * PITCH + 4 * at.g) = get_row(c[s], r);
      __syncwarp();
      EACH_ENTRY AT(c[s], q, r) = rows[ROW(r) * PITCH + 8 * q + at.g];
      __syncwarp();
    } else {
      EACH_ENTRY AT(c[s], q, r) = 0.f;
    }
  }
  float top[TR][4], inverse[4] = {};
  FOR(i, TR) FOR(q, 4) top[i][q] = floats(AT_TOP)[top_row(i, at) * PITCH + 8 * q + at.g];
  householder_of_height<S>(c, top, inverse, block, at);
  FOR(i, TR) FOR(q, 4) floats(AT_HEAD)[top_row(i, at) * PITCH + 8 * q + at.g] = top[i][q] * (top_row(i, at) > 8 * q + at.g ? inverse[q] : 1.f);
  if (at.warp == 0 && at.t == 0) FOR(q, 4) inverses[8 * q + at.g] = inverse[q];
  FOR(s, S) if (s >= body) {
    EACH_ENTRY rows[ROW(r) * PITCH + 8 * q + at.g] = AT(c[s], q, r) * inverse[q];
    __syncwarp();
    FOR(r, 4) set_row(c[s], r, *(float4 *)(rows + ROW(r) * PITCH + 4 * at.g));
    __syncwarp();
  }
  __syncthreads();
}

// Puts a tile of V into the record, adds it to V'V, and leaves in `v` what the output must hold.
DEVICE void publish_tile(Tile &v, char *to, bool with_rest, Square &gram, Place at) {
  auto store = [&](char *where, const u32 (&a)[2][4]) {
    FOR(m, 2) FOR(i, 4) ((u32 *)where)[(m * 4 + 2 * (i & 1) + (i >> 1)) * 32 + at.lane] = a[m][i];
  };
  u32 a[2][4], rest[2][4];
  heads(a, v);
  store(to, a);
  add_gram(gram, a, a);
  if (with_rest) {
    rests(rest, v, a);
    store(to + (EXTRA ? -1024 : 1024), rest);
    add_gram(gram, a, rest);
    add_gram(gram, rest, a);
  } else {
    FOR(m, 2) FOR(i, 4) {
      const float2 rounded = unpack(a[m][i]);
      v[m][i >> 1][2 * (i & 1)] = rounded.x, v[m][i >> 1][2 * (i & 1) + 1] = rounded.y;
    }
  }
}

// Products of H x H blocks by 128 threads: two of them side by side for H = 8. The pointers are to the first one's.
template <int H> DEVICE void multiply_blocks(float *to, const float *a, const float *b) {
  const int corner = H == 8 ? (threadIdx.x >> 6) * 16 * (PITCH + 1) : 0, i = threadIdx.x >> 3 & (H - 1), j = (threadIdx.x & 7) * (H / 8);
  float sum[2][2] = {};
  FOR(k, H / 4) {
    const float4 four = *(const float4 *)(a + corner + i * PITCH + 4 * k);
    const float left[4] = {four.x, four.y, four.z, four.w};
    FOR(e, 4) {
      const float *from = b + corner + (4 * k + e) * PITCH + j;
      const float2 right = H == 8 ? make_float2(*from, 0.f) : *(const float2 *)from;
      sum[0][e & 1] += left[e] * right.x, sum[1][e & 1] += left[e] * right.y;
    }
  }
  FOR(e, H / 8) to[corner + i * PITCH + j + e] = sum[e][0] + sum[e][1];
  sync_four_warps();
}

// Four warps turn V'V (in AT_TOP) into -T, by joining diagonal blocks. The first one returns tau.
DEVICE float publish_triangle(char *to, Place at) {
  const float *gram = floats(AT_TOP);
  float *t = floats(AT_PARTIALS), *y = t + W * PITCH, tau = 0.f;
  if (at.warp == 0) {
    const int start = at.lane & 24;
    const float length = gram[at.lane * (PITCH + 1)];
    tau = length > 0.5f ? 2.f * fast_reciprocal(length) : 0.f;
    float row[8];
    FOR(j, 8) row[j] = start + j == at.lane ? -1.f : 0.f;
    FOR(k, 8) {
      const float4 *from = (const float4 *)(gram + (start + k) * PITCH + start), low = from[0], high = from[1];
      const float v[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
      row[k] *= __shfl_sync(~0u, tau, start + k);
      FOR(j, 8) if (j > k) row[j] -= row[k] * v[j];
    }
    FOR(i, 2) {
      *(float4 *)(t + at.lane * PITCH + start + 4 * i) = make_float4(row[4 * i], row[4 * i + 1], row[4 * i + 2], row[4 * i + 3]);
      *(float4 *)(t + at.lane * PITCH + (start ^ 8) + 4 * i) = make_float4(0.f, 0.f, 0.f, 0.f);
    }
  } else if (at.warp == 1) {
    FOR(i, 2) *(float4 *)(t + (16 + (at.lane >> 1)) * PITCH + 8 * (at.lane & 1) + 4 * i) = make_float4(0.f, 0.f, 0.f, 0.f);
  }
  sync_four_warps();
  multiply_blocks<8>(y, gram + 8, t + 8 * (PITCH + 1));
  multiply_blocks<8>(t + 8, t, y);
  multiply_blocks<16>(y, gram + 16, t + 16 * (PITCH + 1));
  multiply_blocks<16>(t + 16, t, y);
  const float *row = t + (4 * (at.lane & 7) + (at.lane >> 3)) * PITCH + at.warp;
  u32 head[4], rest[4];
  FOR(i, 4) head[i] = pack(row[8 * i], row[8 * i + 4]), rest[i] = pack_rest(row[8 * i], row[8 * i + 4], head[i]);
  ((uint4 *)to)[2 * at.warp * W + at.lane] = make_uint4(head[0], head[1], head[2], head[3]);
  ((uint4 *)to)[(2 * at.warp + 1) * W + at.lane] = make_uint4(rest[0], rest[1], rest[2], rest[3]);
  return tau;
}
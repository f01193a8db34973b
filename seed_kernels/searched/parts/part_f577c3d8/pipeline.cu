// QR of a 176 x 176 matrix on a cluster of two blocks, for sm_90 and later. Macros: SHARED, EARLY and relay.cuh's.
//
// Householder's R is the Cholesky factor of A'A up to signs S, and its reflectors are the V of A + S R = V U.
// The Cholesky block makes R and sends it to the LU block. Nothing flows back, so their chains run side by side.
// In each block one warp eliminates all diagonal tiles and applies their last updates itself. Eleven workers, each
// with 16 columns, do the rest behind it. The last tile is too ill-conditioned for this, and gets Householder steps.
//
// Both blocks factor A as rounded to FP16, so A'A needs no split products. The LU block measures that rounding and
// the reflectors' defects. If they could exceed the residual limit, it factors the matrix again with relay.cuh.
#include "diagonal.cuh"
#include "relay.cuh"

constexpr int PANELS = NT - 1, TILE_PAIRS = NT * PANELS / 2, LU_RANK = 1;
static_assert(NT == 11 && WARPS == NT + 1, "");

// The residual limit, 20 n eps, over the square root of n, which takes a column's 2-norm to a bound on its 1-norm.
constexpr float ERROR_LIMIT = 20.f * 13.266f * 0x1p-23f;
// A column's relative error, apart from the rounding of A, is taken as LEAST_ERROR + DEFECT_WEIGHT |d|, where d
// holds tau |v|^2 - 2 for the reflectors up to its panel.
constexpr float LEAST_ERROR = 1e-5f, DEFECT_WEIGHT = 1.5f;
constexpr float LEAST_PIVOT = 0.06f;  // of R, for columns with norms in [1, 2)
constexpr float UNBOUNDED = 3e38f;

// Barriers, each used once. There is one of each kind for every panel k.
enum Event {
  STAGED,    // Cholesky: the panel's columns are in shared memory
  HANDED,    // worker k has handed its tiles to the diagonal warp (LU: only for k = 0)
  INVERTED,  // the inverse of diagonal tile k is published
  SOLVED,    // Cholesky: R's row of tiles k is published
  RECEIVED,  // LU: R's diagonal tile k has arrived
  READY,     // LU: R's row of tiles k has arrived, panel k is published, and worker k + 1 has handed over
  MEASURED,  // LU: all norms and defects are published (only k = 0)
  EVENTS
};

// 16 columns in FP16. Each row is two pieces of 16 bytes, swizzled against bank conflicts.
struct Columns {
  uint4 pieces[2 * N];

  DEVICE uint4 *piece(int row, int half) { return pieces + 2 * row + (half ^ (row >> 2 & 1)); }

  template <Side SIDE>
  DEVICE void load_transposed_tile(unsigned (&r)[4], int i) {
    const int quarter = SIDE == RIGHT ? exchange_middle(lane_id() >> 3) : lane_id() >> 3;
    load_quarters<SIDE, TRANSPOSED>(r, piece(8 * (quarter >> 1) + (lane_id() & 7), quarter & 1) + 32 * i);
  }
};

// Where tile (k, w) of R is kept, for k < w. It is stored transposed, as are all tiles of a worker's columns.
DEVICE int pair_index(int k, int w) { return w * (w - 1) / 2 + k; }

struct CholeskyMemory {
  Columns columns[NT];
  SharedSplit r[TILE_PAIRS], inverse[PANELS], handed_above[PANELS];
  SharedTile handed_diagonal[PANELS];
};

struct LuMemory {
  union {
    Columns columns;
    SharedSplit below[PANELS];  // later, the panel's tiles below the diagonal
  } panel[NT];
  SharedTile r[TILE_PAIRS], factors[PANELS], handed_above[NT], handed_diagonal[NT];
  SharedTriangle r_diagonal[PANELS];
  SharedSplit inverse[PANELS];
  float last_tile[16][17];
  float restore[N], length[N], rounding[N];  // of each column: its scale, its 2-norm and that of its rounding error
  float norm[NT], defect[NT];                // of each panel: its 1-norm, and its sum of squared defects
  unsigned signs[PANELS];
};

struct Memory {
  union {
    CholeskyMemory cholesky;
    LuMemory lu;
    char fallback[BARRIER_BYTES + WARPS * (SLOT_BYTES + 8 * SQUARE)];
  };
  unsigned long long barriers[EVENTS][NT];

  DEVICE unsigned barrier(Event event, int k) { return shared_address(&barriers[event][k]); }
  DEVICE void signal(Event event, int k) { warp_arrive(barrier(event, k), lane_id()); }
  DEVICE void await(Event event, int k) { wait(barrier(event, k), 0); }

  DEVICE void set_up(Event event, int k) {
    init_barrier(barrier(event, k), event == SOLVED ? PANELS - k : event == READY ? 3 : event == MEASURED ? NT : 1);
    if (event == RECEIVED || event == READY)
      expect_bytes(barrier(event, k), (event == READY ? PANELS - k : 1) * sizeof(SharedTile));
    release_barriers();
  }

  DEVICE void send_to_lu(void *to, float4 v, Event event, int k) {
    send(in_block(shared_address(to), LU_RANK), v, in_block(barrier(event, k), LU_RANK));
  }
};
static_assert(sizeof(Memory) <= SHARED, "");

// ---- Loading

// The sum over the lanes whose numbers differ only in the bits from FIRST up to, but without, END.
template <int FIRST, int END>
DEVICE float lane_sum(float x) {
#pragma unroll
  for (int d = FIRST; d < END; d *= 2) x += __shfl_xor_sync(FULL, x, d);
  return x;
}

// A worker's columns as they come from global memory. A lane has the rows g + 8i of the columns 4t..4t+3.
struct Input {
  float a[2 * NT][4], squares[4], restore[4];

  DEVICE void fetch(const float *from) {
    from += (lane_id() >> 2) * N + 4 * (lane_id() & 3);
#pragma unroll
    for (int i = 0; i < 2 * NT; ++i) load_once(a[i], from + 8 * i * N);
  }

  // Powers of two take the norms into [1, 2). Columns whose squares leave the range are caught by `measure`.
  DEVICE void stage(Columns &to) {
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      float sum = 0.f;
#pragma unroll
      for (int i = 0; i < 2 * NT; ++i) sum = fmaf(a[i][c], a[i][c], sum);
      squares[c] = lane_sum<4, 32>(sum);
      const int exponent = ((__float_as_int(squares[c]) >> 23) - 127) >> 1;
      restore[c] = __int_as_float((127 + exponent) << 23);
#pragma unroll
      for (int i = 0; i < 2 * NT; ++i) a[i][c] *= __int_as_float((127 - exponent) << 23);
    }
    uint2 *first = (uint2 *)to.piece(lane_id() >> 2, lane_id() >> 1 & 1) + (lane_id() & 1);
#pragma unroll
    for (int i = 0; i < 2 * NT; ++i) first[32 * i] = make_uint2(pack(a[i][0], a[i][1]), pack(a[i][2], a[i][3]));
    __syncwarp();
  }

  DEVICE void measure(LuMemory &lu, int w) const {
    float errors[4] = {}, sums[4] = {}, norm = 0.f;
#pragma unroll
    for (int i = 0; i < 2 * NT; ++i)
#pragma unroll
      for (int c = 0; c < 4; c += 2) {
        const float2 rounded = unpack(pack(a[i][c], a[i][c + 1]));
        const float x = a[i][c] - rounded.x, y = a[i][c + 1] - rounded.y;
        errors[c] += x * x, errors[c + 1] += y * y;
        sums[c] += fabsf(a[i][c]), sums[c + 1] += fabsf(a[i][c + 1]);
      }
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      errors[c] = lane_sum<4, 32>(errors[c]) + 1e-30f;
      norm = fmaxf(norm, lane_sum<4, 32>(sums[c]) * restore[c]);
    }
    norm = fmaxf(norm, __shfl_xor_sync(FULL, norm, 1));
    norm = fmaxf(norm, __shfl_xor_sync(FULL, norm, 2));
    if (lane_id() == 0) lu.norm[w] = norm;
    if (lane_id() < 4) {
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const int column = 16 * w + 4 * lane_id() + c;
        const bool in_range = squares[c] > 1e-30f && squares[c] < 1e30f;
        lu.restore[column] = restore[c];
        lu.length[column] = squares[c] * fast_rsqrt(squares[c]);
        lu.rounding[column] = in_range ? errors[c] * fast_rsqrt(errors[c]) * restore[c] : UNBOUNDED;
      }
    }
    __syncwarp();
  }
};

// ---- The Cholesky block

DEVICE void cholesky_diagonals(Memory &m) {
  m.await(HANDED, 0);
  Tile tile = load(m.cholesky.handed_diagonal[0]);
#pragma unroll 1
  for (int k = 0;;) {
    Tile r, unsplit;
    cholesky(tile, r, unsplit);
    const Split inverse = split(unsplit);
    store(m.cholesky.inverse[k], inverse);
    m.signal(INVERTED, k);
#pragma unroll
    for (int i = 0; i < 4; i += 2)
      m.send_to_lu(&m.lu.r_diagonal[k].pairs[row_of(i)][column_of(0)],
                   make_float4(r.v[i], r.v[i + 4], r.v[i + 1], r.v[i + 5]), RECEIVED, k);
    if (++k == PANELS) break;
    m.await(HANDED, k);
    tile = load(m.cholesky.handed_diagonal[k]);
    const Split above = split(product(load<LEFT>(m.cholesky.handed_above[k]), inverse));
    tile = tile - product(above, above);
  }
}

// The products of a worker's own columns with those of panel k.
DEVICE Tile gram(Memory &m, const unsigned (&own)[NT][4], int k) {
  m.await(STAGED, k);
  Sum sum;  // its two parts serve as two chains
#pragma unroll
  for (int i = 0; i < NT; ++i) {
    unsigned other[4];
    m.cholesky.columns[k].load_transposed_tile<RIGHT>(other, i);
    Tile &part = i & 1 ? sum.small : sum.large;
    multiply_add(part, own[i], other, part);
  }
  return sum.total();
}

// Left-looking, so that A'A is formed a tile at a time, while the worker would otherwise wait.
DEVICE void cholesky_worker(Memory &m, int w) {
  CholeskyMemory &c = m.cholesky;
  m.signal(STAGED, w);
  unsigned own[NT][4];
#pragma unroll
  for (int i = 0; i < NT; ++i) c.columns[w].load_transposed_tile<LEFT>(own[i], i);
  Tile diagonal = gram(m, own, w);
  if (w == 0) {
    store(c.handed_diagonal[0], diagonal);
    m.signal(HANDED, 0);
    return;
  }
  Tile tile = gram(m, own, 0);
#pragma unroll 1
  for (int k = 0;; ++k) {
    const bool last = k == w - 1;
    Tile next = {};
    Sum known;
    if (!last) {
      next = gram(m, own, k + 1);
#pragma unroll 2
      for (int i = 0; i < k; ++i) known.add(load<LEFT>(c.r[pair_index(i, w)]), load<RIGHT>(c.r[pair_index(i, k + 1)]));
    } else if (w < PANELS) {
      store(c.handed_above[w], split(tile));
      store(c.handed_diagonal[w], diagonal);
      m.signal(HANDED, w);
    }
    const Split unsolved = split(tile);
    m.await(INVERTED, k);
    const Tile r = product(unsolved, load<RIGHT>(c.inverse[k]));
    const Split solved = split(r);
    store(c.r[pair_index(k, w)], solved);
    m.signal(SOLVED, k);
#pragma unroll
    for (int i = 0; i < 2; ++i) m.send_to_lu(&m.lu.r[pair_index(k, w)].part[i][lane_id()], part_of(r, i), READY, k);
    if (last) break;
    diagonal = diagonal - product(solved, solved);
    m.await(SOLVED, k);
    tile = next - known.add(solved, load<RIGHT>(c.r[pair_index(k, k + 1)])).total();
  }
}

// ---- The LU block

// Returns the last diagonal tile, with all updates applied.
DEVICE Tile lu_diagonals(Memory &m) {
  LuMemory &lu = m.lu;
  m.await(HANDED, 0);
  Tile tile = load(lu.handed_diagonal[0]);
  m.await(RECEIVED, 0);
#pragma unroll 1
  for (int k = 0; k < PANELS; ++k) {
    Tile factors;
    const unsigned signs = gauss_jordan(tile, lu.r_diagonal[k], factors);
    const Split inverse = split(tile);
    store(lu.inverse[k], inverse);
    store(lu.factors[k], factors);
    if (lane_id() == 0) lu.signs[k] = signs;
    m.signal(INVERTED, k);
    m.await(READY, k);
    const Split below = load<LEFT, TRANSPOSED>(lu.panel[k].below[0]);
    const Tile above = with_opposite_signs(load(lu.r[pair_index(k, k + 1)]), signs) - load(lu.handed_above[k + 1]);
    Sum next{load(lu.handed_diagonal[k + 1])};
    next.add(split(above), split(product(below, inverse)));
    if (k + 1 < PANELS) m.await(RECEIVED, k + 1);
    tile = next.total();
  }
  return tile;
}

DEVICE void factor_last_tile(LuMemory &lu, const Tile &tile, float *out, float *tau) {
  constexpr int START = N - 16;
  const int column = lane_id() & 15;
#pragma unroll
  for (int i = 0; i < 8; ++i) lu.last_tile[row_of(i)][column_of(i)] = tile.v[i];
  __syncwarp();
  float a[16];
#pragma unroll
  for (int i = 0; i < 16; ++i) a[i] = lu.last_tile[column][i];
  factor_square<16>(a, column, lane_id() < 16, out + START * (N + 1), N, tau + START, lu.restore[START + column]);
}

// Writes the transpose of x, with a factor for each of the lane's two columns. `to` is the lane's first entry.
DEVICE void write_tile(float *to, const Tile &x, float first = 1.f, float second = 1.f) {
#pragma unroll
  for (int i = 0; i < 8; ++i) to[(2 * (i & 4) + (i & 1)) * N + 4 * (i & 2)] = x.v[i] * (i & 2 ? second : first);
}

// Updates tiles FIRST..END-1 and moves each up by one, so that the top tile is always c[0].
template <int FIRST, int END>
DEVICE void update_tiles(Tile (&c)[NT], const Split &weights, const SharedSplit *panel) {
  Split x[END - FIRST];
#pragma unroll
  for (int i = FIRST; i < END; ++i) x[i - FIRST] = load<RIGHT, TRANSPOSED>(panel[i - 1]);
#pragma unroll
  for (int i = FIRST; i < END; ++i) multiply_add(c[i - 1], weights.head, x[i - FIRST].head, c[i]);
#pragma unroll
  for (int i = FIRST; i < END; ++i) multiply_add(c[i - 1], weights.head, x[i - FIRST].rest, c[i - 1]);
#pragma unroll
  for (int i = FIRST; i < END; ++i) multiply_add(c[i - 1], weights.rest, x[i - FIRST].head, c[i - 1]);
}

// Applies the panels on the left, writes R above the diagonal tile, and publishes the worker's own panel.
DEVICE void lu_worker(Memory &m, int w, float *to) {
  LuMemory &lu = m.lu;
  const float first = lu.restore[16 * w + row_of(0)], second = lu.restore[16 * w + row_of(2)];
  Tile c[NT];
#pragma unroll
  for (int i = 0; i < NT; ++i) {
    unsigned packed[4];
    lu.panel[w].columns.load_transposed_tile<LEFT>(packed, i);
#pragma unroll
    for (int q = 0; q < 4; ++q) {
      const float2 pair = unpack(packed[q]);
      c[i].v[2 * q] = pair.x, c[i].v[2 * q + 1] = pair.y;
    }
  }
  if (w == 0) {
    store(lu.handed_diagonal[0], c[0]);
    m.signal(HANDED, 0);
  }
#pragma unroll 1
  for (int k = 0; k < w; ++k) {
    if (k == w - 1) {
      store(lu.handed_above[w], c[0]);
      store(lu.handed_diagonal[w], c[1]);
      m.signal(READY, k);
    }
    m.await(READY, k);
    const Tile unsigned_r = load(lu.r[pair_index(k, w)]);
    m.await(INVERTED, k);
    const Tile r = with_opposite_signs(unsigned_r, lu.signs[k]);
    const Split weights = split(product(split(r - c[0]), load<RIGHT, TRANSPOSED>(lu.inverse[k])));
    // Whole groups save branches. What they compute beyond the last row is never used.
    update_tiles<1, 5>(c, weights, lu.panel[k].below);
    if (NT - k > 5) update_tiles<5, 8>(c, weights, lu.panel[k].below);
    if (NT - k > 8) update_tiles<8, NT>(c, weights, lu.panel[k].below);
    write_tile(to + 16 * k * N, r, first, second);
  }
  if (w == PANELS) return;
#pragma unroll
  for (int i = 1; i < NT; ++i) {
    if (i % 2 == 1 && i >= NT - w) break;
    store(lu.panel[w].below[i - 1], split(c[i]));
  }
  m.signal(READY, w);
}

// Writes panel w from its diagonal tile down, and its tau. Returns the sum of the reflectors' squared defects.
DEVICE float write_reflectors(Memory &m, int w, float *to, float *tau) {
  LuMemory &lu = m.lu;
  const int g = lane_id() >> 2;
  m.await(RECEIVED, w);
  m.await(INVERTED, w);
  const Tile factors = load(lu.factors[w]);
  Tile top, inverse;
  float squares[2] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) top.v[i] = lu.r_diagonal[w].at(column_of(i), row_of(i)) * lu.restore[16 * w + row_of(i)];
  top = with_opposite_signs(top, lu.signs[w]);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const bool below = column_of(i) > row_of(i);
    inverse.v[i] = below ? 0.f : factors.v[i];
    if (below) top.v[i] = -factors.v[i], squares[i >> 1 & 1] += factors.v[i] * factors.v[i];
  }
  write_tile(to + 16 * w * N, top);
  const Split weights = split(inverse);
#pragma unroll 2
  for (int i = w + 1; i < NT; ++i) {
    const Tile v = product(weights, load<RIGHT, TRANSPOSED>(lu.panel[w].below[i - w - 1]));
#pragma unroll
    for (int e = 0; e < 8; ++e) squares[e >> 1 & 1] += v.v[e] * v.v[e];
    write_tile(to + 16 * i * N, v);
  }
  float sum = 0.f;
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int j = g + 8 * h;
    const float square = 1.f + lane_sum<1, 4>(squares[h]), pivot = lu.r_diagonal[w].at(j, j);
    const float reciprocal = __shfl_sync(FULL, g & 1 ? factors.v[6 * h + 1] : factors.v[6 * h], g >> 1, 4);
    const float defect = square * fast_rcp(fabsf(reciprocal) * pivot) - 2.f;
    sum += pivot >= LEAST_PIVOT ? defect * defect : UNBOUNDED;
    if ((lane_id() & 3) == 0) tau[16 * w + j] = 2.f * fast_rcp(square);
  }
  return lane_sum<4, 32>(sum);
}

// Whether the error of the lane's column of panel w is within the residual limit. NaNs make it false.
DEVICE bool is_accurate(Memory &m, int w, float defect) {
  LuMemory &lu = m.lu;
  if (lane_id() == 0) lu.defect[w] = defect;
  m.signal(MEASURED, 0);
  m.await(MEASURED, 0);
  float norm = 0.f, defects = 1e-30f;
#pragma unroll
  for (int k = 0; k < NT; ++k) norm = fmaxf(norm, lu.norm[k]), defects += k <= w ? lu.defect[k] : 0.f;
  const int column = 16 * w + (lane_id() & 15);
  const float relative = LEAST_ERROR + DEFECT_WEIGHT * defects * fast_rsqrt(defects);
  return defects < 1e-5f && lu.rounding[column] + relative * lu.length[column] < fminf(ERROR_LIMIT * norm, 1e30f);
}

// Returns false in some thread of the LU block if the matrix must be factored again.
DEVICE bool pipeline(Memory &m, bool is_lu, const float *in, float *out, float *tau) {
  const int warp = __shfl_sync(FULL, threadIdx.x >> 5, 0);
  // Warp 0 takes the diagonal tiles. It shares its scheduler with workers 0 and 1, which finish first.
  const int w = warp % 4 == 0 ? warp / 4 - 1 : warp - warp / 4 + 1;
  if (w >= NT - EVENTS && lane_id() < NT) m.set_up(Event(NT - 1 - w), lane_id());
  __syncwarp();
  cluster_arrive();

  // The cluster's second barrier keeps the Cholesky block alive until all that it has sent has arrived.
  bool accurate = true;
  if (warp == 0) {
    cluster_wait();
    if (is_lu) {
      const Tile last = lu_diagonals(m);
      cluster_arrive();
      factor_last_tile(m.lu, last, out, tau);
    } else {
      cholesky_diagonals(m);
      cluster_arrive();
    }
  } else {
    Input input;
    if (w >= EARLY) cluster_wait();  // gives the first columns a head start
    input.fetch(in + 16 * w);
    input.stage(is_lu ? m.lu.panel[w].columns : m.cholesky.columns[w]);
    if (w < EARLY) cluster_wait();
    cluster_arrive();
    if (is_lu) {
      float *to = out + column_of(0) * N + 16 * w + row_of(0);
      input.measure(m.lu, w);
      lu_worker(m, w, to);
      accurate = is_accurate(m, w, w < PANELS ? write_reflectors(m, w, to, tau) : 0.f);
    } else {
      cholesky_worker(m, w);
    }
  }
  cluster_wait();
  return accurate;
}

extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(WARPS * 32, 1)
pipeline_qr(const float *__restrict__ in, float *__restrict__ out, float *__restrict__ taus) {
  extern __shared__ __align__(128) char shared[];
  const size_t matrix = blockIdx.x / 2, first = matrix * N * N;
  const bool accurate = pipeline(*(Memory *)shared, blockIdx.x % 2 == LU_RANK, in + first, out + first, taus + matrix * N);
  if (!__syncthreads_and(accurate)) relay(in, out, taus, matrix, shared, nullptr, nullptr);
}
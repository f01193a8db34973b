// The serial part of a panel: Householder steps that see only two 64×64 matrices.
//
// A reflection keeps inner products, so the Gram matrix G of the panel and its top square determine
// every reflector: row j of R is row j of G over β, and G then loses that row's outer product. No step
// needs a reduction. The tall part follows later, as the product of the panel with a matrix M.
//
// M costs no room: its row j begins as the top square's row j is used up, and takes its place. Nor does
// T: a finished column carries on as τ·v, and what later steps take from it is its row of T.
//
// An error δ in G reaches VᵀV as MᵀδM. So M is watched, and the chain stops before a step in which it
// has grown too much. The caller then forms G afresh. The first step never stops.
//
// Steps go four at a time. Warpgroup 1 keeps both matrices in accumulators and applies rank-4 updates.
// Warpgroup 0 solves: every thread factors the 4×4 pivot block for itself, which is quicker than any
// shuffle, and carries one column or one row along.

// How far a squared entry of M may exceed its pivot. This only predicts what panel.cuh will accept: less
// means more rounds, and more means that whole rounds are thrown away.
constexpr float GROWTH = 12;  // tune: 5, 8, 12

struct Span {
  int begin, end;  // the columns to factor; `end` falls if the chain stops
  int first;       // of the current four

  DEVICE Span(int begin, int end) : begin(begin), end(end), first(begin & ~7) {}
  // The accumulators rotate by eight rows at a time, so that the pivot rows are always in the same registers.
  DEVICE int rotated(int index) const { return (index - (first & ~7)) & 63; }
};

// High and low of four values. Against two such vectors, one mma's k = 16 gives all four partial products.
DEVICE uint4 split_four(const float (&v)[4]) {
  const u32 a = pack_halves(v[0], v[1]), b = pack_halves(v[2], v[3]);
  return make_uint4(a, remainder_of(v[0], v[1], a), b, remainder_of(v[2], v[3], b));
}

struct Updater {
  Shared& s;
  const Place& at;
  Span span;
  const int column;    // and column + 8
  Fragment gram, top;  // -G, and the top square or M; m is the column

  DEVICE Updater(Shared& s, const Place& at, Span span)
      : s(s), at(at), span(span), column((at.thread >> 1 & 48) + (at.lane >> 2)) {}

  DEVICE int row(int element) const {
    return ((span.first + 8 * (element >> 2)) & 56) + at.row + (element & 1);
  }

  DEVICE void load() {
    UNROLL
    for (int i = 0; i < 32; i++) {
      const int r = row(i), c = column + 8 * side(i);
      const float both = s.square[0].values[r][c] + s.square[0].values[c][r];
      gram[i] = both * (-0.5f * s.inverse_norm[c]) * s.inverse_norm[r];
      top[i] = s.square[1].values[r][c] * s.inverse_norm[c];
    }
  }

  template <int HALF>
  DEVICE void hand_over() {
    const bool has_rows = at.row >> 2 == HALF;
    UNROLL
    for (int h = 0; h < 2; h++) {
      const int c = column + 8 * h;
      if (has_rows) {
        ((float2*)&s.gram_rows[c])[at.lane & 1] = make_float2(gram[2 * h], gram[2 * h + 1]);
        ((float2*)&s.top_rows[c])[at.lane & 1] = make_float2(top[2 * h], top[2 * h + 1]);
        top[2 * h] = row(0) == c, top[2 * h + 1] = row(1) == c;
      }
    }
    if (((column ^ span.first) & 0x34) == 0) {  // one of this thread's two columns is a pivot
      UNROLL
      for (int i = 0; i < 8; i++)
        s.top_columns[column & 3][4 * i + (at.lane & 3)] =
            make_float4(top[4 * i], top[4 * i + 1], top[4 * i + 2], top[4 * i + 3]);
    }
    sync_threads(PIVOTS_READY, THREADS);
  }

  // The left operand repeats its vector along k; the right one has the highs and then the lows.
  DEVICE uint2 right_operand(const uint4* vectors, int block) const {
    return ((const uint2*)vectors)[16 * block + (at.lane >> 1)];
  }

  // Applies four steps. Returns whether more follow.
  template <int HALF>
  DEVICE bool advance() {
    const int left = (column & 48) + (at.lane & 15);
    const uint4* r = s.r_vectors[HALF];
    u32 r_left[4], multipliers[4];
    uint2 next_r, pivots[8];
    ROLLED
    for (;;) {
      sync_threads(UPDATE_READY, THREADS);
      const int stop = s.stop;
      load_matrices(multipliers, &s.multipliers[left]);
      load_matrices(r_left, &r[span.rotated(left)]);
      next_r = right_operand(r, HALF);
      UNROLL
      for (int i = 0; i < 8; i++) pivots[i] = right_operand(s.column_vectors, (i + HALF) & 7);
      if (stop >= span.end) break;
      span.end = stop;
      if (span.end <= span.first) return false;
      sync_threads(PIVOTS_READY, THREADS);  // the same four again, with the unsafe ones left out
    }
    Fragment old_gram, old_top;
    UNROLL
    for (int i = 0; i < 32; i++) old_gram[i] = gram[i], old_top[i] = top[i];
    small_product(gram, old_gram + 4 * HALF, r_left, next_r);
    UNROLL
    for (int i = 0; i < 8; i++)
      small_product(top + 4 * i, old_top + 4 * ((i + HALF) & 7), multipliers, pivots[i]);
    span.first += 4;
    if (span.first >= span.end) return false;
    hand_over<1 - HALF>();
    // The rest of G is not needed yet, and is updated while the other warpgroup solves.
    UNROLL
    for (int i = 1; i < 8 - HALF; i++)
      small_product(gram + 4 * i, old_gram + 4 * (i + HALF), r_left, right_operand(r, i + HALF));
    return true;
  }

  DEVICE int run() {
    load();
    hand_over<0>();
    ROLLED
    while (advance<0>() && advance<1>()) {
    }
    if (span.begin == 0 && span.end == 64) return 64;
    // The solver wrote M's new columns. Earlier reflectors pass through; later columns take what was done.
    UNROLL
    for (int i = 0; i < 32; i++) {
      const int r = row(i), c = column + 8 * side(i);
      if (c < span.begin || c >= span.end)
        s.square[1].values[c][r] = c >= span.end && r < span.end ? top[i] : r == c;
    }
    return span.end;
  }
};

// Four steps on the pivot block. A column without a reflector leaves its top row to R as it is.
struct PivotBlock {
  float gram[4][4], top[4][4];  // [row][column], each as it was when its row or column became the pivot
  float r[4][4], multiplier[4][4];
  float inverse_beta[4], lead[4], inverse_lead[4], kept[4];

  DEVICE PivotBlock(const Shared& s, int first, u32 active, u32 live) {
    UNROLL
    for (int k = 0; k < 4; k++) {
      const float4 g = s.gram_rows[first + k], t = s.top_rows[first + k];
      gram[0][k] = -g.x, gram[1][k] = -g.y, gram[2][k] = -g.z, gram[3][k] = -g.w;
      top[0][k] = t.x, top[1][k] = t.y, top[2][k] = t.z, top[3][k] = t.w;
    }
    UNROLL
    for (int j = 0; j < 4; j++) {
      const bool reflects = live >> j & 1;
      kept[j] = (active & ~live) >> j & 1 ? 1.f : 0.f;
      // 1/√∞ and 1/∞ are the zeros that switch a step off.
      const float infinity = __int_as_float(0x7f800000);
      inverse_beta[j] = -copysignf(fast_rsqrt(reflects ? gram[j][j] : infinity), top[j][j]);
      lead[j] = top[j][j] - gram[j][j] * inverse_beta[j];
      inverse_lead[j] = fast_reciprocal(reflects ? lead[j] : infinity);
      UNROLL
      for (int k = j + 1; k < 4; k++) {
        r[j][k] = row_of_r(j, gram[j][k], top[j][k]);
        multiplier[j][k] = (top[j][k] - r[j][k]) * inverse_lead[j];
        UNROLL
        for (int i = j + 1; i <= k; i++) gram[i][k] -= r[j][i] * r[j][k];
        UNROLL
        for (int i = j + 1; i < 4; i++) top[i][k] -= top[i][j] * multiplier[j][k];
      }
    }
  }

  DEVICE float row_of_r(int j, float g, float t) const { return fmaf(g, inverse_beta[j], t * kept[j]); }
};

struct Solver {
  Shared& s;
  Span span;
  const int index;  // of this thread's column or row
  u64 active, live;

  DEVICE Solver(Shared& s, const Place& at, Span span) : s(s), span(span), index(at.thread & 63) {
    mark_columns();
  }

  DEVICE void mark_columns() {
    active = ~0ull << span.begin & ~0ull >> (64 - span.end);
    live = active & ~((u64)s.dead[1] << 32 | s.dead[0]);
  }

  DEVICE void advance() {
    const int stop = s.stop;
    if (stop < span.end)
      span.end = stop, mark_columns();
    else
      span.first += 4;
  }

  // Square 0 keeps each pivot row of the top square. G's column for τ·v is a multiple of G's pivot row
  // less that row, and the row is taken off only when its entries are due.
  DEVICE int carry_column(float norm) {
    const int c = index;
    float tau = 0.f, factor = norm, aligned = 0.f;
    ROLLED
    for (; span.first < span.end; advance()) {
      const int first = span.first;
      const u32 active_now = active >> first, live_now = live >> first;
      float4 due = make_float4(0.f, 0.f, 0.f, 0.f);
      if (c < first && live >> c & 1) due = *(float4*)&s.square[0].values[c][first];
      sync_threads(PIVOTS_READY, THREADS);
      const PivotBlock block(s, first, active_now, live_now);
      const float4 g = s.gram_rows[c], t = s.top_rows[c];
      float gram[4] = {-g.x - due.x, -g.y - due.y, -g.z - due.z, -g.w - due.w}, top[4] = {t.x, t.y, t.z, t.w};
      float r[4], removed[4], multiplier[4];
      UNROLL
      for (int j = 0; j < 4; j++) {
        const bool is_pivot = c == first + j && live_now >> j & 1;
        s.square[0].values[first + j][c] = top[j];
        r[j] = block.row_of_r(j, gram[j], top[j]);
        removed[j] = is_pivot ? r[j] - top[j] * block.inverse_beta[j] : r[j];
        multiplier[j] = is_pivot ? -1.f - block.inverse_beta[j] : (r[j] - top[j]) * block.inverse_lead[j];
        UNROLL
        for (int k = j + 1; k < 4; k++) {
          if (is_pivot) gram[k] -= block.top[j][k];
          gram[k] -= block.r[j][k] * removed[j];
          top[k] += block.top[k][j] * multiplier[j];
        }
      }
      s.r_vectors[first >> 2 & 1][span.rotated(c)] = split_four(removed);
      s.multipliers[c] = split_four(multiplier);
      sync_threads(UPDATE_READY, THREADS);
      UNROLL
      for (int j = 0; j < 4; j++) {
        if (active_now >> j & 1) s.triangles[first + j][c] = c < first + j ? r[j] - top[j] : r[j] * norm;
        if (active_now >> j & 1 && c < first + j) aligned += (r[j] - top[j]) * (r[j] - top[j]);
        if (c == first + j) tau = -block.lead[j] * block.inverse_beta[j], factor = block.inverse_lead[j];
      }
    }
    // The largest sum of squares in a row of T. Floats that are not negative sort as their bits do.
    const int most_aligned = __reduce_max_sync(ALL_LANES, __float_as_int(aligned));
    if (c % 32 == 0) s.aligned[c / 32] = __int_as_float(most_aligned);
    if (c >= span.begin) s.tau[c] = tau;
    s.output_factor[c] = c >= span.begin && c < span.end ? factor : norm;
    return span.end;
  }

  DEVICE int carry_row() {
    const int i = index;
    ROLLED
    for (; span.first < span.end; advance()) {
      const int first = span.first;
      const u32 active_now = active >> first, live_now = live >> first;
      const u32 watched = (live & ~(1ull << span.begin)) >> first;
      const int word = 2 * (span.rotated(i) & 62) + (first >> 2 & 2) + (i & 1);
      sync_threads(PIVOTS_READY, THREADS);
      const PivotBlock block(s, first, active_now, live_now);
      float x[4];
      UNROLL
      for (int j = 0; j < 4; j++) x[j] = ((const float*)s.top_columns[j])[word];
      int stop = 64;
      UNROLL
      for (int j = 0; j < 4; j++) {
        UNROLL
        for (int k = j + 1; k < 4; k++) x[k] -= x[j] * block.multiplier[j][k];
      }
      s.column_vectors[span.rotated(i)] = split_four(x);
      UNROLL
      for (int j = 3; j >= 0; j--)
        if (watched >> j & 1 && i <= first + j && x[j] * x[j] > GROWTH * block.gram[j][j]) stop = first + j;
      if (stop < 64) atomicMin(&s.stop, stop);
      UNROLL
      for (int j = 0; j < 4; j++)
        if (active_now >> j & 1) s.square[1].values[first + j][i] = i <= first + j ? x[j] : 0.f;
      sync_threads(UPDATE_READY, THREADS);
    }
    return span.end;
  }
};

// Takes, in square 0, a matrix whose symmetric part is G, and the top square in square 1.
// Leaves Mᵀ in square 1, and returns the first column that has no reflector yet.
DEVICE int run_chain(Shared& s, const Place& at, int begin, int end) {
  // The columns are scaled to unit norm. One of which only rounding noise is left gets no reflector.
  float norm = 0.f;
  if (at.warp < 2) {
    const int c = at.thread;
    const float squared = s.square[0].values[c][c];
    const bool dead = c >= begin && squared <= s.negligible[c];
    const float inverse = c < begin ? 1.f : dead ? 0.f : fast_rsqrt(squared);
    norm = c < begin ? 1.f : dead ? 0.f : fast_reciprocal(inverse);
    s.inverse_norm[c] = inverse;
    const u32 mask = __ballot_sync(ALL_LANES, dead);
    if (at.lane == 0) s.dead[at.warp] = mask;
    if (c == 0) s.stop = 64;
  }
  __syncthreads();
  const Span span(begin, end);
  if (at.group == 1) return Updater(s, at, span).run();
  Solver solver(s, at, span);
  return at.warp < 2 ? solver.carry_column(norm) : solver.carry_row();
}

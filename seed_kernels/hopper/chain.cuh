// The serial part of a panel: Householder steps that see only two 64×64 matrices.
//
// A reflection keeps inner products, so the Gram matrix G of the panel and its top square determine
// every reflector: row j of R is row j of G over β, and G then loses that row's outer product. The
// tall part follows later in one matrix product. A step costs one block barrier and no reduction.
//
// Downdating G loses digits when columns are nearly dependent. The loss is measured as it happens,
// by the entries of R⁻¹, and the chain stops before the first step that would lose too much. The
// caller then forms G afresh. The first step never stops, so the worst case is plain Householder QR.
//
// Four pairs of warps each keep one matrix, a vector to a thread. Every update writes its result one
// register lower, so the pivot is always register 0 and the loop need not be unrolled over steps.

enum Role {
  GRAM,          // thread c: column c of G
  TOP,           // thread c: column c of the top square
  COEFFICIENTS,  // thread i: how much of column i is in each updated column; one step behind
  GROWTH         // thread i: row i of R⁻¹, before the division by the diagonal
};

// Once column c is done, its two threads carry τ·v on as if it were one more column. Its multipliers
// in later steps are then row c of T, which therefore costs nothing.
template <Role ROLE>
struct Chain {
  Shared& s;
  const int c, begin, end;
  const float rows_left, tolerance;
  float x[64];
  float norm, head = 0.f, carried = 0.f;
  u64 dead;
  int j;
  bool stopped = false;

  DEVICE Chain(Shared& s, int c, int begin, int end, float rows_left, float tolerance)
      : s(s), c(c), begin(begin), end(end), rows_left(rows_left), tolerance(tolerance), j(begin) {}

  // Rows are published rotated, with the pivot first, so that every read is an aligned 16 bytes.
  DEVICE int rotated(int step) const { return (c - step) & 63; }
  DEVICE float* top_row(int step) const { return &s.square[0].values[step * PITCH]; }
  DEVICE float* coefficients(int column) const { return &s.square[1].values[column * PITCH]; }

  // Scales the columns to unit norm. A column of which only rounding noise is left gets no reflector.
  DEVICE void load() {
    const float squared = s.square[0].values[c * PITCH + c];
    const bool is_dead = c >= begin && squared <= s.negligible[c];
    const float inverse = c < begin ? 1.f : is_dead ? 0.f : fast_rsqrt(squared);
    norm = is_dead ? 0.f : fast_reciprocal(inverse);
    UNROLL for (int k = 0; k < 64; k++) {
      if (ROLE == GRAM || ROLE == TOP) x[k] = s.square[ROLE].values[((begin + k) & 63) * PITCH + c] * inverse;
      else x[k] = k == c - begin ? 1.f : 0.f;
    }
    if (ROLE == COEFFICIENTS) {
      s.inverse_norm[c] = s.shifted_inverse_norm[rotated(begin)] = inverse;
      s.multipliers[begin & 1][c] = 0.f;
    }
    if (ROLE == GROWTH) {
      const u32 mask = __ballot_sync(ALL_LANES, is_dead);
      if (c % 32 == 0) s.dead[c / 32] = mask;
    }
    sync_threads(1, THREADS);
    dead = (u64)s.dead[1] << 32 | s.dead[0];
    if (ROLE == GRAM) {
      UNROLL for (int k = 0; k < 64; k++) x[k] *= s.shifted_inverse_norm[k];
    }
    publish<64>(begin, 0.f);
    sync_threads(1, THREADS);
  }

  template <int LENGTH>
  DEVICE void publish(int step, float correction) {
    if (ROLE == GRAM) {
      head = x[0] - correction;
      s.gram_row[step & 1][rotated(step)] = head;
      const float inverse_root = fast_rsqrt(head);
      if (c == step) s.inverse_root[step & 1] = inverse_root;
    }
    if (ROLE == TOP) {
      if (step < 64) top_row(step)[rotated(step)] = x[0];
      if (c == step) {
        UNROLL for (int k = 0; k < LENGTH; k += 4)
          *(float4*)&s.top_column[step & 1][k] = make_float4(x[k], x[k + 1], x[k + 2], x[k + 3]);
      }
    }
  }

  // Returns the updated x[0], which the shift pushes out.
  template <int LENGTH>
  DEVICE float eliminate(const float* vector, float multiplier) {
    float first;
    UNROLL for (int k = 0; k < LENGTH; k += 4) {
      const float4 v = *(const float4*)&vector[k];
      (k ? x[k - 1] : first) = x[k] - v.x * multiplier;
      x[k] = x[k + 1] - v.y * multiplier;
      x[k + 1] = x[k + 2] - v.z * multiplier;
      x[k + 2] = x[k + 3] - v.w * multiplier;
    }
    return first;
  }

  // An error in a reflector over r rows can reach the residual's 1-norm √r-fold.
  DEVICE bool grew(float entry, float pivot) const {
    const float allowed = fminf(tolerance * fast_rsqrt(rows_left - j), 256.f);
    return entry * entry > allowed * pivot;
  }

  // Returns whether this thread finds the step unsafe.
  template <int LENGTH>
  DEVICE bool step() {
    const bool live = !(dead >> j & 1);
    const float* gram_row = s.gram_row[j & 1];
    const float pivot = gram_row[0], inverse_root = s.inverse_root[j & 1];
    if (ROLE == GRAM) {
      const float top = top_row(j)[rotated(j)], inverse = inverse_root * inverse_root;
      // The products with τ·v are a multiple of G's row less the top row. That is taken off when due.
      if (c == j && live) carried = 1.f;
      const float correction = carried ? top_row(c)[(j + 1 - c) & 63] : 0.f;
      const float multiplier = c == j ? 1.f - top * inverse : head * inverse;
      eliminate<LENGTH>(live ? gram_row : top_row(j), live ? multiplier : top);
      publish<LENGTH>(j + 1, correction);
    }
    if (ROLE == TOP) {
      const float alpha = top_row(j)[0], inverse_beta = -copysignf(inverse_root, alpha);
      const float lead = alpha - pivot * inverse_beta, inverse_lead = live ? fast_reciprocal(lead) : 0.f;
      const float r = live ? gram_row[rotated(j)] * inverse_beta : x[0], w = x[0] - r;
      const float multiplier = w * inverse_lead;
      eliminate<LENGTH>(s.top_column[j & 1], c == j && live ? 1.f + inverse_beta : multiplier);
      publish<LENGTH>(j + 1, 0.f);
      s.multipliers[~j & 1][rotated(j + 1)] = multiplier;
      s.triangles[j][c] = c < j ? -w : r * norm;
      if (c == j) head = live ? -lead * inverse_beta : 0.f, carried = inverse_lead;
    }
    if (ROLE == COEFFICIENTS) {
      coefficients(j)[c] = head = eliminate<LENGTH>(s.multipliers[j & 1], head);
      return live && j > begin && grew(head, pivot);
    }
    if (ROLE == GROWTH) {
      const float entry = x[0];
      eliminate<LENGTH>(live ? gram_row : top_row(j), live ? entry * inverse_root * inverse_root : 0.f);
      return live && j > begin && grew(entry, pivot);
    }
    return false;
  }

  // The vectors shorten as the chain goes on, and so does the code that updates them.
  template <int LENGTH>
  DEVICE void run() {
    _Pragma("unroll 1") while (!stopped && end - j > LENGTH - CHAIN_STRIDE) {
      stopped = sync_threads_or(1, THREADS, step<LENGTH>());
      j += !stopped;
    }
    if constexpr (LENGTH > CHAIN_STRIDE) run<LENGTH - CHAIN_STRIDE>();
  }

  // Returns the first column that has no reflector yet.
  DEVICE int factor() {
    load();
    run<64>();
    if (ROLE == TOP && c >= begin) {
      s.tau[c] = head;
      s.output_factor[c] = c < j ? carried : norm;
    }
    if (ROLE == COEFFICIENTS && stopped) {
      UNROLL for (int k = 0; k < 63; k++)
        if (j + 1 + k < end) coefficients(j + 1 + k)[c] = x[k];
    }
    return j;
  }
};

// Takes G in square 0 and the top square in square 1; leaves the coefficients in square 1.
DEVICE int run_chain(Shared& s, const Place& at, int begin, int end, int rows_left, int n) {
  const int c = at.thread & 63;
  const float tolerance = GROWTH_PER_ROW * n;
  switch (at.warp >> 1) {
    case GRAM: return Chain<GRAM>(s, c, begin, end, rows_left, tolerance).factor();
    case TOP: return Chain<TOP>(s, c, begin, end, rows_left, tolerance).factor();
    case COEFFICIENTS: return Chain<COEFFICIENTS>(s, c, begin, end, rows_left, tolerance).factor();
    default: return Chain<GROWTH>(s, c, begin, end, rows_left, tolerance).factor();
  }
}

// Finished panels on their way from one strip to the later ones, and their application.

enum Part { HIGH = 1, LOW = 0x100 };  // what a block adds to a panel's flag when it has written that part

// One matrix's part of the workspace. A panel is -Tᵀ and then each block's tiles of V, in the very
// layout of shared memory, so that a block fetches its part with one instruction to the copy engine.
struct Panels {
  Tile* store;
  int* flags;
  int tiles;

  static DEVICE int per_block(int tiles) { return (u32)(tiles + CLUSTER - 1) / CLUSTER; }
  static DEVICE int size(int tiles) { return 2 + 2 * CLUSTER * per_block(tiles); }
  DEVICE Tile* t(int panel) const { return store + panel * size(tiles); }
  DEVICE Tile* v(int panel, int rank, Part part) const {
    return t(panel) + 2 + (part == LOW ? CLUSTER + rank : rank) * per_block(tiles);
  }
};

// Warp 0 brings panels into shared memory, a step ahead of their use when they are ready in time.
// The high half of panel p goes to buffer p % 2, and its low half, if needed, to the other.
struct Feed {
  int high_ready = 0, low_ready = 0, requested = 0;

  // One look covers 32 panels, so a strip that is far behind the front seldom looks at all.
  DEVICE void look(const Place& at, const Panels& panels) {
    const int first = low_ready;
    const int flag = first + at.lane < panels.tiles ? load_acquire(panels.flags + first + at.lane) : 0;
    high_ready = first + __ffsll(~(u64)__ballot_sync(ALL_LANES, flag % LOW == CLUSTER)) - 1;
    low_ready = first + __ffsll(~(u64)__ballot_sync(ALL_LANES, flag == CLUSTER * (HIGH + LOW))) - 1;
    __syncwarp();
    fence_async_global();
  }

  DEVICE void request(Shared& s, const Place& at, const Panels& panels, int panel, Part part, bool wait) {
    if (at.warp != 0 || (part == HIGH && panel < requested)) return;
    const int& ready = part == HIGH ? high_ready : low_ready;
    if (panel >= ready) {
      int tries = 0;
      ROLLED
      do look(at, panels), check_patience(tries++);
      while (wait && panel >= ready);
      if (panel >= ready) return;
    }
    if (part == HIGH) requested = panel + 1;
    if (at.lane == 0) {
      const int buffer = (panel + (part == LOW)) & 1, first = at.local(panel);
      const u32 bytes = (at.local(panels.tiles) - first) * sizeof(Tile);
      u64* signal = &s.signals[LOADED + buffer];
      mbarrier_expect(signal, bytes + (part == HIGH ? sizeof(SplitTile) : 0));
      if (bytes) bulk_load(&s.operand[buffer][first], panels.v(panel, at.rank, part) + first, bytes, signal);
      if (part == HIGH) bulk_load(&s.square[buffer].t, panels.t(panel), sizeof(SplitTile), signal);
    }
    __syncwarp();
  }

  // Lets a copy that has turned out needless land, so that its buffer can be used again.
  DEVICE void drop(Shared& s, const Place& at, Phases& phases, int panel) {
    if (at.thread == 0) s.requested = requested;
    __syncthreads();
    if (s.requested > panel) phases.wait(s, LOADED + (panel & 1));
    __syncthreads();
    requested = min(requested, panel);
  }
};

DEVICE bool exceeds(const Halves& w, float2 bound) {
  u32 largest[2] = {w[0], w[1]};
  UNROLL
  for (int i = 2; i < 16; i++) largest[i & 1] = larger_halves(largest[i & 1], w[i]);
  const float2 a = unpack_halves(largest[0]), b = unpack_halves(largest[1]);
  return fmaxf(fabsf(a.x), fabsf(a.y)) > bound.x || fmaxf(fabsf(b.x), fabsf(b.y)) > bound.y;
}

// Nearly parallel reflectors make Vᵀx long, and T then cancels it but not its rounding.
DEVICE bool length_exceeds(const Halves& w, float2 bound) {
  float squares[2] = {};
  UNROLL
  for (int i = 0; i < 16; i++) {
    const float2 pair = unpack_halves(w[i]);
    squares[i & 1] += pair.x * pair.x + pair.y * pair.y;
  }
  UNROLL
  for (int h = 0; h < 2; h++) {
    squares[h] += __shfl_xor_sync(ALL_LANES, squares[h], 1);
    squares[h] += __shfl_xor_sync(ALL_LANES, squares[h], 2);
  }
  constexpr float LIMIT = COARSE_LENGTH / COARSE_PRODUCT * COARSE_LENGTH / COARSE_PRODUCT;
  return squares[0] > LIMIT * bound.x * bound.x || squares[1] > LIMIT * bound.y * bound.y;
}

// x ← (I - V·Tᵀ·Vᵀ)·x. Declines, with x unchanged, if one product in Vᵀx is above `bound`: the roundings
// of a few large terms do not average out, as the choice of precision assumed.
DEVICE bool apply_panel(Shared& s, const Place& at, Phases& phases, Strip& strip, int panel,
                        Precision precision, float2 bound) {
  const Tile *v = &s.operand[panel & 1][strip.first], *v_low = &s.operand[~panel & 1][strip.first];
  const SplitTile& t = s.square[panel & 1].t;
  Halves high, low;
  Fragment w;
  clear(w);
  if (precision == FULL) {
    FOR_ACTIVE (slot, strip) {
      split(strip.x[slot], high, low);
      split_product<false>(w, high, low, v[2 * slot], v_low[2 * slot]);
    }
  } else {
    FOR_ACTIVE (slot, strip) {
      round_to_halves(strip.x[slot], high);
      start_product<false>(w, high, v + 2 * slot);
      finish_products(w);
    }
  }
  bool too_large = false;
  if (precision == COARSE) {
    round_to_halves(w, high);
    sum_over_strip(s, at, phases, high);
    clear(w);
    start_product<false>(w, high, &t.high);
    too_large = length_exceeds(high, bound);
    finish_products(w);
  } else {
    sum_over_strip(s, at, phases, w);
    split(w, high, low);
    clear(w);
    split_product<false>(w, high, low, t.high, t.low);
  }
  round_to_halves(w, high);
  if (precision == FULL) {
    remainders(w, high, low);
    FOR_ACTIVE (slot, strip) split_product<true>(strip.x[slot], high, low, v[2 * slot], v_low[2 * slot]);
    return true;
  }
  if (__syncthreads_or(too_large || exceeds(high, bound))) return false;
  FOR_ACTIVE (slot, strip) {
    start_product<true>(strip.x[slot], high, v + 2 * slot);
    finish_products(strip.x[slot]);
  }
  return true;
}

// Applies one panel, and returns after a block barrier. `more` says whether another follows.
DEVICE void take_panel(Shared& s, const Place& at, Phases& phases, Feed& feed, const Panels& panels,
                       Strip& strip, int panel, bool more, const Verdict& verdict) {
  feed.request(s, at, panels, panel, HIGH, true);
  Precision precision = verdict.precision;
  if (precision != FULL && more) feed.request(s, at, panels, panel + 1, HIGH, false);
  phases.wait(s, LOADED + (panel & 1));
  ROLLED
  for (;;) {
    if (precision == FULL) {
      feed.request(s, at, panels, panel, LOW, true);
      phases.wait(s, LOADED + (~panel & 1));
    }
    if (apply_panel(s, at.afresh(), phases, strip, panel, precision, verdict.bound)) break;
    feed.drop(s, at, phases, panel + 1);
    precision = FULL;
  }
  __syncthreads();
}

DEVICE void publish_v(const Place& at, const Panels& panels, const Strip& strip, int panel, Part part) {
  Tile* v = panels.v(panel, at.rank, part) + strip.first;
  FOR_ACTIVE (slot, strip) {
    Halves high, low;
    split(strip.x[slot], high, low);
    store_global(at, part == HIGH ? high : low, v[2 * slot]);
  }
}

// T falls to the warpgroup that has just run out of a tile.
DEVICE void publish_t(const Shared& s, const Place& at, const Panels& panels, int panel) {
  if (at.group * CLUSTER + at.rank != (panel + WARPGROUPS - 1) % WARPGROUPS) return;
  const float2 tau = *(const float2*)&s.tau[at.column];
  const ByColumn rows[2] = {{s.triangles[at.column], at}, {s.triangles[at.column + 1], at}};
  Fragment t;
  UNROLL
  for (int e = 0; e < 32; e++) {
    const int j = at.column + side(e), i = at.n_column(e);
    t[e] = i < j ? -rows[side(e)][e] : i > j ? 0.f : side(e) ? -tau.y : -tau.x;
  }
  Halves high, low;
  split(t, high, low);
  store_global(at, high, panels.t(panel)[0]), store_global(at, low, panels.t(panel)[1]);
}

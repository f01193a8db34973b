// Finished panels on their way from one strip to the later ones, and their application.

// One matrix's part of the workspace. A panel has `tiles` tiles of V and then -Tᵀ, in the very layout
// that wgmma reads, so that a tile moves with one instruction to the copy engine.
struct Panels {
  SplitTile* store;
  int* arrivals;  // per panel: how many blocks of its cluster have written their part
  int tiles;

  DEVICE SplitTile& v(int panel, int tile) const { return store[panel * (tiles + 1) + tile]; }
  DEVICE SplitTile& t(int panel) const { return v(panel, tiles); }
};

// Warp 0 brings panels into shared memory, a step ahead of their use when they are ready in time.
struct Feed {
  int ready = 0, requested = 0;

  // One look covers 32 panels, so a strip that is far behind the front seldom looks at all.
  DEVICE bool has(const Place& at, const Panels& panels, int panel) {
    if (panel < ready) return true;
    const int mine = ready + at.lane;
    const bool done = mine < panels.tiles && load_acquire(panels.arrivals + mine) == CLUSTER;
    ready += __ffsll(~(u64)__ballot_sync(ALL_LANES, done)) - 1;
    __syncwarp();
    fence_async_global();
    return panel < ready;
  }

  DEVICE void copy(Shared& s, const Place& at, const Panels& panels, int panel, int buffer, bool low) {
    const int group = at.lane & 1, slot = at.lane >> 1, tile = at.tile_of(group, slot);
    const bool mine = slot < SLOTS && tile >= panel && tile < panels.tiles;
    const int count = __popc(__ballot_sync(ALL_LANES, mine)) + (low ? 0 : 2);
    if (at.lane == 0) mbarrier_expect(&s.loaded[buffer], count * sizeof(Tile));
    __syncwarp();
    if (mine) {
      const SplitTile& v = panels.v(panel, tile);
      bulk_load(&s.operand[buffer][group][slot], low ? &v.low : &v.high, sizeof(Tile), &s.loaded[buffer]);
    }
    if (at.lane == 31 && !low) bulk_load(&s.square[buffer].t, &panels.t(panel), sizeof(SplitTile), &s.loaded[buffer]);
    __syncwarp();
  }

  DEVICE void request(Shared& s, const Place& at, const Panels& panels, int panel, int buffer, bool wait) {
    if (at.warp != 0 || panel < requested) return;
    if (!has(at, panels, panel)) {
      if (!wait) return;
      const long long since = clock64();
      while (!has(at, panels, panel)) check_patience(since);
    }
    copy(s, at, panels, panel, buffer, false);
    requested = panel + 1;
  }
};

// x ← (I - V·Tᵀ·Vᵀ)·x. Unless `precise`, the two tall products take 11-bit operands.
DEVICE void apply_panel(Shared& s, const Place& at, Phases& phases, Strip& x, int panel, int tiles, int buffer,
                        bool precise) {
  const Tile *v = s.operand[buffer][at.group], *v_low = s.operand[1][at.group];
  u32 high[16], low[16];
  Fragment w;
  clear(w);
  UNROLL for (int slot = 0; slot < SLOTS; slot++) {
    if (at.tile(slot) < panel || at.tile(slot) >= tiles) continue;
    if (precise) {
      split(x[slot], high, low);
      split_product<false>(w, high, low, v[slot], v_low[slot]);
    } else {
      round_to_halves(x[slot], high);
      start_product<false>(w, high, v + slot);
      finish_products(w);
    }
  }
  MARK(10);
  sum_over_strip(s, at, phases, w);
  MARK(11);
  split(w, high, low);
  clear(w);
  split_product<false>(w, high, low, s.square[buffer].t.high, s.square[buffer].t.low);
  if (precise) split(w, high, low);
  else round_to_halves(w, high);
  MARK(12);
  UNROLL for (int slot = 0; slot < SLOTS; slot++) {
    if (at.tile(slot) < panel || at.tile(slot) >= tiles) continue;
    if (precise) {
      split_product<true>(x[slot], high, low, v[slot], v_low[slot]);
    } else {
      start_product<true>(x[slot], high, v + slot);
      finish_products(x[slot]);
    }
  }
}

// Hands the strip's V and T to the later strips.
DEVICE void publish_panel(Shared& s, const Place& at, const Panels& panels, const Strip& x, int panel) {
  UNROLL for (int slot = 0; slot < SLOTS; slot++) {
    if (at.tile(slot) < panel || at.tile(slot) >= panels.tiles) continue;
    store_split(at, x[slot], s.operand[0][at.group][slot], s.operand[1][at.group][slot]);
  }
  // T falls to the warpgroup that has just run out of a tile.
  const bool writes_t = at.rank == (panel + CLUSTER - 1) % CLUSTER;
  if (writes_t && at.group == (panel + WARPGROUPS - 1) % WARPGROUPS / CLUSTER) {
    Fragment t;
    UNROLL for (int e = 0; e < 32; e++) {
      const int j = at.column + side(e), i = at.n_column(e);
      t[e] = i < j ? -s.triangles[j][i] : i == j ? -s.tau[j] : 0.f;
    }
    store_split(at, t, s.square[0].t.high, s.square[0].t.low);
  }
  fence_async_shared();
  __syncthreads();
  if (at.warp != 0) return;
  const int low = at.lane & 1, group = at.lane >> 1 & 1, slot = at.lane >> 2, tile = at.tile_of(group, slot);
  if (slot < SLOTS && tile >= panel && tile < panels.tiles) {
    SplitTile& v = panels.v(panel, tile);
    bulk_store(low ? &v.low : &v.high, &s.operand[low][group][slot], sizeof(Tile));
  }
  if (at.lane == 31 && writes_t) bulk_store(&panels.t(panel), &s.square[0].t, sizeof(SplitTile));
  finish_bulk_stores();
  fence_async_global();
  __syncwarp();
  if (at.lane == 0) increment_release(panels.arrivals + panel);
}

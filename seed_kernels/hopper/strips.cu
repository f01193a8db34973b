// Left-looking blocked QR in one launch, for 128 < n ≤ 512·CLUSTER.
//
// A cluster takes a strip of 64 columns, applies the panels to its left as they appear, factors the
// strip and publishes it. A is read once and H written once. Strips are handed out from left to right,
// so a strip only ever waits for one that is already running, and spare SMs work ahead unasked.

#include "ptx.cuh"
#ifndef MARK
#define MARK(phase)
#endif
#include "tiles.cuh"
#include "chain.cuh"
#include "norms.cuh"
#include "panel.cuh"
#include "reflectors.cuh"

struct Job {
  int matrix, strip;

  // Matrices go in groups, so that a panel is still in L2 when the next strip wants it.
  DEVICE Job(int ticket, int batch, int tiles, int group_size) {
    const int first = ticket / (group_size * tiles) * group_size, size = min(group_size, batch - first);
    const int within = ticket - first * tiles;
    strip = within / size;
    matrix = first + within % size;
  }
  DEVICE long long offset(int n) const { return (long long)matrix * n * n + 64 * strip; }
};

// `corner` points to this thread's first element of the tile, and `rows` and `columns` count from it.
DEVICE void read_tile(Fragment& x, const float* corner, int n, int rows, int columns) {
  UNROLL for (int i = 0; i < 32; i++) {
    if (side(i)) continue;
    const int row = 8 * (i >> 2) + (i & 1);
    float2 pair = make_float2(0.f, 0.f);
    if (row < rows && columns > 0) {
      if (PAIRED) pair = __ldcs((const float2*)(corner + row * n));
      else pair = make_float2(corner[row * n], columns > 1 ? corner[row * n + 1] : 0.f);
    }
    x[i] = pair.x, x[i + 2] = pair.y;
  }
}

DEVICE void write_tile(const Fragment& x, float* corner, int n, int rows, int columns) {
  UNROLL for (int i = 0; i < 32; i++) {
    const int row = 8 * (i >> 2) + (i & 1);
    if (side(i) || row >= rows || columns <= 0) continue;
    if (PAIRED) {
      __stcs((float2*)(corner + row * n), make_float2(x[i], x[i + 2]));
    } else {
      corner[row * n] = x[i];
      if (columns > 1) corner[row * n + 1] = x[i + 2];
    }
  }
}

// With one block to an SM nothing else hides the latency of device memory.
DEVICE void prefetch_strip(const Place& at, const float* a, const Job& job, int n) {
  const int column = 32 * (at.thread & 1);
  if (64 * job.strip + column >= n) return;
  for (int row = at.rank * 128 + at.thread / 2; row < n; row += 128 * CLUSTER)
    prefetch_to_l2(a + job.offset(n) + row * n + column);
}

// `counters` starts as zeros: two words for the tickets, then per matrix two of norms and one per strip.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
#if CLUSTER > 1
    __cluster_dims__(CLUSTER, 1, 1)
#endif
    qr_strips(const float* __restrict__ a, float* __restrict__ h, float* __restrict__ tau, SplitTile* workspace,
              int* counters, int batch, int n, int group_size) {
  DYNAMIC_SHARED(memory);
  Shared& s = *(Shared*)memory;
  const Place at;
  Phases phases;
  const int tiles = (n + 63) / 64, clusters = gridDim.x / CLUSTER;
  if (at.thread == 0) {
    mbarrier_init(&s.loaded[0]), mbarrier_init(&s.loaded[1]);
    mbarrier_init(&s.scattered), mbarrier_init(&s.gathered);
  }
  sync_strip();
  MARK(-1);

  for (int ticket = blockIdx.x / CLUSTER; ticket < batch * tiles; ticket = s.next_strip) {
    const Job job(ticket, batch, tiles, group_size);
    const int strip = job.strip, columns = n - 64 * strip - at.column;
    const long long corner = job.offset(n) + at.row * n + at.column;
    int2* first_strip_norms = (int2*)counters + 1 + job.matrix;
    const Panels panels{workspace + (long long)job.matrix * (tiles - 1) * (tiles + 1),
                        counters + 2 + 2 * batch + job.matrix * tiles, tiles};
    Strip x;
    UNROLL for (int slot = 0; slot < SLOTS; slot++) {
      const int top = 64 * at.tile(slot);
      if (top < n) read_tile(x[slot], a + corner + top * n, n, n - top - at.row, columns);
      else clear(x[slot]);
    }
    Feed feed;
    if (strip > 0) feed.request(s, at, panels, 0, 0, false);
    share_norms(s, at, x);
    MARK(0);
    if (strip > 0) {
      feed.request(s, at, panels, 0, 0, true);
      if (at.thread == 0) s.first_strip_norms = __ldcg(first_strip_norms);
    }
    sync_strip();
    const Verdict verdict = judge_strip(s, at, x, strip, n, first_strip_norms);
    MARK(1);

    if (verdict.negligible) {
      phases.wait(&s.loaded[0], 0);
      __syncthreads();
      for (int i = at.thread; i < 64 * PITCH; i += THREADS) s.triangles[i / PITCH][i % PITCH] = 0.f;
      if (at.thread < 64) s.tau[at.thread] = 0.f;
      __syncthreads();
    }
    _Pragma("unroll 1") for (int panel = 0; panel < strip; panel++) {
      if (!verdict.negligible) {
        // High and low halves fill both buffers, so a precise strip cannot load ahead.
        const int buffer = verdict.precise ? 0 : panel & 1;
        feed.request(s, at, panels, panel, buffer, true);
        if (verdict.precise) {
          if (at.warp == 0) feed.copy(s, at, panels, panel, 1, true);
          phases.wait(&s.loaded[1], 1);
        } else if (panel + 1 < strip) {
          feed.request(s, at, panels, panel + 1, buffer ^ 1, false);
        }
        phases.wait(&s.loaded[buffer], buffer);
        MARK(2);
        apply_panel(s, at, phases, x, panel, tiles, buffer, verdict.precise);
        __syncthreads();
        MARK(13);
      }
      UNROLL for (int slot = 0; slot < SLOTS; slot++) {
        if (at.tile(slot) != panel) continue;
        scale_columns(x[slot], verdict.unit);
        write_tile(x[slot], h + corner + 64 * panel * n, n, 64, columns);
      }
      MARK(3);
    }

    if (ticket + clusters < batch * tiles) prefetch_strip(at, a, Job(ticket + clusters, batch, tiles, group_size), n);
    if (!verdict.negligible) factor_panel(s, at, phases, x, strip, tiles, n);
    int next;
    if (at.rank == 0 && at.thread == 32) next = clusters + atomicAdd(counters, 1);
    if (strip + 1 < tiles) publish_panel(s, at, panels, x, strip);
    MARK(8);

    UNROLL for (int slot = 0; slot < SLOTS; slot++) {
      const int top = 64 * at.tile(slot);
      if (at.tile(slot) < strip || top >= n) continue;
      if (at.tile(slot) == strip) {
        UNROLL for (int i = 0; i < 32; i++) {
          const int row = at.n(i), column = at.column + side(i);
          if (row <= column) x[slot][i] = s.triangles[row][column] * (side(i) ? verdict.unit.y : verdict.unit.x);
        }
      }
      write_tile(x[slot], h + corner + top * n, n, n - top - at.row, columns);
    }
    if (at.rank == 0 && at.thread < min(64, n - 64 * strip))
      tau[(long long)job.matrix * n + 64 * strip + at.thread] = s.tau[at.thread];
    if (at.rank == 0 && at.thread == 32) {
      if (CLUSTER == 1) s.next_strip = next;
      else for (int rank = 0; rank < CLUSTER; rank++) store_to_peer(&s.next_strip, rank, next);
    }
    fence_async_shared();
    sync_strip();
    MARK(9);
  }
}

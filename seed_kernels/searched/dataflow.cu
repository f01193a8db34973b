// Left-looking Householder QR as one persistent kernel. Its constants are explained in layout.cuh.
//
// A work item is 32 whole columns of one matrix. A block, or a cluster, loads them into mma accumulators, applies the
// reflectors of all earlier items as they appear, factors the rest in place, and publishes a record of V and -T in
// FP16. Items are drawn in an order in which each depends only on earlier ones.
#if __CUDA_ARCH__ >= 900
#include "apply.cuh"
#include "measure.cuh"
#include "panel.cuh"

__shared__ u32 peaks[ALL];
__shared__ int next_ticket;

// With -DCLOCKS, control[32 + 16 * block + phase] sums the cycles of each phase, in units of 16.
#ifdef CLOCKS
#define PHASE(i) { const u32 now = clock(); if (threadIdx.x == 0 && !at.rank) atomicAdd(control + 32 + 16 * block + i, (now - then) >> 4); then = now; }
#else
#define PHASE(i)
#endif

// order: 256 * matrix + block for each ticket, and then -1.
// control: the ticket counter; from 4096 on, a flag for each record, and lower bounds of the matrices' norms.
// keep: the first so many records of a matrix should stay in L2.
extern "C" __global__ void __launch_bounds__(THREADS, CTAS)
dataflow_qr(const float *__restrict__ input, float *__restrict__ output, float *__restrict__ taus, char *all_records, int *control,
            const int *__restrict__ order, Report *reports, int items, int keep, int epoch) {
  if (threadIdx.x < 24) barrier_init(shared_address(memory) + AT_BARRIERS + 8 * threadIdx.x);
  int item = order[blockIdx.x / CL];
  sync_item();
  u32 used = 0, round = 0;  // records consumed and cluster sums made, which give stages and parities
#ifdef CLOCKS
  u32 then = clock();
#endif

  while (item >= 0) {
    // The shuffles keep the compiler from hoisting addresses into spills, or working them out again at every use.
    const int lane = __shfl_xor_sync(~0u, threadIdx.x, 0) & 31, warp = __shfl_sync(~0u, threadIdx.x >> 5, 0);
    const Place at = {warp, lane, lane >> 2, lane & 3, (int)(blockIdx.x % CL), __shfl_sync(~0u, shared_address(memory), 0)};
    const u32 barrier = at.shared + AT_BARRIERS + 16 * warp;
    const int matrix = item >> 8, block = item & 255, series = matrix * CL + at.rank;
    const size_t corner = (size_t)matrix * N * N + block * W;
    const int offset = (tile_of(0, at) * 16 + 2 * at.t) * N + 4 * at.g;
    const bool in_matrix = has_column(block, 4 * at.g);
    float *out = opaque(output + corner + offset);
    char *record = all_records + ((size_t)series * NB + block) * RECORD;
    const char *tiles = opaque(all_records + (size_t)series * NB * RECORD + warp * WARP_BYTES);
    int *flags = control + 4096 + series * NB;
    float *bound = (float *)control + 4096 + items * CL + series;

    int ready = 0;  // leading records known to be there
    auto poll = [&] {
      const bool set = ready + lane < block && load_acquire(flags + ready + lane) == epoch;
      const int more = __clz(__brev(~__ballot_sync(~0u, set)));
      if (more) fence_bulk_copies();
      ready += more;
    };
    auto await = [&](int k) {
      _Pragma("unroll 1") for (int tries = 0; ready <= k; ++tries) {
        poll();
        if (tries > 1 << 22) __trap();
      }
    };
    auto fetch = [&](int k, u32 stage) {  // each warp fetches its own tiles, and the last one T too
      const u32 start = first_slot(k, at) * TILE_BYTES, bytes = WARP_BYTES + (warp == NW - 1 ? 4096 : 0) - start;
      __syncwarp();
      if (elected()) {
        barrier_expect(barrier + 8 * stage, bytes);
        if (bytes) bulk_copy(at.shared + stage * RECORD + warp * WARP_BYTES + start, tiles + (k * RECORD + start), bytes, barrier + 8 * stage, k < keep);
      }
      __syncwarp();
    };
    // The counter wraps to 0 with the call's last draw.
    const bool draws = threadIdx.x == THREADS - 1 && at.rank == 0;
    auto draw = [&] { return draws ? atomicInc((u32 *)control, items - 1) : 0; };
    auto announce = [&](u32 ticket) {
      if (draws) store_to_all(&next_ticket, (int)(gridDim.x / CL + ticket));
      sync_item();
      item = order[next_ticket];
    };

    Tile c[S];
    FOR(s, S) {
      const bool inside = in_matrix && (!PAD || s > 0 || tile_of(s, at) >= 0) && (!RAGGED || tile_of(s, at) < N / 16);
      FOR(r, 4) set_row(c[s], r, inside ? __ldcs((const float4 *)(input + corner + offset + (s * ALL * 16 + ROW(r)) * N)) : make_float4(0.f, 0.f, 0.f, 0.f));
    }
    float negligible = -1.f, droppable = 0.f;
    if (block) {
      await(0);
      if (DEFLATES) droppable = droppable_norm(reports + matrix);
      fetch(0, used & 1);
      // Columns with no entry above this are under a fifth of the residual limit, however Q turns them.
      negligible = __ldcg(bound) * 0x1p-21f;
    }
    float largest[4] = {};
    FOR(s, S) EACH_ENTRY largest[r] = fmaxf(largest[r], fabsf(AT(c[s], q, r)));
    u32 peak = __reduce_max_sync(~0u, __float_as_uint(fmaxf(fmaxf(largest[0], largest[1]), fmaxf(largest[2], largest[3]))));
    if (lane == 0) store_to_all(peaks + at.rank * NW + warp, peak);
    sync_item();
    peak = __reduce_max_sync(~0u, peaks[lane % ALL]);
    PHASE(0)

    // Ends the item without reflectors: an empty record, and zeros below the first `done` blocks of rows.
    auto retire = [&](int done) {
      const u32 ticket = draw();
      if (done < block) {  // a record is on its way
        barrier_wait(barrier + 8 * (used & 1), used >> 1 & 1);
        ++used;
      }
      if (block < NB - 1) {
        for (int i = first_slot(block, at) * TILE_BYTES / 16 + lane; i < WARP_BYTES / 16; i += 32)
          ((uint4 *)(record + warp * WARP_BYTES))[i] = make_uint4(0, 0, 0, 0);
        FOR(i, 256 / THREADS) ((uint4 *)(record + V_BYTES))[i * THREADS + threadIdx.x] = make_uint4(0, 0, 0, 0);
      }
      announce(ticket);
      if (threadIdx.x == 0) store_release(flags + block, epoch);
      FOR(s, S) if (in_matrix && tile_of(s, at) >= 2 * done && tile_of(s, at) < N / 16)
        FOR(r, 4) __stcs((float4 *)(out + (s * ALL * 16 + ROW(r)) * N), make_float4(0.f, 0.f, 0.f, 0.f));
      if (warp == 0 && at.rank == 0 && has_column(block, lane)) taus[matrix * N + block * W + lane] = 0.f;
    };
    if (__uint_as_float(peak) <= negligible) {
      retire(0);
      continue;
    }
    // With the largest entry between 64 and 128, every FP16 operand stays in range.
    const int exponent = min(max((int)(peak >> 23), 7), 254);
    const float shrink = __int_as_float((260 - exponent) << 23), restore = __int_as_float((exponent - 6) << 23);
    if (DEFLATES && threadIdx.x == 0) allowance = (droppable * shrink) * (droppable * shrink);  // read after a barrier of apply
    FOR(s, S) EACH_ENTRY AT(c[s], q, r) *= shrink;
    if (SPLIT < 2) measure_columns(c, reports + matrix, block, epoch, at);

    int spent_after = 0;
    _Pragma("unroll 1") for (int k = 0, next_test = 0; k < block; ++k) {
      if (ready == k + 1 && ready < block) poll();
      const bool ahead = ready > k + 1;
      if (ahead) fetch(k + 1, ~used & 1);
      barrier_wait(barrier + 8 * (used & 1), used >> 1 & 1);
      const bool hint = apply(c, at.shared + (used & 1) * RECORD, k, in_matrix, out, restore, round, at);
      ++used;
      if (!ahead && k + 1 < block) {
        PHASE(1)
        await(k + 1);
        fetch(k + 1, used & 1);
        PHASE(2)
      }
      if (hint && (k >= next_test || k + 1 == block)) {
        if (is_spent(c, k + 1, at)) {
          spent_after = k + 1;
          break;
        }
        next_test = 2 * k + 2;
      }
    }
    PHASE(1)
    if (spent_after) {
      if (warp == NW - 1) report_norms(reports + matrix, restore, epoch, at);
      retire(spent_after);
      continue;
    }

    const u32 ticket = draw();
    const int first = first_slot(block, at), body = first_slot(block + 1, at);
    const int top_rows = 16 * (tile_of(first, at) - 2 * block) + 2 * at.t;  // in the top block, if first < body
    {
      Square gram = {};
      FOR(s, S) if (s >= first) {
        u32 a[2][4], rest[2][4];
        heads(a, c[s]);
        add_gram(gram, a, a);
        if (SPLIT) rests(rest, c[s], a), add_gram(gram, a, rest), add_gram(gram, rest, a);
        if (s < body) FOR(r, 4) store_to_all((float4 *)(floats(AT_TOP) + (top_rows + ROW(r)) * PITCH + 4 * at.g), get_row(c[s], r));
      }
      collect_gram(floats(AT_HEAD), gram, round, at);
    }
    announce(ticket);
    if (SPLIT < 2 && warp == NW - 1 && at.rank == 0) report_norms(reports + matrix, restore, epoch, at);
    PHASE(3)
    const bool safe = block < NB - 1 && __syncthreads_and(factor_gram(at));
    PHASE(4)
    if (BUSY && item >= 0) {
      const float *next = input + (size_t)(item >> 8) * N * N + (item & 255) * W + (threadIdx.x >> 1) * N + (threadIdx.x & 1) * 16;
      FOR(i, 2 * N / THREADS) prefetch(next + i * (THREADS / 2) * N);
    }
    if (safe) {
      multiply_by_x(c, body, at);
      PHASE(5)
    } else {
      householder(c, block, body, at);
      PHASE(6)
    }

    if (block == 0 && threadIdx.x == 0) *bound = fabsf(floats(AT_HEAD)[0]) * restore;
    const float *head = floats(AT_HEAD) + top_rows * PITCH + 4 * at.g;
    {
      Tile top;
      Square gram = {};
      char *to = record + warp * WARP_BYTES + EXTRA * TILE_BYTES;
      if (first < body) {
        FOR(r, 4) set_row(top, r, *(const float4 *)(head + ROW(r) * PITCH));
        EACH_ENTRY {
          const int below = top_rows + ROW(r) - 4 * at.g - q;
          if (below <= 0) AT(top, q, r) = below == 0 && inverses[4 * at.g + q] != 0.f ? 1.f : 0.f;
        }
        publish_tile(top, to + first * TILE_BYTES, SPLIT, gram, at);
      }
      FOR(s, S) if (s >= body) publish_tile(c[s], to + s * TILE_BYTES, SPLIT == 2 || (SPLIT == 1 && s == first), gram, at);
      collect_gram(floats(AT_TOP), gram, round, at);
    }
    PHASE(7)
    if (NW == 4 || warp < 4) {
      sync_four_warps();
      const float tau = publish_triangle(record + V_BYTES, at);
      if (warp == 0 && at.rank == 0 && has_column(block, lane)) taus[matrix * N + block * W + lane] = tau;
    }
    __syncthreads();
    PHASE(8)
    if (threadIdx.x == THREADS - 1) store_release(flags + block, epoch);
    if (!BUSY) __syncthreads();  // the stores below would hold the flag up

    if (first < body && in_matrix && (!RAGGED || tile_of(first, at) < N / 16)) {
      Tile top;
      FOR(r, 4) set_row(top, r, *(const float4 *)(head + ROW(r) * PITCH));
      EACH_ENTRY {
        const float x = AT(top, q, r);
        AT(top, q, r) = top_rows + ROW(r) <= 4 * at.g + q ? x * restore : SPLIT ? x : unpack(pack(x, 0.f)).x;
      }
      FOR(r, 4) __stcs((float4 *)(out + (first * ALL * 16 + ROW(r)) * N), get_row(top, r));
    }
    FOR(s, S) if (s >= body && (!RAGGED || tile_of(s, at) < N / 16))
      FOR(r, 4) __stcs((float4 *)(out + (s * ALL * 16 + ROW(r)) * N), get_row(c[s], r));
    PHASE(9)
  }
  if (CL > 1) cluster_sync();
}
#endif

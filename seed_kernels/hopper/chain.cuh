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
// Warpgroup 0 solves for them. The two take turns, so each first hands over what the other is waiting for,
// and does the rest of its work during the other's turn. Every warp waits at every barrier, needed or not:
// racecheck loses track of a block once some warps have only arrived.

#pragma once

#include "tiles.cuh"

// How far a squared entry of M may exceed its pivot. This only predicts what panel.cuh will accept: less
// means more rounds, and more means that whole rounds are thrown away.
constexpr float GROWTH = 12;  // tune: 5, 8, 12

#define SWITCHED_OFF __int_as_float(0x7f800000)  // 1/√∞ and 1/∞ are the zeros of a step not taken

// Bits of a row's or a column's index: which eight it is in, which four of those, and which pair of all.
constexpr int EIGHT_ROWS = 56, HALF_OF_EIGHT = 4, PAIR_OF_ROWS = 62;

struct Span {
  int begin, end;  // the columns to factor; `end` falls if the chain stops
  int first;       // of the current four

  DEVICE Span(int begin, int end) : begin(begin), end(end), first(begin & ~7) {}
  // The accumulators rotate by eight rows at a time, so that the pivot rows are always in the same registers.
  DEVICE int rotated(int index) const { return (index - (first & ~7)) & 63; }

  // All threads call this if any has found a step unsafe. The same four are then taken again without it.
  DEVICE void cut_short(Shared& s, const Place& at, int unsafe_step = 64) {
    if (unsafe_step < 64) atomicMin(&s.stop, unsafe_step);
    sync_threads(WHOLE_CHAIN, THREADS);
    end = s.stop;
    if (at.thread >= end && at.thread < 64) s.switches[at.thread] = SWITCHED_OFF, s.kept[at.thread] = 0.f;
    sync_threads(WHOLE_CHAIN, THREADS);
  }
};

// High and low of four values. Against two such vectors, one mma's k = 16 gives all four partial products.
DEVICE uint4 split_four(const float (&v)[4]) {
  const u32 a = pack_halves(v[0], v[1]), b = pack_halves(v[2], v[3]);
  return make_uint4(a, remainder_of(v[0], v[1], a), b, remainder_of(v[2], v[3], b));
}

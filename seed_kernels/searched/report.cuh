// What dataflow.cu tells redo.cu about a matrix. Each value has the number of the call above it, so none needs clearing.
#pragma once
#include "ptx.cuh"

typedef unsigned long long u64;
struct Report {
  u64 sum, length;  // the largest 1-norm and 2-norm of a column, in a common unit
  u64 wide;         // stamped if there is an entry far from the diagonal
  u64 redone;       // columns that redo.cu has finished
};
DEVICE u64 stamped(int epoch, u32 value) { return (u64)epoch << 32 | value; }
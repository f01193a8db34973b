// The Hopper instructions that the kernels use. Every line of PTX is in this file.

#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define DYNAMIC_SHARED(name) extern __shared__ __align__(1024) unsigned char name[]

typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 ALL_LANES = 0xffffffffu;

// No wait is endless: after this many tries, several seconds, the kernel faults and the caller sees a CUDA
// error. A trap would be a second way out of every loop, which ptxas pays for with 5% of the speed.
DEVICE void check_patience(int tries) {
  if (tries >= 1 << 24) *(volatile int*)nullptr = 0;
}

// Read afresh at each use, or the compiler works out every address at the start and spills them.
DEVICE int thread_index() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index >= 0 && index < 256);
  return index;
}

// True in one lane. Under any other such test, ptxas wraps each order to the copy engine in a loop.
DEVICE bool is_elected() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// The same pointer, but ptxas no longer derives it from a slow special register wherever it is needed.
DEVICE void* pinned(void* shared) {
  return __cvta_shared_to_generic(__reduce_max_sync(ALL_LANES, shared_address(shared)));
}

// A copy that the optimiser cannot see through. It would route a shift of an array through a second array.
DEVICE float moved(float x) {
  float copy;
  asm volatile("mov.b32 %0, %1;" : "=f"(copy) : "f"(x));
  return copy;
}

// Zeros that the optimiser cannot see through. It would write them once for each way out of a loop.
DEVICE void clear(float (&x)[32]) {
  UNROLL
  for (int i = 0; i < 32; i += 2) asm volatile("mov.b64 {%0, %1}, 0;" : "=f"(x[i]), "=f"(x[i + 1]));
}

// One load, which the optimiser may neither split nor move.
DEVICE void read_four(const void* shared, float* v) {
  asm volatile("ld.volatile.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v[0]), "=f"(v[1]), "=f"(v[2]), "=f"(v[3])
               : "r"(shared_address(shared))
               : "memory");
}

DEVICE void write_four(float* shared, const float* v) {
  *(float4*)shared = make_float4(v[0], v[1], v[2], v[3]);
}

// ---- Arithmetic

DEVICE float fast_rsqrt(float x) {
  float y;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEVICE float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Rounds to nearest. Left to itself, a tensor core would truncate, and those errors all have one sign.
DEVICE u32 pack_halves(float first, float second) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

DEVICE float2 unpack_halves(u32 pair) {
  float2 v;
  asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
      : "=f"(v.x), "=f"(v.y)
      : "r"(pair));
  return v;
}

DEVICE u32 add_halves(u32 a, u32 b) {
  u32 sum;
  asm("add.rn.f16x2 %0, %1, %2;" : "=r"(sum) : "r"(a), "r"(b));
  return sum;
}

// Of each half, the larger magnitude; the signs mean nothing.
DEVICE u32 larger_halves(u32 a, u32 b) {
  u32 larger;
  asm("max.xorsign.abs.f16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
  return larger;
}

// ---- Barriers

DEVICE void sync_threads(int barrier, int count) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(count) : "memory");
}

// Returns whether any of the threads gave `vote`.
DEVICE bool sync_threads_or(int barrier, int count, bool vote) {
  u32 any;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p;}"
               : "=r"(any)
               : "r"(barrier), "r"(count), "r"((u32)vote)
               : "memory");
  return any;
}

// Relaxed: it only says that a buffer is free. A releasing one would wait for every store to global memory.
DEVICE void arrive_cluster() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
DEVICE void wait_cluster() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// For a kernel that is launched to overlap the one before it, ahead of its first access to memory.
// The next such kernel may then start in turn, which hides the gap between launches.
DEVICE void await_earlier_kernel() {
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
}

DEVICE void mbarrier_init(u64* barrier) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(
                   shared_address(barrier))
               : "memory");
}

DEVICE void mbarrier_expect(u64* barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(bytes)
               : "memory");
}

DEVICE bool mbarrier_try(u64* barrier, u32 parity) {
  u32 done;
  asm volatile(
      "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2, 1000; selp.u32 %0, 1, 0, p;}"
      : "=r"(done)
      : "r"(shared_address(barrier)), "r"(parity)
      : "memory");
  return done;
}

// ---- Shared memory of other blocks in the cluster

DEVICE u32 peer_address(const void* pointer, int rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

// Sends 16 bytes. They signal their own arrival, which spares the memory fence of a cluster barrier.
template <class Value>
DEVICE void send_to_peer(Value* target, u64* barrier, int rank, Value value) {
  static_assert(sizeof(Value) == 16, "one vector");
  uint4 v;
  memcpy(&v, &value, 16);
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
          peer_address(target, rank)),
      "r"(peer_address(barrier, rank)), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
      : "memory");
}

// Copies a buffer to the same place in another block.
DEVICE void copy_to_peer(void* buffer, u32 bytes, u64* barrier, int rank) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          peer_address(buffer, rank)),
      "r"(shared_address(buffer)), "r"(bytes), "r"(peer_address(barrier, rank))
      : "memory");
}

// ---- Global memory

DEVICE int load_acquire(const int* flag) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

DEVICE u64 load_acquire(const u64* word) {
  u64 value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

DEVICE void store_release(u64* word, u64 value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

DEVICE void add_release(int* flag, int amount) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(flag), "r"(amount) : "memory");
}

DEVICE u64 load_relaxed(const u64* word) {
  u64 value;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

DEVICE void store_relaxed(u64* word, u64 value) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

DEVICE void prefetch_to_l2(const void* pointer) { asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer)); }

// Orders ordinary accesses with those of the copy engine and the tensor cores.
DEVICE void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

DEVICE void bulk_load(void* target, const void* source, u32 bytes, u64* barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          shared_address(target)),
      "l"(source), "r"(bytes), "r"(shared_address(barrier))
      : "memory");
}

// The driver's description of a tensor and of the box in which it is read.
struct alignas(64) TensorMap {
  u64 words[16];
};

DEVICE void load_box(void* target, const TensorMap& map, int x, int y, int z, u64* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], "
      "[%5];" ::"r"(shared_address(target)),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(shared_address(barrier))
      : "memory");
}

// Copies one value to shared memory past the registers, or writes zero if not `inside`.
DEVICE void start_copy(float* target, const float* source, bool inside) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(target)), "l"(source),
               "r"(inside ? 4 : 0)
               : "memory");
}

DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// ---- Tensor cores. tiles.cuh describes the layouts.

DEVICE void store_matrices(void* row, u32 a, u32 b, u32 c, u32 d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
               "r"(a), "r"(b), "r"(c), "r"(d)
               : "memory");
}

DEVICE void load_matrices(u32* words, const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
}

// One warp's d = c + a·b, 16×8.
DEVICE void small_product(float* d, const float* c, const u32 (&a)[4], uint2 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%10, %11, %12, %13};"
      : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.x), "r"(b.y), "f"(c[0]), "f"(c[1]), "f"(c[2]),
        "f"(c[3]));
}

#define EIGHT(d, i)                                                                           \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), \
      "+f"(d[i + 6]), "+f"(d[i + 7])
#define SUMS(d) EIGHT(d, 0), EIGHT(d, 8), EIGHT(d, 16), EIGHT(d, 24)
#define FOUR(a, i) "r"(a[i]), "r"(a[i + 1]), "r"(a[i + 2]), "r"(a[i + 3])
#define WGMMA                                                                                       \
  "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, "    \
  "%10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, " \
  "%29, %30, %31}, "

// A descriptor holds an unswizzled operand's address and the strides between its 8×8 cores along k and
// along n, all in units of 16 bytes. It is built here, out of the optimiser's sight, which would
// otherwise keep a hundred of them in registers.
#define ADDRESS_FIELD "0x3fff"
#define NEXT_DESCRIPTOR(step) "add.u32 low, low, " step "; mov.b64 b, {low, %50};"

// Starts d[m][n] += Σ a[m][k]·b[n][k], or with b[k][n] if TRANSPOSED; all sides are 64.
template <bool TRANSPOSED>
DEVICE void start_product(float (&d)[32], const u32 (&a)[16], const void* b) {
  constexpr int K = TRANSPOSED ? 8 : 64, N = TRANSPOSED ? 64 : 8;
  asm volatile(
      "{.reg .b32 low; .reg .b64 b; shr.u32 low, %48, 4; and.b32 low, low, " ADDRESS_FIELD "; "
      "wgmma.fence.sync.aligned;" NEXT_DESCRIPTOR("%49") WGMMA
      "{%32, %33, %34, %35}, b, 1, 1, 1, %52;" NEXT_DESCRIPTOR("%51") WGMMA
      "{%36, %37, %38, %39}, b, 1, 1, 1, %52;" NEXT_DESCRIPTOR("%51") WGMMA
      "{%40, %41, %42, %43}, b, 1, 1, 1, %52;" NEXT_DESCRIPTOR("%51") WGMMA
      "{%44, %45, %46, %47}, b, 1, 1, 1, %52;}"
      : SUMS(d)
      : FOUR(a, 0), FOUR(a, 4), FOUR(a, 8), FOUR(a, 12), "r"(shared_address(b)), "n"(K << 16), "n"(N),
        "n"(2 * K), "n"((int)TRANSPOSED)
      : "memory");
}

DEVICE void finish_products(float (&d)[32]) {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" : SUMS(d) : : "memory");
}

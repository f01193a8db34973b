// The Hopper instructions that the kernels use. Every line of PTX is in this file.

#define DEVICE __device__ __forceinline__
#define DYNAMIC_SHARED(name) extern __shared__ __align__(128) unsigned char name[]

typedef unsigned int u32;
typedef unsigned long long u64;

// No wait is endless: after about ten seconds the kernel traps, and the caller sees a CUDA error.
constexpr long long PATIENCE_CYCLES = 20000000000LL;

DEVICE void check_patience(long long since) {
  if (clock64() - since > PATIENCE_CYCLES) __trap();
}

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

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

// Rounds to nearest. Left to itself, a tensor core would truncate, which triples the residual.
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

// ---- Barriers

DEVICE void sync_threads(int barrier, int count) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(count) : "memory");
}

// A named barrier, so warps may reach it from different loops.
DEVICE bool sync_threads_or(int barrier, int count, bool vote) {
  u32 any;
  asm volatile("{.reg .pred p, q; setp.ne.u32 p, %3, 0; barrier.red.or.pred q, %1, %2, p; selp.u32 %0, 1, 0, q;}"
               : "=r"(any)
               : "r"(barrier), "r"(count), "r"((u32)vote)
               : "memory");
  return any;
}

DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

DEVICE void mbarrier_init(u64* barrier) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(
                   shared_address(barrier))
               : "memory");
}

DEVICE void mbarrier_expect(u64* barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
               : "memory");
}

DEVICE bool mbarrier_try(u64* barrier, u32 parity) {
  u32 done;
  asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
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

DEVICE void store_to_peer(int* target, int rank, int value) {
  asm volatile("st.shared::cluster.s32 [%0], %1;" ::"r"(peer_address(target, rank)), "r"(value) : "memory");
}

DEVICE void store_to_peer(double2* target, int rank, double2 value) {
  asm volatile("st.shared::cluster.v2.f64 [%0], {%1, %2};" ::"r"(peer_address(target, rank)), "d"(value.x),
               "d"(value.y)
               : "memory");
}

// The data signals its own arrival, which spares the memory fence of a cluster barrier.
DEVICE void send_to_peer(float4* target, u64* barrier, int rank, float4 v) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
                   peer_address(target, rank)),
               "r"(peer_address(barrier, rank)), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w)
               : "memory");
}

// ---- Global memory

DEVICE int load_acquire(const int* flag) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

DEVICE void increment_release(int* flag) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(flag) : "memory");
}

DEVICE void prefetch_to_l2(const void* pointer) { asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer)); }

// Orders ordinary accesses with those of the copy engine and the tensor cores.
DEVICE void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

DEVICE void bulk_load(void* target, const void* source, u32 bytes, u64* barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(target)),
               "l"(source), "r"(bytes), "r"(shared_address(barrier))
               : "memory");
}

DEVICE void bulk_store(void* target, const void* source, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(target),
               "r"(shared_address(source)), "r"(bytes)
               : "memory");
}

DEVICE void finish_bulk_stores() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory");
}

// ---- Tensor cores. tiles.cuh describes the layouts.

DEVICE void store_matrices(void* row, u32 a, u32 b, u32 c, u32 d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
               "r"(a), "r"(b), "r"(c), "r"(d)
               : "memory");
}

#define EIGHT(d, i) \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define SUMS(d) EIGHT(d, 0), EIGHT(d, 8), EIGHT(d, 16), EIGHT(d, 24)
#define FOUR(a, i) "r"(a[i]), "r"(a[i + 1]), "r"(a[i + 2]), "r"(a[i + 3])
#define WGMMA                                                                                      \
  "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, "   \
  "%10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, " \
  "%29, %30, %31}, "

// An unswizzled operand: its address, and the strides between 8×8 cores along k and along n.
DEVICE u64 descriptor(const void* tile, u64 k_stride, u64 n_stride) {
  return (u64)((shared_address(tile) & 0x3ffff) >> 4) | (k_stride >> 4 << 16) | (n_stride >> 4 << 32);
}

// Starts d[m][n] += Σ a[m][k]·b[n][k], or with b[k][n] if TRANSPOSED; all sides are 64.
template <bool TRANSPOSED>
DEVICE void start_product(float (&d)[32], const u32 (&a)[16], const void* b) {
  const u64 first = TRANSPOSED ? descriptor(b, 128, 1024) : descriptor(b, 1024, 128);
  constexpr u64 step = TRANSPOSED ? 16 : 128;
  asm volatile("wgmma.fence.sync.aligned;"                       //
               WGMMA "{%32, %33, %34, %35}, %48, 1, 1, 1, %52;"  //
               WGMMA "{%36, %37, %38, %39}, %49, 1, 1, 1, %52;"  //
               WGMMA "{%40, %41, %42, %43}, %50, 1, 1, 1, %52;"  //
               WGMMA "{%44, %45, %46, %47}, %51, 1, 1, 1, %52;"
               : SUMS(d)
               : FOUR(a, 0), FOUR(a, 4), FOUR(a, 8), FOUR(a, 12), "l"(first), "l"(first + step),
                 "l"(first + 2 * step), "l"(first + 3 * step), "n"((int)TRANSPOSED)
               : "memory");
}

// Starts d[m][n] += Σ a[m][k]·b[n][k] with both operands in shared memory.
DEVICE void start_shared_product(float (&d)[32], const void* a, const void* b) {
  const u64 x = descriptor(a, 1024, 128), y = descriptor(b, 1024, 128);
  asm volatile("wgmma.fence.sync.aligned;"        //
               WGMMA "%32, %33, 1, 1, 1, 0, 0;"  //
               WGMMA "%34, %35, 1, 1, 1, 0, 0;"  //
               WGMMA "%36, %37, 1, 1, 1, 0, 0;"  //
               WGMMA "%38, %39, 1, 1, 1, 0, 0;"
               : SUMS(d)
               : "l"(x), "l"(y), "l"(x + 128), "l"(y + 128), "l"(x + 256), "l"(y + 256), "l"(x + 384), "l"(y + 384)
               : "memory");
}

DEVICE void finish_products(float (&d)[32]) {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" : SUMS(d) : : "memory");
}

// FP16 tiles, register fragments and the Hopper instructions that dataflow.cu uses.
//
// A tile X[m][k] is 128×128, stored as 8×8 cores of 128 bytes in the order [k / 8][m / 8]: wgmma's K-major
// layout without swizzle. Every product is X Yᵀ. Warp w accumulates rows 16w to 16w + 15, as eight 16×16
// blocks of eight floats. Float e of a block is at (g + 8 (e / 2 % 2), 2t + e % 2 + 8 (e / 4)).
// A fragment (uint4) is such a block in FP16.
#pragma once
#include <cuda_fp16.h>
#define DEV __device__ __forceinline__
typedef unsigned long long u64;
constexpr unsigned ALL = 0xffffffffu;
constexpr int TILE_BYTES = 32768;

DEV unsigned shared_address(const void *p) { return (unsigned)__cvta_generic_to_shared(p); }
DEV unsigned pack2(float low, float high) {
  unsigned both;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}
DEV float2 unpack2(unsigned both) { return __half22float2(*reinterpret_cast<__half2 *>(&both)); }
DEV uint4 pack(const float *x) {
  return make_uint4(pack2(x[0], x[1]), pack2(x[2], x[3]), pack2(x[4], x[5]), pack2(x[6], x[7]));
}
DEV void unpack(float *x, uint4 f) {
  float2 a = unpack2(f.x), b = unpack2(f.y), c = unpack2(f.z), d = unpack2(f.w);
  x[0] = a.x, x[1] = a.y, x[2] = b.x, x[3] = b.y, x[4] = c.x, x[5] = c.y, x[6] = d.x, x[7] = d.y;
}
DEV int row_of(int e, int lane) { return (lane >> 2) + 8 * (e >> 1 & 1); }
DEV int column_of(int e, int lane) { return 2 * (lane & 3) + (e & 1) + 8 * (e >> 2); }
DEV unsigned transpose8(unsigned x) {
  unsigned y;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(y) : "r"(x));
  return y;
}
DEV uint4 transpose(uint4 f) { return make_uint4(transpose8(f.x), transpose8(f.z), transpose8(f.y), transpose8(f.w)); }
DEV float reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
DEV float inverse_root(float x) {
  float y;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

DEV void mma8(float *d, const float *c, uint4 a, unsigned b0, unsigned b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%10,%11,%12,%13};"
      : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1), "f"(c[0]), "f"(c[1]), "f"(c[2]), "f"(c[3]));
}
// d = c + x yᵀ
DEV void multiply_add(float *d, const float *c, uint4 x, uint4 y) {
  mma8(d, c, x, y.x, y.z);
  mma8(d + 4, c + 4, x, y.y, y.w);
}
DEV uint4 multiply(uint4 x, uint4 y) {
  float zero[8] = {}, d[8];
  multiply_add(d, zero, x, y);
  return pack(d);
}
// c + x yᵀ, all in FP16
DEV uint4 multiply_add(uint4 c, uint4 x, uint4 y) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%3,%4,%5}, {%6,%7}, {%0,%1};"
      : "+r"(c.x), "+r"(c.y) : "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w), "r"(y.x), "r"(y.z));
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0,%1}, {%2,%3,%4,%5}, {%6,%7}, {%0,%1};"
      : "+r"(c.z), "+r"(c.w) : "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w), "r"(y.y), "r"(y.w));
  return c;
}

// Entry by entry, on pairs of FP16 numbers and on fragments.
DEV unsigned plus2(unsigned a, unsigned b) {
  asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
DEV unsigned times2(unsigned a, unsigned b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
DEV unsigned fma2(unsigned a, unsigned b, unsigned c) {
  asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}
DEV uint4 plus(uint4 a, uint4 b) { return make_uint4(plus2(a.x, b.x), plus2(a.y, b.y), plus2(a.z, b.z), plus2(a.w, b.w)); }
DEV uint4 times(uint4 a, uint4 b) { return make_uint4(times2(a.x, b.x), times2(a.y, b.y), times2(a.z, b.z), times2(a.w, b.w)); }
DEV uint4 times_plus(uint4 a, uint4 b, uint4 c) {
  return make_uint4(fma2(a.x, b.x, c.x), fma2(a.y, b.y, c.y), fma2(a.z, b.z, c.z), fma2(a.w, b.w, c.w));
}

DEV void store_fragment(unsigned *tile, int m_block, int k_block, int lane, uint4 f) {
  unsigned *p = tile + k_block * 1024 + m_block * 64 + lane;
  p[0] = f.x, p[32] = f.y, p[512] = f.z, p[544] = f.w;
}
// Block (w, q) of a tile in shared memory, or of its transpose.
template <bool TRANSPOSED> DEV uint4 load_fragment(unsigned tile, int w, int q, int lane) {
  uint4 f;
  const int m = 2 * w + (lane >> 3 & 1), k = 2 * q + (lane >> 4);
  tile += (lane & 7) * 16;
  if (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(f.x), "=r"(f.y), "=r"(f.z), "=r"(f.w) : "r"(tile + m * 2048 + k * 128) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(f.x), "=r"(f.y), "=r"(f.z), "=r"(f.w) : "r"(tile + k * 2048 + m * 128) : "memory");
  return f;
}

DEV void barrier_init(unsigned barrier, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}
DEV void barrier_arrive(unsigned barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
DEV void barrier_expect(unsigned barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
// Traps after several seconds.
DEV void barrier_wait(unsigned barrier, int parity) {
  asm volatile(
      "{\n.reg .pred p;\n.reg .u64 began, now;\n"
      "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n@p bra DONE;\n"
      "mov.u64 began, %%clock64;\n"
      "AGAIN:\nmbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n@p bra DONE;\n"
      "mov.u64 now, %%clock64;\nsub.u64 now, now, began;\nsetp.lt.u64 p, now, 10000000000;\n@p bra AGAIN;\n"
      "trap;\nDONE:\n}" ::"r"(barrier), "r"(parity) : "memory");
}
DEV void bulk_copy(unsigned to, const void *from, int bytes, unsigned barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}
DEV int load_acquire(const int *p) {
  int x;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(x) : "l"(p) : "memory");
  return x;
}

DEV u64 descriptor(unsigned address) { return (u64)((address & 0x3ffff) >> 4) | (u64)128 << 16 | (u64)8 << 32; }
DEV void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEV void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEV void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }
DEV void pin(float (&acc)[64]) {
#pragma unroll
  for (int i = 0; i < 64; i++) asm volatile("" : "+f"(acc[i])::"memory");
}
#define ACC8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define ACC64 ACC8(0), ACC8(8), ACC8(16), ACC8(24), ACC8(32), ACC8(40), ACC8(48), ACC8(56)
#define WGMMA                                                                                      \
  "{\n.reg .pred p;\nsetp.eq.u32 p, 0, 0;\nwgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 "   \
  "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,"        \
  "%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,"   \
  "%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}, "
template <int SIGN> DEV void wgmma(float (&d)[64], u64 x, u64 y) {
  asm volatile(WGMMA "%64, %65, p, %66, 1, 0, 0;\n}" : ACC64 : "l"(x), "l"(y), "n"(SIGN));
}
DEV void wgmma(float (&d)[64], uint4 x, u64 y) {
  asm volatile(WGMMA "{%64,%65,%66,%67}, %68, p, 1, 1, 0;\n}" : ACC64 : "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w), "l"(y));
}
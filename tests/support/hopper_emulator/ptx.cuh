// Stands in for the kernel's ptx.cuh on a CPU. Every copy and every product ends at once.

#pragma once

#include "threads.h"

#define DEVICE inline
#define UNROLL
#define ROLLED
#define DYNAMIC_SHARED(name) unsigned char* name = own_block().memory

constexpr u32 ALL_LANES = 0xffffffffu;

inline void check_patience(int) { give_way(); }
inline int thread_index() { return threadIdx.x; }
inline bool is_elected() { return __ballot_sync(ALL_LANES, true) && threadIdx.x % 32 == 0; }
inline void* pinned(void* shared) { return shared; }
inline float moved(float x) { return x; }
inline void clear(float (&x)[32]) { memset(x, 0, sizeof x); }
inline void read_four(const void* shared, float* v) { memcpy(v, shared, 16); }
inline void write_four(float* shared, const float* v) { memcpy(shared, v, 16); }

// ---- Arithmetic

typedef _Float16 Half;
struct Pair { Half x, y; };

inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0.f, x) : x; }
inline float fast_rsqrt(float x) { return 1.f / sqrtf(flushed(x)); }
inline float fast_reciprocal(float x) { return flushed(1.f / flushed(x)); }
inline u32 pack_halves(float first, float second) { return __builtin_bit_cast(u32, Pair{(Half)first, (Half)second}); }

inline float2 unpack_halves(u32 word) {
  const Pair pair = __builtin_bit_cast(Pair, word);
  return {pair.x, pair.y};
}

inline u32 add_halves(u32 a, u32 b) {
  const float2 p = unpack_halves(a), q = unpack_halves(b);
  return pack_halves(p.x + q.x, p.y + q.y);
}

inline u32 larger_halves(u32 a, u32 b) {
  const float2 p = unpack_halves(a), q = unpack_halves(b);
  return pack_halves(fmaxf(fabsf(p.x), fabsf(q.x)), fmaxf(fabsf(p.y), fabsf(q.y)));
}

// ---- Barriers

inline void sync_threads(int barrier, int count) { sync_threads_or(barrier, count, false); }
inline void arrive_cluster() { cluster.barrier.arrive(256 * CLUSTER); }
inline void wait_cluster() { give_way(&cluster.barrier, own_thread().cluster_round++); }

struct Mbarrier { int bytes; bool is_expected, parity; };

inline void count_bytes(u64* barrier, int bytes, bool expects = false) {
  Mbarrier& b = *(Mbarrier*)barrier;
  b.bytes += bytes, b.is_expected |= expects;
  if (b.is_expected && b.bytes == 0) b.is_expected = false, b.parity ^= 1;
}

inline void mbarrier_init(u64* barrier) { *barrier = 0; }
inline void mbarrier_expect(u64* barrier, u32 bytes) { count_bytes(barrier, bytes, true); }
inline bool mbarrier_try(u64* barrier, u32 parity) { return ((Mbarrier*)barrier)->parity != parity; }

// ---- Memory

inline void bulk_load(void* target, const void* source, u32 bytes, u64* barrier) {
  memmove(target, source, bytes), count_bytes(barrier, -bytes);
}

template <class Value>
Value* of_peer(Value* own, int rank) {
  return (Value*)(cluster.blocks[rank].memory + ((unsigned char*)own - own_block().memory));
}

template <class Value>
void send_to_peer(Value* target, u64* barrier, int rank, Value value) {
  bulk_load(of_peer(target, rank), &value, 16, of_peer(barrier, rank));
}

inline void copy_to_peer(void* buffer, u32 bytes, u64* barrier, int rank) {
  bulk_load(of_peer(buffer, rank), buffer, bytes, of_peer(barrier, rank));
}

template <class Word>
Word load_acquire(const Word* word) { return *word; }
inline u64 load_relaxed(const u64* word) { return *word; }
inline void store_release(u64* word, u64 value) { *word = value; }
inline void store_relaxed(u64* word, u64 value) { *word = value; }
inline void add_release(int* flag, int amount) { *flag += amount; }
inline void fence_async_shared() {}
inline void fence_async_global() {}
inline void start_copy(float* target, const float* source, bool inside) { *target = inside ? *source : 0.f; }
inline void finish_copies() {}

// Only the variants with ALIGNMENT = 1 are emulated, and they read no boxes.
struct TensorMap {};
inline void load_box(void*, const TensorMap&, int, int, int, u64*) { abort(); }

// ---- Tensor cores

extern "C" void add_sixteen(float* sums, const float* a, const float* b, int width);

template <bool STORES>
void move_matrices(u32* words, const void* row) {
  struct { u32 *words, *row; } own{words, (u32*)row};
  as_warp(own, [](auto lanes) {
    for (int i = 0; i < 32; i++)
      for (int matrix = 0; matrix < 4; matrix++) {
        u32 &held = lanes[i]->words[matrix], &stored = lanes[8 * matrix + i / 4]->row[i % 4];
        STORES ? stored = held : held = stored;
      }
  });
}

inline void store_matrices(void* row, u32 a, u32 b, u32 c, u32 d) {
  u32 words[] = {a, b, c, d};
  move_matrices<true>(words, row);
}

inline void load_matrices(u32* words, const void* row) { move_matrices<false>(words, row); }

struct Operands {
  float* d;
  const u32* a;
  uint2 b;
};

// A warp's 16 rows of d += a·b.
template <int K, int N>
void multiply(Operands** lanes, const float (&b)[K][N]) {
  for (int m = 0; m < 16; m++) {
    Operands** four = lanes + 4 * (m % 8);
    const auto sum = [&](int n) -> float& { return four[n / 2 % 4]->d[n / 8 * 4 + m / 8 * 2 + n % 2]; };
    float a[K], sums[N];
    for (int k = 0; k < K; k += 2) *(float2*)&a[k] = unpack_halves(four[k / 2 % 4]->a[k / 8 * 2 + m / 8]);
    for (int n = 0; n < N; n++) sums[n] = sum(n);
    for (int k = 0; k < K; k += 16) add_sixteen(sums, a + k, b[k], N);
    for (int n = 0; n < N; n++) sum(n) = sums[n];
  }
}

inline void small_product(float* d, const float* c, const u32 (&a)[4], uint2 b) {
  memmove(d, c, 16);
  Operands own{d, a, b};
  as_warp(own, [](Operands** lanes) {
    float b[16][8];
    for (int k = 0; k < 16; k += 2)
      for (int n = 0; n < 8; n++) {
        const uint2 words = lanes[4 * n + k / 2 % 4]->b;
        const float2 pair = unpack_halves(k < 8 ? words.x : words.y);
        b[k][n] = pair.x, b[k + 1][n] = pair.y;
      }
    multiply(lanes, b);
  });
}

template <bool TRANSPOSED>
void start_product(float (&d)[32], const u32 (&a)[16], const void* tile) {
  Operands own{d, a};
  as_warp(own, [&](Operands** lanes) {
    float b[64][64];
    for (int i = 0; i < 64; i++)
      for (int j = 0; j < 64; j++)
        (TRANSPOSED ? b[i][j] : b[j][i]) = ((const Half*)tile)[64 * (j / 8 * 8 + i / 8) + i % 8 * 8 + j % 8];
    multiply(lanes, b);
  });
}

inline void finish_products(float (&)[32]) {}

// What the kernels share. All images are dense and channels-last.
//
// Every kernel divides its work among threads by a fixed rule, and adds the threads' partial sums
// in a fixed order. The same inputs and thread count therefore always give the same bits.
#pragma once

#include <omp.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")

using Index = int64_t;

#ifdef __AVX512F__
constexpr Index kLanes = 16;
#else
constexpr Index kLanes = 8;
#endif

// One number for each of a group of `kLanes` channels.
typedef float Vector __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

struct BFloat16 {
  uint16_t bits;
};

inline float load(const float* from) { return *from; }

inline float load(const BFloat16* from) {
  uint32_t bits = uint32_t(from->bits) << 16;
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline void store(float* to, float value) { *to = value; }

// Rounds a float32 `value` with the given `bits` to the nearest bfloat16, and to the even one in a
// tie, as torch does. The arguments may be numbers or vectors.
template <class Value, class Bits>
INLINE Bits bfloat16_bits(Value value, Bits bits) {
  return (value == value ? bits + 0x7FFF + ((bits >> 16) & 1) : 0x7FC00000) >> 16;
}

inline void store(BFloat16* to, float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  to->bits = uint16_t(bfloat16_bits(value, bits));
}

// Calls `work` with a number of the activations' type, from which it takes the type.
template <class Work>
void with_type(bool bfloat16, Work work) {
  bfloat16 ? work(BFloat16{}) : work(float{});
}

// Calls `work(thread, begin, end)` once for each thread, with that thread's part of `count` items.
template <class Work>
void in_parallel(Index count, Index threads, Work work) {
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (Index thread = 0; thread < threads; ++thread)
    work(thread, count * thread / threads, count * (thread + 1) / threads);
}

// Asks for memory that a sequential pass will reach soon. The processor's own prefetching stops at
// every page boundary, which leaves much of a core's bandwidth unused.
template <class T>
inline void prefetch_ahead(const T* values, Index count, Index distance = 4096) {
  const char* bytes = reinterpret_cast<const char*>(values) + distance;
  for (Index at = 0; at < count * Index(sizeof(T)); at += 64) __builtin_prefetch(bytes + at, 0, 2);
}

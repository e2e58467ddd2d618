// What the kernels share. All images are dense and channels-last.
//
// Every kernel divides its work among threads by a fixed rule, and adds the threads' partial sums
// in a fixed order. The same inputs and thread count therefore always give the same bits.
#pragma once

#include <immintrin.h>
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

// Rounds to the nearest bfloat16, and to the even one in a tie, as torch does.
inline void store(BFloat16* to, float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  bits = value == value ? bits + 0x7FFF + ((bits >> 16) & 1) : 0x7FC00000;
  to->bits = uint16_t(bits >> 16);
}

// The same conversions for `kLanes` numbers at once.

typedef uint32_t VectorBits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t ShortBits __attribute__((vector_size(2 * kLanes), aligned(2), may_alias));

INLINE Vector load_vector(const float* from) { return *(const Vector*)from; }

INLINE Vector load_vector(const BFloat16* from) {
#ifdef __AVX512F__  // GCC's own conversion of a vector takes several instructions.
  const auto widened = _mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)from));
#else
  const auto widened = _mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)from));
#endif
  return (Vector)((VectorBits)widened << 16);
}

INLINE void store_vector(float* to, Vector values) { *(Vector*)to = values; }

INLINE void store_vector(BFloat16* to, Vector values) {
  VectorBits bits = (VectorBits)values;
  bits = values == values ? bits + 0x7FFF + ((bits >> 16) & 1) : 0x7FC00000;
  *(ShortBits*)to = __builtin_convertvector(bits >> 16, ShortBits);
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

// Loading and storing `kLanes` numbers at once, in float32 or bfloat16. This is apart from common.h
// because immintrin.h is slow to compile, and a user's first run waits for the compiler.
#pragma once

#include <immintrin.h>

#include "common.h"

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
  *(ShortBits*)to = __builtin_convertvector(bfloat16_bits(values, (VectorBits)values), ShortBits);
}

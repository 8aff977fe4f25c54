// Activations for the cheaper kernels of 4-bit codes and one token, where decoding is much of the work.
//
// Levels stay bytes, which spares the instructions that widen them to int16. Each activation is cut into a low and
// a high signed byte instead, and both are multiplied. A group's integer sum is that of `multiply_groups`, so the
// results have the same bits.
#pragma once

#include <immintrin.h>

#include <cstdint>

#include "cpu/kernels/fixed_point.h"

namespace octad::cpu::x86 {

/// For each line of codes four words: the low bytes for the columns in the low nibbles, those for the high nibbles, and
/// then the high bytes likewise.
OCTAD_INLINE void split_activations(const Word* words, int cols, Word (&limbs)[kChunkWords]) {
  using Pairs = uint16_t __attribute__((vector_size(2 * kLeastGroupCols)));
  static_assert(cpu_groups::shift_of(Coding::kUInt4, 4) == 8 && cpu_groups::shift_of(Coding::kUInt4, 1) == 16);
  static_assert(kernels::kLargestLimb + 128 <= INT16_MAX);
  const __m256i order =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 8, 2, 10, 4, 12, 6, 14, 1, 9, 3, 11, 5, 13, 7, 15));
  for (int word = 0; word < cols / 2; word += kLeastGroupCols / 2) {
    // A negative low byte borrows from the high one.
    const auto bytes = (kernels::load_as<Pairs>(words + word) + 128) ^ 128;
    kernels::store_as(limbs + word, _mm256_shuffle_epi8(reinterpret_cast<__m256i>(bytes), order));
  }
  kernels::keep_in_memory(limbs);
}

}  // namespace octad::cpu::x86

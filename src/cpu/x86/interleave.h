// `Kernels::interleave` for both x86 instruction sets. Two columns of a panel are 32 bytes, so it needs only AVX2.
#pragma once

#include <immintrin.h>

#include <cstdint>

#include "cpu/kernels.h"
#include "cpu/kernels/common.h"

namespace octad::cpu::x86 {

/// Transposes 8 by 8 words in each 128-bit half.
OCTAD_INLINE void transpose_words(__m256i (&a)[8]) {
  __m256i b[8];
  OCTAD_UNROLL
  for (int i = 0; i < 8; i += 2) {
    b[i] = _mm256_unpacklo_epi16(a[i], a[i + 1]);
    b[i + 1] = _mm256_unpackhi_epi16(a[i], a[i + 1]);
  }
  __m256i c[8];
  OCTAD_UNROLL
  for (int i = 0; i < 8; i += 2) {
    const int from = i / 4 * 4 + i % 4 / 2;
    c[i] = _mm256_unpacklo_epi32(b[from], b[from + 2]);
    c[i + 1] = _mm256_unpackhi_epi32(b[from], b[from + 2]);
  }
  OCTAD_UNROLL
  for (int i = 0; i < 8; i += 2) {
    a[i] = _mm256_unpacklo_epi64(c[i / 2], c[i / 2 + 4]);
    a[i + 1] = _mm256_unpackhi_epi64(c[i / 2], c[i / 2 + 4]);
  }
}

/// `V` only gives each instruction set an instance of its own.
template <class V>
bool interleave(const uint8_t* rows, int64_t row_stride, int cols, uint8_t* panel) {
  static_assert(kPanelRows == 16 && kInterleaveCols == sizeof(__m256i));
  // Rows a multiple of 4 KiB apart compete for one set of L1, so each cache line is read only once, into this copy.
  __m256i copy[kPanelRows][kBlockSize / sizeof(__m256i)];
  __m256i largest = _mm256_setzero_si256();
  for (int row = 0; row < kPanelRows; ++row) {
    OCTAD_UNROLL
    for (int i = 0; i < kBlockSize / kInterleaveCols; ++i) {
      if (i * kInterleaveCols >= cols) break;
      copy[row][i] = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(rows + row * row_stride) + i);
      largest = _mm256_max_epu8(largest, _mm256_add_epi8(copy[row][i], copy[row][i]));  // Doubling drops the sign.
    }
  }
  for (int col = 0; col < cols; col += 16) {
    __m256i words[8];
    OCTAD_UNROLL
    for (int row = 0; row < 8; ++row) {
      words[row] = _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(copy[row + 8]) + col / 16,
                                       reinterpret_cast<const __m128i*>(copy[row]) + col / 16);
    }
    transpose_words(words);
    OCTAD_UNROLL
    for (int pair = 0; pair < 8; ++pair) {
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(panel + col * kPanelRows) + pair, words[pair]);
    }
  }
  return _mm256_movemask_epi8(_mm256_cmpeq_epi8(largest, _mm256_set1_epi8(static_cast<char>(2 * kE4M3Nan)))) != 0;
}

}  // namespace octad::cpu::x86

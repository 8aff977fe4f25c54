// The vector type of AVX2 with FMA and F16C: 16 registers of 8 floats.
#pragma once

#include <immintrin.h>

#include <cstdint>

#include "formats/portable.h"

namespace octad::cpu::avx2 {

/// Arithmetic, shifts, comparisons and `?:` are the compiler's own vector operators. No address need be aligned.
struct Vector {
  static constexpr int kLanes = 8;
  using Floats = float __attribute__((vector_size(32)));
  using Bits = uint32_t __attribute__((vector_size(32)));
  using Words = uint16_t __attribute__((vector_size(32)));
  using Bytes = uint8_t __attribute__((vector_size(32)));

  static OCTAD_INLINE Floats broadcast(float value) { return _mm256_set1_ps(value); }
  static OCTAD_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  static OCTAD_INLINE Bits max(Bits a, Bits b) { return bits(_mm256_max_epu32(raw(a), raw(b))); }
  static OCTAD_INLINE Words max(Words a, Words b) { return a > b ? a : b; }
  static OCTAD_INLINE Bytes max(Bytes a, Bytes b) { return a > b ? a : b; }
  static OCTAD_INLINE Bits min(Bits a, Bits b) { return bits(_mm256_min_epu32(raw(a), raw(b))); }

  /// A NaN stays one.
  static OCTAD_INLINE Floats at_most(Floats a, Floats limit) { return _mm256_min_ps(limit, a); }

  /// Signed integers, from numbers below 2^31. They saturate at the other end.
  static OCTAD_INLINE Bits round(Floats a) { return bits(_mm256_cvtps_epi32(a)); }
  static OCTAD_INLINE Bits truncate(Floats a) { return bits(_mm256_cvttps_epi32(a)); }

  static OCTAD_INLINE Floats swap_neighbours(Floats a) { return _mm256_permute_ps(a, _MM_SHUFFLE(2, 3, 0, 1)); }

  /// Each byte, which is below 16, picks one of the table's.
  static OCTAD_INLINE Bits look_up(const uint8_t* table, Bits a) {
    return bits(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_half(table)), raw(a)));
  }

  /// `sum += a * b`, in place and in the order written. With the intrinsic, GCC spills from a tile of ten sums on.
  static OCTAD_INLINE void accumulate(Floats& sum, Floats a, Floats b) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  }

  static OCTAD_INLINE float reduce_add(Floats a) {
    __m128 rest = _mm_add_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps(a, 1));
    rest = _mm_add_ps(rest, _mm_movehl_ps(rest, rest));
    return _mm_cvtss_f32(_mm_add_ss(rest, _mm_movehdup_ps(rest)));
  }

  static OCTAD_INLINE uint32_t reduce_max(Bits a) {
    __m128i rest = _mm_max_epu32(_mm256_castsi256_si128(raw(a)), _mm256_extracti128_si256(raw(a), 1));
    rest = _mm_max_epu32(rest, _mm_shuffle_epi32(rest, _MM_SHUFFLE(1, 0, 3, 2)));
    return _mm_cvtsi128_si32(_mm_max_epu32(rest, _mm_shuffle_epi32(rest, _MM_SHUFFLE(2, 3, 0, 1))));
  }

  static OCTAD_INLINE Floats load(const float* from) { return _mm256_loadu_ps(from); }
  static OCTAD_INLINE Floats load_float16(const void* from) { return _mm256_cvtph_ps(load_half(from)); }
  static OCTAD_INLINE Bits load_uint16(const void* from) { return bits(_mm256_cvtepu16_epi32(load_half(from))); }
  static OCTAD_INLINE Bits load_uint8(const void* from) { return bits(_mm256_cvtepu8_epi32(_mm_loadu_si64(from))); }

  static OCTAD_INLINE Floats load_int8(const void* from) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
  }

  static OCTAD_INLINE void store(float* to, Floats a) { _mm256_storeu_ps(to, a); }

  static OCTAD_INLINE void store_float16(void* to, Floats a) {
    _mm_storeu_si128(static_cast<__m128i*>(to), _mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
  }

  /// Each lane fits in 16 bits.
  static OCTAD_INLINE void store_uint16(void* to, Bits a) {
    const __m128i words = _mm_packus_epi32(_mm256_castsi256_si128(raw(a)), _mm256_extracti128_si256(raw(a), 1));
    _mm_storeu_si128(static_cast<__m128i*>(to), words);
  }

  /// Signed integers as signed bytes, saturating, in an order that only `store_packed` knows.
  static OCTAD_INLINE Bytes pack(const Bits (&a)[4]) {
    return reinterpret_cast<Bytes>(
        _mm256_packs_epi16(_mm256_packs_epi32(raw(a[0]), raw(a[1])), _mm256_packs_epi32(raw(a[2]), raw(a[3]))));
  }

  static OCTAD_INLINE void store_packed(void* to, Bytes a) {
    // Packing works within 128-bit parts, so it leaves runs of four bytes out of order.
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    _mm256_storeu_si256(static_cast<__m256i*>(to), _mm256_permutevar8x32_epi32(reinterpret_cast<__m256i>(a), order));
  }

  /// Splits `4 * kLanes` codes into the even and the odd ones, each as the float16 that `stage_e4m3` describes.
  static OCTAD_INLINE void e4m3_to_float16(const uint8_t* codes, void* even, void* odd) {
    const __m256i pairs = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(codes));
    const __m256i mask = _mm256_set1_epi16(static_cast<int16_t>(0xbf80));
    const __m256i low_times_128 = _mm256_maddubs_epi16(_mm256_set1_epi16(128), pairs);
    _mm256_storeu_si256(static_cast<__m256i*>(even), _mm256_and_si256(low_times_128, mask));
    _mm256_storeu_si256(static_cast<__m256i*>(odd), _mm256_and_si256(_mm256_srai_epi16(pairs, 1), mask));
  }

 private:
  static OCTAD_INLINE __m256i raw(Bits a) { return reinterpret_cast<__m256i>(a); }
  static OCTAD_INLINE Bits bits(__m256i a) { return reinterpret_cast<Bits>(a); }
  static OCTAD_INLINE __m128i load_half(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }
};

}  // namespace octad::cpu::avx2

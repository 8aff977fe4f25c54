// The vector type of AVX-512 F, BW, DQ and VL: 32 registers of 16 floats. The AVX2 one documents the members.
#pragma once

// GCC 12 warns about the operands that its own AVX-512 intrinsics leave undefined on purpose.
#if defined(__GNUC__) && !defined(__clang__) && __GNUC__ == 12
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#include <immintrin.h>

#include <cstdint>

#include "formats/portable.h"

namespace octad::cpu::avx512 {

struct Vector {
  static constexpr int kLanes = 16;
  using Floats = float __attribute__((vector_size(64)));
  using Bits = uint32_t __attribute__((vector_size(64)));
  using Words = uint16_t __attribute__((vector_size(64)));
  using Bytes = uint8_t __attribute__((vector_size(64)));

  static OCTAD_INLINE Floats broadcast(float value) { return _mm512_set1_ps(value); }
  static OCTAD_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  static OCTAD_INLINE Bits max(Bits a, Bits b) { return bits(_mm512_max_epu32(raw(a), raw(b))); }
  static OCTAD_INLINE Words max(Words a, Words b) { return a > b ? a : b; }
  static OCTAD_INLINE Bytes max(Bytes a, Bytes b) { return a > b ? a : b; }
  static OCTAD_INLINE Bits min(Bits a, Bits b) { return bits(_mm512_min_epu32(raw(a), raw(b))); }
  static OCTAD_INLINE Floats at_most(Floats a, Floats limit) { return _mm512_min_ps(limit, a); }
  static OCTAD_INLINE Bits round(Floats a) { return bits(_mm512_cvtps_epi32(a)); }
  static OCTAD_INLINE Bits truncate(Floats a) { return bits(_mm512_cvttps_epi32(a)); }
  static OCTAD_INLINE Floats swap_neighbours(Floats a) { return _mm512_permute_ps(a, _MM_SHUFFLE(2, 3, 0, 1)); }

  static OCTAD_INLINE Bits look_up(const uint8_t* table, Bits a) {
    const __m128i entries = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
    return bits(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(entries), raw(a)));
  }

  static OCTAD_INLINE void accumulate(Floats& sum, Floats a, Floats b) {
#ifdef __AVX512F__
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else  // The tests' software model has no such registers.
    sum = fma(a, b, sum);
#endif
  }

  static OCTAD_INLINE float reduce_add(Floats a) { return _mm512_reduce_add_ps(a); }
  static OCTAD_INLINE uint32_t reduce_max(Bits a) { return _mm512_reduce_max_epu32(raw(a)); }

  static OCTAD_INLINE Floats load(const float* from) { return _mm512_loadu_ps(from); }
  static OCTAD_INLINE Floats load_float16(const void* from) { return _mm512_cvtph_ps(load_half(from)); }
  static OCTAD_INLINE Bits load_uint16(const void* from) { return bits(_mm512_cvtepu16_epi32(load_half(from))); }

  static OCTAD_INLINE Bits load_uint8(const void* from) {
    return bits(_mm512_cvtepu8_epi32(_mm_loadu_si128(static_cast<const __m128i*>(from))));
  }

  static OCTAD_INLINE Floats load_int8(const void* from) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(static_cast<const __m128i*>(from))));
  }

  static OCTAD_INLINE void store(float* to, Floats a) { _mm512_storeu_ps(to, a); }

  static OCTAD_INLINE void store_float16(void* to, Floats a) {
    _mm256_storeu_si256(static_cast<__m256i*>(to), _mm512_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
  }

  static OCTAD_INLINE void store_uint16(void* to, Bits a) {
    _mm256_storeu_si256(static_cast<__m256i*>(to), _mm512_cvtepi32_epi16(raw(a)));
  }

  static OCTAD_INLINE Bytes pack(const Bits (&a)[4]) {
    return reinterpret_cast<Bytes>(
        _mm512_packs_epi16(_mm512_packs_epi32(raw(a[0]), raw(a[1])), _mm512_packs_epi32(raw(a[2]), raw(a[3]))));
  }

  static OCTAD_INLINE void store_packed(void* to, Bytes a) {
    const Bits order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    _mm512_storeu_si512(to, _mm512_permutexvar_epi32(raw(order), reinterpret_cast<__m512i>(a)));
  }

  static OCTAD_INLINE void e4m3_to_float16(const uint8_t* codes, void* even, void* odd) {
    const __m512i pairs = _mm512_loadu_si512(codes);
    const __m512i mask = _mm512_set1_epi16(static_cast<int16_t>(0xbf80));
    const __m512i low_times_128 = _mm512_maddubs_epi16(_mm512_set1_epi16(128), pairs);
    _mm512_storeu_si512(even, _mm512_and_si512(low_times_128, mask));
    _mm512_storeu_si512(odd, _mm512_and_si512(_mm512_srai_epi16(pairs, 1), mask));
  }

 private:
  static OCTAD_INLINE __m512i raw(Bits a) { return reinterpret_cast<__m512i>(a); }
  static OCTAD_INLINE Bits bits(__m512i a) { return reinterpret_cast<Bits>(a); }

  static OCTAD_INLINE __m256i load_half(const void* from) {
    return _mm256_loadu_si256(static_cast<const __m256i*>(from));
  }
};

}  // namespace octad::cpu::avx512

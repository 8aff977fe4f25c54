// AVX-512's intrinsics, from SIMDe's software model of the instructions.
#pragma once

#include <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include <cstdint>
#include <cstring>

// What SIMDe 0.7 lacks, after the operation sections of Intel's intrinsics guide.
namespace octad::test::model {

template <class Lane, int kCount>
struct Lanes {
  template <class Vector>
  explicit Lanes(Vector vector) {
    static_assert(sizeof vector == sizeof at);
    memcpy(at, &vector, sizeof at);
  }

  template <class Vector>
  [[nodiscard]] Vector as() const {
    Vector vector;
    static_assert(sizeof vector == sizeof at);
    memcpy(&vector, at, sizeof at);
    return vector;
  }

  Lane at[kCount];
};

template <class From, class To, class Result, class Vector, class Convert>
Result convert_lanes(Vector vector, const Convert& convert) {
  constexpr int kCount = sizeof vector / sizeof(From);
  const Lanes<From, kCount> from(vector);
  Lanes<To, kCount> to(Result{});
  for (int i = 0; i < kCount; ++i) to.at[i] = convert(from.at[i]);
  return to.template as<Result>();
}

template <class From, class To, class Result, class Vector>
Result cast_lanes(Vector vector) {
  return convert_lanes<From, To, Result>(vector, [](From lane) { return static_cast<To>(lane); });
}

template <class Lane, class Vector, class Combine>
Lane reduce(Vector vector, const Combine& combine) {
  Lanes<Lane, 16> lanes(vector);
  for (int width = 8; width > 0; width /= 2) {
    for (int i = 0; i < width; ++i) lanes.at[i] = combine(lanes.at[i], lanes.at[i + width]);
  }
  return lanes.at[0];
}

inline __m512 cvtph_ps(__m256i a) {
  return convert_lanes<uint16_t, float, __m512>(a, [](uint16_t lane) { return _cvtsh_ss(lane); });
}

template <int kRounding>
__m256i cvtps_ph(__m512 a) {
  return convert_lanes<float, uint16_t, __m256i>(
      a, [](float lane) { return _mm_extract_epi16(_mm_cvtps_ph(_mm_set_ss(lane), kRounding), 0); });
}

inline __m512i cvtps_epi32(__m512 a) {
  return convert_lanes<float, int32_t, __m512i>(a, [](float lane) { return _mm_cvtss_si32(_mm_set_ss(lane)); });
}

inline __m512i cvttps_epi32(__m512 a) {
  return convert_lanes<float, int32_t, __m512i>(a, [](float lane) { return _mm_cvttss_si32(_mm_set_ss(lane)); });
}

inline __m512 permute_ps(__m512 a, int choices) {
  const Lanes<float, 16> from(a);
  Lanes<float, 16> to(a);
  for (int i = 0; i < 16; ++i) to.at[i] = from.at[i / 4 * 4 + (choices >> (i % 4 * 2) & 3)];
  return to.as<__m512>();
}

inline float reduce_add_ps(__m512 a) {
  return reduce<float>(a, [](float x, float y) { return x + y; });
}

inline uint32_t reduce_max_epu32(__m512i a) {
  return reduce<uint32_t>(a, [](uint32_t x, uint32_t y) { return x > y ? x : y; });
}

}  // namespace octad::test::model

// NOLINTBEGIN(readability-identifier-naming)
#undef _mm512_cvtph_ps
#define _mm512_cvtph_ps octad::test::model::cvtph_ps
#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(a, rounding) octad::test::model::cvtps_ph<rounding>(a)
#undef _mm512_cvtepu8_epi32
#define _mm512_cvtepu8_epi32 octad::test::model::cast_lanes<uint8_t, uint32_t, __m512i>
#undef _mm512_cvtepu16_epi32
#define _mm512_cvtepu16_epi32 octad::test::model::cast_lanes<uint16_t, uint32_t, __m512i>
#undef _mm512_cvtepi32_epi16
#define _mm512_cvtepi32_epi16 octad::test::model::cast_lanes<uint32_t, uint16_t, __m256i>
#undef _mm512_cvtepi8_epi32
#define _mm512_cvtepi8_epi32 octad::test::model::cast_lanes<int8_t, int32_t, __m512i>
#undef _mm512_cvtepi32_ps
#define _mm512_cvtepi32_ps octad::test::model::cast_lanes<int32_t, float, __m512>
#undef _mm512_cvtps_epi32
#define _mm512_cvtps_epi32 octad::test::model::cvtps_epi32
#undef _mm512_cvttps_epi32
#define _mm512_cvttps_epi32 octad::test::model::cvttps_epi32
#undef _mm512_permute_ps
#define _mm512_permute_ps octad::test::model::permute_ps
#undef _mm512_reduce_add_ps
#define _mm512_reduce_add_ps octad::test::model::reduce_add_ps
#undef _mm512_reduce_max_epu32
#define _mm512_reduce_max_epu32 octad::test::model::reduce_max_epu32
// NOLINTEND(readability-identifier-naming)

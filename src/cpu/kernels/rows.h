// Micro-kernels over one contiguous run of elements; `RowKernels` says what each computes. A last, partial vector or
// block goes through a copy that is padded with zeros.
#pragma once

#include <cstdint>
#include <cstring>

#include "cpu/kernels/elements.h"
#include "formats/block_scale.h"

namespace octad::cpu::kernels {

template <class V, DType kFrom, DType kTo>
void convert_run(const void* from, void* to, int64_t count, float factor) {
  int64_t i = 0;
  for (; i + V::kLanes <= count; i += V::kLanes) {
    store_elements<V, kTo>(to, i, load_elements<V, kFrom>(from, i) * factor);
  }
  if (i == count) return;
  float padded[V::kLanes] = {};
  memcpy(padded, static_cast<const char*>(from) + i * kElementBytes<kFrom>, (count - i) * kElementBytes<kFrom>);
  store_first<V, kTo>(to, i, count - i, load_elements<V, kFrom>(padded, 0) * factor);
}

template <class V>
void convert(const void* from, DType from_dtype, void* to, DType to_dtype, int64_t count, float factor) {
  with_float_dtype(to_dtype, [&]<DType kTo>() {
    if (from_dtype == DType::kE4M3) return convert_run<V, DType::kE4M3, kTo>(from, to, count, factor);
    with_float_dtype(from_dtype, [&]<DType kFrom>() { convert_run<V, kFrom, kTo>(from, to, count, factor); });
  });
}

/// Calls `body(block, elements, count)` for each block of a run, where `elements` can be read as a whole block.
template <DType kDType, class Body>
OCTAD_INLINE void for_each_block(const void* x, int64_t count, const Body& body) {
  constexpr int64_t kBlockBytes = kBlockSize * kElementBytes<kDType>;
  const auto* bytes = static_cast<const char*>(x);
  const int64_t whole_blocks = count / kBlockSize;
  for (int64_t block = 0; block < whole_blocks; ++block) body(block, bytes + block * kBlockBytes, kBlockSize);
  if (const int rest = static_cast<int>(count % kBlockSize); rest != 0) {
    alignas(kCacheLineBytes) char padded[kBlockBytes] = {};
    memcpy(padded, bytes + whole_blocks * kBlockBytes, rest * kElementBytes<kDType>);
    body(whole_blocks, padded, rest);
  }
}

template <class V>
void raise_amax(const void* x, DType dtype, int64_t count, uint32_t* amax_bits) {
  with_float_dtype(dtype, [=]<DType kDType>() {
    for_each_block<kDType>(x, count, [=](int64_t block, const char* elements, int /*count*/) {
      auto amax = splat<V>(amax_bits[block]);
      OCTAD_UNROLL
      for (int i = 0; i < kBlockSize; i += V::kLanes) {
        amax = V::max(amax, as_bits<V>(load_elements<V, kDType>(elements, i)) & kFloatMagnitudeMask);
      }
      amax_bits[block] = V::reduce_max(amax);
    });
  });
}

template <class V, DType kDType>
OCTAD_INLINE void encode_block(const void* x, float inverse_scale, uint8_t* codes) {
  for (int i = 0; i < kBlockSize; i += 4 * V::kLanes) {
    typename V::Bits signs[4];
    typename V::Bits magnitudes[4];
    OCTAD_UNROLL
    for (int part = 0; part < 4; ++part) {
      signs[part] = as_bits<V>(load_elements<V, kDType>(x, i + part * V::kLanes));
      magnitudes[part] = narrow_e4m3_magnitude<V>(as_floats<V>(signs[part] & kFloatMagnitudeMask) * inverse_scale);
    }
    V::store_sign_magnitude(codes + i, signs, magnitudes);
  }
}

template <class V>
void encode(const void* x, DType dtype, int64_t count, const float* inverse_scales, uint8_t* codes) {
  with_float_dtype(dtype, [=]<DType kDType>() {
    for_each_block<kDType>(x, count, [=](int64_t block, const char* elements, int block_count) {
      uint8_t* to = codes + block * kBlockSize;
      if (__builtin_isnan(inverse_scales[block])) {
        memset(to, kE4M3Nan, block_count);
        return;
      }
      // The next run is fetched behind this arithmetic, since `raise_amax` has too little to hide it.
      for (int line = 0; line < kBlockSize * kElementBytes<kDType>; line += kCacheLineBytes) {
        prefetch<CacheLevel::kL2>(elements, count * kElementBytes<kDType> + line);
      }
      uint8_t whole[kBlockSize];
      encode_block<V, kDType>(elements, inverse_scales[block], block_count == kBlockSize ? to : whole);
      if (block_count != kBlockSize) memcpy(to, whole, block_count);
    });
  });
}

}  // namespace octad::cpu::kernels

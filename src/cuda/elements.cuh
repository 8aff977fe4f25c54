// Floats of any of the three types, in device code. These use the hardware's conversions.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "formats/operands.h"

namespace octad::cuda {

template <class To, class From>
__device__ __forceinline__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

/// Rounds two floats into one word of float16 or bfloat16.
template <DType kType>
__device__ __forceinline__ uint32_t narrow_pair(float low, float high) {
  if constexpr (kType == DType::kFloat16) return bit_cast<uint32_t>(__floats2half2_rn(low, high));
  return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
}

__device__ __forceinline__ uint32_t narrow_pair(DType dtype, float2 pair) {
  return dtype == DType::kFloat16 ? narrow_pair<DType::kFloat16>(pair.x, pair.y)
                                  : narrow_pair<DType::kBFloat16>(pair.x, pair.y);
}

template <DType kType>
__device__ __forceinline__ float2 widen_pair(uint32_t word) {
  if constexpr (kType == DType::kFloat16) return __half22float2(bit_cast<__half2>(word));
  return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
}

/// Two E4M3 codes, in the low 16 bits, as two float16. Exact, and the same instructions on every architecture.
__device__ __forceinline__ uint32_t halves_from_codes(uint32_t codes) {
  const uint32_t high_bytes = __byte_perm(codes, 0, 0x1404);
  const uint32_t magnitudes = (high_bytes >> 1) & 0x3f803f80;
  // Only the NaN code carries into the exponent's top bit, which makes it a float16 NaN.
  const uint32_t nans = (magnitudes + 0x00800080) & 0x40004000;
  const auto scaled_down = bit_cast<__half2>((high_bytes & 0x80008000) | magnitudes | nans);
  return bit_cast<uint32_t>(__hmul2(scaled_down, __float2half2_rn(256.0f)));
}

__device__ __forceinline__ float load_element(const Matrix& matrix, int64_t row, int64_t col) {
  if (matrix.dtype == DType::kFloat32) return *matrix.at<float>(row, col);
  const uint32_t bits = *matrix.at<uint16_t>(row, col);
  return matrix.dtype == DType::kFloat16 ? widen_pair<DType::kFloat16>(bits).x : widen_pair<DType::kBFloat16>(bits).x;
}

/// Writes `pair` to an even column and the next, or as much of it as lies inside `out`.
__device__ __forceinline__ void store_pair(const Matrix& out, int64_t row, int64_t col, float2 pair) {
  if (row >= out.rows || col >= out.cols) return;
  const bool has_second = col + 1 < out.cols;
  if (out.dtype == DType::kFloat32) {
    float* first = out.at<float>(row, col);
    first[0] = pair.x;
    if (has_second) first[out.col_stride] = pair.y;
    return;
  }
  const uint32_t word = narrow_pair(out.dtype, pair);
  auto* first = out.at<uint16_t>(row, col);
  first[0] = static_cast<uint16_t>(word);
  if (has_second) first[out.col_stride] = static_cast<uint16_t>(word >> 16);
}

/// The bias of a column and the next. Beyond the edge it is the last column's.
__device__ __forceinline__ float2 load_bias_pair(const Matrix& bias, int col) {
  const int last = static_cast<int>(bias.cols) - 1;
  return {load_element(bias, 0, min(col, last)), load_element(bias, 0, min(col + 1, last))};
}

__device__ __forceinline__ float2 with_bias(float2 sums, const Matrix& bias, int col) {
  if (bias.rows == 0) return sums;
  const float2 addends = load_bias_pair(bias, col);
  return {sums.x + addends.x, sums.y + addends.y};
}

__device__ __forceinline__ float4 add(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

}  // namespace octad::cuda

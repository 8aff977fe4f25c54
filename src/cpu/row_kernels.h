// One instruction set's micro-kernels over a contiguous run of elements, as the drivers see them.
#pragma once

#include <cstdint>

#include "formats/block_scale.h"
#include "formats/matrix.h"

namespace octad::cpu {

constexpr int kCacheLineBytes = 64;

/// Arrays with an entry for each group may be read, and those of `make_scales` and `invert` written, this far past
/// their last one.
constexpr int kSpareEntries = 16;

/// A run's elements fall into groups of `width` from its start on, and each group has a factor.
struct GroupFactors {
  const float* factors;
  int width;
};

/// A run of a norm's input `t`: `x`, plus the residual unless that is null.
struct NormRun {
  const void* x;
  void* residual;
  DType dtype;
  int64_t count;
};

/// They take any count, and touch no element past it. Floats are float32, float16 or bfloat16.
struct RowKernels {
  /// `to = from * factors`. `from` may hold codes.
  void (*scale)(const void* from, DType from_dtype, void* to, DType to_dtype, int64_t count, GroupFactors factors);
  /// Raises each group's entry in `amax_bits` to the largest `QuantizeRule::magnitude_bits` in that group.
  void (*raise_group_amax)(const void* x, DType dtype, int64_t count, int width, bool skips_non_finite,
                           uint32_t* amax_bits);
  /// `QuantizeRule::dynamic_scale` of floors that lie in `scales`. With null `amax_bits`, `as_stored` of those.
  void (*make_scales)(const QuantizeRule& rule, const uint32_t* amax_bits, float* scales, int count);
  /// `QuantizeRule::inverse`, in place.
  void (*invert)(float* scales, int count);
  /// `QuantizeRule::code` of `x * inverses`. Meanwhile as many bytes as `x` has are fetched from that far ahead.
  void (*encode)(const QuantizeRule& rule, const void* x, DType dtype, int64_t count, GroupFactors inverses,
                 uint8_t* codes, int64_t prefetch_offset_bytes);
  /// `fnuz_from_e4m3`. `to` may be `from`.
  void (*recode)(const uint8_t* from, uint8_t* to, int64_t count);

  /// `to = silu(gate) * up`, both steps rounded. `to` may be `gate`.
  void (*silu_mul)(const void* gate, const void* up, DType dtype, int64_t count, void* to);
  /// The sum of `(t * factor)^2` in float32, in an order that depends only on the count.
  float (*sum_squares)(const NormRun& run, float factor);
  /// `to = t * factor * weight`. `to` may be `x`. If asked to, it also writes `t` to the residual.
  void (*normalize)(const NormRun& run, float factor, const void* weight, DType weight_dtype, void* to,
                    bool updates_residual);

  /// Turns each pair of an element of `u` and one of `v`, by a cosine and a sine for each column. Both kernels take
  /// contiguous rows, and read those two arrays in whole vectors.
  void (*rotate_halves)(const Matrix& u, const Matrix& v, const float* cos, const float* sin);
  /// Makes each element itself times its column's cosine, plus the other of its pair times its column's sine.
  void (*rotate_neighbours)(const Matrix& x, const float* cos, const float* sin);

  /// `scale` by one factor.
  void convert(const void* from, DType from_dtype, void* to, DType to_dtype, int64_t count, float factor) const {
    scale(from, from_dtype, to, to_dtype, count, {&factor, kWholeExtent});
  }

  /// `raise_group_amax` for groups of `kBlockSize`.
  void raise_amax(const void* x, DType dtype, int64_t count, uint32_t* amax_bits) const {
    raise_group_amax(x, dtype, count, kBlockSize, false, amax_bits);
  }
};

namespace avx2 {
extern const RowKernels kRowKernels;
}
namespace avx512 {
extern const RowKernels kRowKernels;
}
namespace neon {
extern const RowKernels kRowKernels;
}

}  // namespace octad::cpu

// One instruction set's micro-kernels over a contiguous run of elements, as the drivers see them.
#pragma once

#include <cstdint>

#include "formats/bit_streams.h"
#include "formats/weight_rule.h"

namespace octad {
struct Gating;
}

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

/// The clipping search of one block, with an entry for each candidate.
struct Search {
  Levels levels;
  float global;
  float unit;
  float scales[WeightRule::kCandidates];
  float inverses[WeightRule::kCandidates];
  float zeros[WeightRule::kCandidates];
  uint64_t errors[WeightRule::kCandidates];
};

/// One field of `count` streams that lie side by side. It starts at `bit` of `words`, and may go on in `next_words`.
struct FieldRun {
  uint8_t* codes;
  uint32_t* words;
  uint32_t* next_words;
  int bit;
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

  /// `Reach::include` of each element, into its group's entry. It reads `x` in whole vectors.
  void (*widen_reaches)(const float* x, int64_t count, int width, Reach* reaches);
  /// Adds each element's `WeightRule::error` under each candidate. It takes fewer than 2^16 elements.
  void (*add_errors)(const float* x, int64_t count, Search& search);
  /// `WeightRule::quotient`, in place.
  void (*divide)(const WeightRule& rule, float* x, int64_t count, GroupFactors scales);
  /// `WeightRule::code` for integers and e2m1, of values that have been multiplied by their inverses.
  void (*encode_levels)(Element element, const float* scaled, int64_t count, GroupFactors zeros, uint8_t* codes);
  /// `to = code - zeros`, for unsigned integers or e2m1.
  void (*decode_levels)(Element element, const uint8_t* codes, int64_t count, GroupFactors zeros, float* to);
  /// Whether any byte, plus `bias` and modulo 256, is above `most`.
  bool (*any_above)(const uint8_t* bytes, int64_t count, uint8_t bias, uint8_t most);

  /// Between codes and one stream of their fields. Both kernels take multiples of a cache line of codes, overwrite what
  /// they read, and may touch a cache line past the stream.
  void (*pack_fields)(BitFields fields, uint8_t* codes, int64_t count, uint8_t* stream);
  void (*unpack_fields)(BitFields fields, uint8_t* stream, int64_t count, uint8_t* codes);
  /// Adds each code's field to its words, or takes each code from them.
  void (*insert_field)(BitFields fields, const FieldRun& run);
  void (*extract_field)(BitFields fields, const FieldRun& run);

  /// `to` may be `gate`.
  void (*apply_gating)(const Gating& gating, const void* gate, const void* up, DType dtype, int64_t count, void* to);
  /// `sums = fma(weight, x, sums)`.
  void (*add_weighted)(const void* x, DType dtype, int64_t count, float weight, float* sums);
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

// The scales and zero points of packed weights (formats/gpu_fragments.h), on their way to a `Decoder`.
//
// Their type is a run-time value, but a branch on it would keep the compiler from hiding these steps among the
// decoding, which costs an int4 layer up to 8%. So every type takes the same loads, and byte selectors tell them apart.
#pragma once

#include <cstdint>

#include "cuda/decoder.cuh"

namespace octad::cuda {

/// Reads each group of a unit into as many of `kGroups` as it spans. `Layout::groups` divides `kGroups`.
///
/// With `kHoards` it holds a few values in registers that it could work out again. That saves a Hopper kernel of 64
/// tokens a ninth of its instructions, but would make the largest tile of mma.sync spill.
template <Coding kCoding, DType kType, int kGroups, bool kHoards>
class GroupReader {
  using Codes = Decoder<kCoding, kType>;
  // The four lanes that share rows each convert a quarter of their scales.
  static constexpr int kOwnGroups = ceil_div(kGroups, 4);

 public:
  /// A lane's two rows of a strip.
  struct Rows {
    typename Codes::Factors factors;
    typename Codes::Group groups[kGroups];
    /// The words that hold the two scales, and the two zero points.
    uint2 scale_words[kOwnGroups];
    uint32_t zero_bytes[kGroups];
  };

  __device__ __forceinline__ GroupReader(const gpu_fragments::Layout& layout, DType scale_dtype)
      : layout_(layout), dtype_(layout.groups == 0 ? DType::kFloat32 : scale_dtype) {
#pragma unroll
    for (int i = 0; i < kOwnGroups; ++i) {
      const uint32_t group = kGroups == 1 ? 0 : threadIdx.x % 4 * kOwnGroups + i;
      const uint32_t upper = gpu_fragments::code_bytes_per_unit(kCoding) + slot(group) * layout.scale_bytes;
      scale_offsets_[i] = {held(upper & ~3U), held((upper + layout.scale_bytes) & ~3U)};
    }
    zeros_offset_ = held(layout.zeros_offset + slot(0));
    const uint32_t byte = slot(0) * layout.scale_bytes % 4;
    selectors_ = dtype_ == DType::kBFloat16 ? uint2{0x1044, 0x3244}
                 : dtype_ == DType::kUInt8  ? uint2{0x0444 + (byte << 12), 0x1444 + (byte << 12)}
                 : dtype_ == DType::kE4M3   ? uint2{0x4410 + byte * 0x11, 0}
                                            : uint2{0x3210, 0x3210};
  }

  /// Starts `row` and the eighth after it with what they have for all of K. `kScales` is as in `Decoder::decode`.
  template <bool kScales = true>
  __device__ __forceinline__ void start(Rows& rows, const uint8_t* packed, int row) const {
    const auto* scales = reinterpret_cast<const float*>(packed + layout_.row_scales()) + row;
    const uint8_t* bytes = packed + layout_.row_zeros() + row;
    const uint8_t* exponents = packed + layout_.row_exponents() + row;
    rows.factors = kScales ? Codes::factors_for(exponents[0], exponents[8]) : typename Codes::Factors{};
#pragma unroll
    for (uint2& words : rows.scale_words) words = bit_cast<uint2>(float2{1, 1});
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      rows.zero_bytes[group] = bytes[0] | bytes[8] << 8;
      rows.groups[group].set_scales({1, 1}, rows.factors);
      rows.groups[group].set_zeros(rows.zero_bytes[group]);
    }
    const auto factor = [&](int i) { return kCoding == Coding::kE4M3 && bytes[i] != 0 ? NAN : scales[i]; };
    rows.factors.of_sums = {rows.factors.of_sums.x * factor(0), rows.factors.of_sums.y * factor(8)};
  }

  /// Sets the groups to those of a unit in shared memory. What units lack keeps its first value.
  __device__ __forceinline__ void read(Rows& rows, const uint8_t* unit) const {
    load(rows, unit);
    convert(rows);
  }

  /// As `read`, but returns the two rows' scales, which must not be E8M0, instead of rounding them.
  __device__ __forceinline__ float2 read_apart(Rows& rows, const uint8_t* unit) const {
    static_assert(kGroups == 1);
    load(rows, unit);
    if (middle_of(kCoding) != 0) rows.groups[0].set_zeros(rows.zero_bytes[0]);
    return scales_of<false>(rows.scale_words[0]);
  }

 private:
  __device__ __forceinline__ void load(Rows& rows, const uint8_t* unit) const {
    const auto word = [unit](uint32_t offset) { return *reinterpret_cast<const uint32_t*>(unit + offset); };
#pragma unroll
    for (int i = 0; i < kOwnGroups; ++i) {
      if (!kHoards) rows.scale_words[i] = bit_cast<uint2>(float2{1, 1});
      if (layout_.groups != 0) rows.scale_words[i] = {word(scale_offsets_[i].x), word(scale_offsets_[i].y)};
    }
#pragma unroll
    for (int group = 0; group < kGroups && has_zeros(); ++group) {
      rows.zero_bytes[group] = *reinterpret_cast<const uint16_t*>(unit + zeros_offset_ + slot(group, 0));
    }
  }

  __device__ __forceinline__ void convert(Rows& rows) const {
    auto& groups = rows.groups;
    if constexpr (kGroups == 1) {
      groups[0].set_scales(scales_of(rows.scale_words[0]), rows.factors);
    } else {
      if (layout_.groups == 0) return;
#pragma unroll
      for (int i = 0; i < kOwnGroups; ++i) {
        if (i != 0 && layout_.groups != kGroups) {
#pragma unroll
          for (int lane = 0; lane < 4; ++lane) groups[lane * kOwnGroups + i] = groups[lane * kOwnGroups];
          continue;
        }
        typename Codes::Group own;
        own.set_scales(scales_of(rows.scale_words[i]), rows.factors);
#pragma unroll
        for (int lane = 0; lane < 4; ++lane) groups[lane * kOwnGroups + i].take_scales(own, lane);
      }
    }
#pragma unroll
    for (int group = 0; group < kGroups && middle_of(kCoding) != 0; ++group) {
      groups[group].set_zeros(rows.zero_bytes[group]);
    }
  }

  static __device__ __forceinline__ uint32_t held(uint32_t value) {
    if constexpr (kHoards) asm volatile("" : "+r"(value));
    return value;
  }

  __device__ __forceinline__ bool has_zeros() const {
    return middle_of(kCoding) != 0 && layout_.unit_bytes != layout_.zeros_offset;
  }

  __device__ __forceinline__ uint32_t slot(uint32_t group, uint32_t row = threadIdx.x % 32 / 4) const {
    return gpu_fragments::Layout::slot(static_cast<int>(row), static_cast<int>(group * layout_.groups / kGroups),
                                       bits_of(kCoding) == 8 ? layout_.group_slots : gpu_fragments::kUnitRows);
  }

  template <bool kMayBePowers = true>
  __device__ __forceinline__ float2 scales_of(uint2 words) const {
    const uint2 bits{permute(words.x, selectors_.x), permute(words.y, selectors_.y)};
    const bool has_codes = kCoding == Coding::kE2M1 && dtype_ == DType::kE4M3;
    const float2 halves = widen_pair<DType::kFloat16>(has_codes ? halves_from_codes(bits.x) : bits.x);
    const float2 powers{widen_e8m0(bits.x >> 1), widen_e8m0(bits.y >> 1)};
    const float2 floats = kMayBePowers && dtype_ == DType::kUInt8 ? powers : bit_cast<float2>(bits);
    return has_codes || dtype_ == DType::kFloat16 ? halves : floats;
  }

  const gpu_fragments::Layout& layout_;
  DType dtype_;
  uint2 scale_offsets_[kOwnGroups];
  uint32_t zeros_offset_;
  // They bring a float's bytes, or an E8M0 scale, to the top of a word, and a pair of E4M3 ones to its bottom.
  uint2 selectors_;
};

}  // namespace octad::cuda

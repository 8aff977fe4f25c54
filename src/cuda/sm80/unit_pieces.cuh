// The general kernel's way with weight-only layers: it reads their units (formats/gpu_fragments.h) in global memory,
// and keeps codes and scales apart, so that no weight is rounded. Rows beyond the matrix read as its last padded one.
#pragma once

#include <cstdint>

#include "cuda/decoder.cuh"
#include "cuda/sm80/params.h"
#include "formats/scale_grid.h"

namespace octad::cuda::sm80 {

/// The group of a row that holds a column.
struct UnitGroup {
  const Units& units;
  int row;
  int col;
  const uint8_t* unit;
  int slot;

  __device__ __forceinline__ UnitGroup(const Units& all, int any_row, int64_t term)
      : units(all),
        row(min(any_row, all.layout.padded_rows - 1)),
        col(static_cast<int>(term % kBlockSize)),
        unit(all.data + all.layout.unit(row, static_cast<int>(term / kBlockSize))),
        slot(gpu_fragments::Layout::slot(row, col * all.layout.groups / kBlockSize, all.layout.group_slots)) {}

  /// With the row's factor.
  __device__ __forceinline__ float scale() const {
    const gpu_fragments::Layout& layout = units.layout;
    if (units.coding == Coding::kE4M3 && units.data[layout.row_zeros() + row] != 0) return NAN;
    const float factor = reinterpret_cast<const float*>(units.data + layout.row_scales())[row];
    if (layout.groups == 0) return factor;
    auto* own = const_cast<uint8_t*>(unit) + layout.scales_offset + slot * layout.scale_bytes;
    return factor * ScaleGrid{own, units.scale_dtype}.load(0, 0, 0);
  }

  /// Eight codes from the column on, which is a multiple of 8, less their zero point. bfloat16 holds them exactly.
  __device__ __forceinline__ uint4 piece() const {
    switch (units.coding) {
      case Coding::kUInt4: return decode<Coding::kUInt4>();
      case Coding::kUInt8: return decode<Coding::kUInt8>();
      case Coding::kE4M3: return decode<Coding::kE4M3>();
      default: return decode<Coding::kE2M1>();
    }
  }

 private:
  // The four pairs lie at the same place in the words of four lanes. They come together as one lane's pairs of a step.
  template <Coding kCoding>
  __device__ __forceinline__ uint4 decode() const {
    using Codes = Decoder<kCoding, DType::kBFloat16>;
    constexpr int kBits = bits_of(kCoding);
    const auto [byte, shift] = gpu_fragments::place_of(kCoding, row % gpu_fragments::kUnitRows, col);
    uint32_t words[Codes::kStepWords]{};
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const uint32_t word = reinterpret_cast<const uint32_t*>(unit)[byte / 4 + 4 * pair] >> (byte % 4 * 8 + shift);
      words[pair * kBits / 16] |= (word & 0x10001U * ((1 << kBits) - 1)) << (pair * kBits % 16);
    }
    const gpu_fragments::Layout& layout = units.layout;
    typename Codes::Group group;
    group.set_scales({1, 1}, {});
    group.set_zeros(0x101U * (layout.unit_bytes != layout.zeros_offset ? unit[layout.zeros_offset + slot]
                                                                       : units.data[layout.row_zeros() + row]));
    return Codes::decode(words, group);
  }
};

// These stay calls, since a step has many.
inline __device__ __noinline__ float scale_in_units(const Units& units, int row, int64_t term) {
  return UnitGroup(units, row, term).scale();
}
inline __device__ __noinline__ uint4 piece_in_units(const Units& units, int row, int64_t term) {
  return UnitGroup(units, row, term).piece();
}

}  // namespace octad::cuda::sm80

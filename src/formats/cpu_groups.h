// The order of weight-only layers on a CPU: the same for every instruction set.
//
// Codes lie in panels of 16 rows, as in cpu_panels.h, and E4M3 ones in the order given there. Of the others, a cache
// line holds a word of 32 bits for each row, with 4 or 8 columns. Two neighbouring columns lie at the same place in the
// two halves of the word, so one mask takes both as 16-bit integers:
//
//     4 bits   0 2 4 6 | 1 3 5 7             8 bits   0 2 | 1 3            (from the lowest bit on)
//
// A panel starts with a head of whole cache lines, so that all which a product reads of it is one stream:
//
//     global scales   a float32 for each row, or 1
//     scales          `[groups, 16]`, in their own type; `[groups]` if rows share them
//     zero points     `[groups, 16]`, a byte each, if there are any
//
// After the panels comes a `RowMask` for each: the rows that hold a NaN code.
//
// Rows are padded to a multiple of 16 and columns to a multiple of 8, with zeros.
#pragma once

#include <cstdint>

#include "formats/cpu_panels.h"
#include "formats/weight_only.h"

namespace octad::cpu_groups {

using cpu_panels::kPanelRows;
using cpu_panels::RowMask;

static_assert(kPanelRows == kSharingRows);

constexpr int kColMultiple = 8;
constexpr int kLineBytes = kPanelRows * sizeof(uint32_t);

OCTAD_INLINE constexpr int cols_per_word(Coding coding) { return 32 / bits_of(coding); }

/// A column's lowest bit in its word.
OCTAD_INLINE constexpr int shift_of(Coding coding, int col) { return col % 2 * 16 + col / 2 * bits_of(coding); }

/// A code's place in its panel.
struct Place {
  int64_t byte;
  int shift;
};

OCTAD_INLINE Place place_of(Coding coding, int64_t row, int64_t col) {
  if (coding == Coding::kE4M3) return {cpu_panels::offset_in_panel(DType::kE4M3, row, col), 0};
  const int bit = shift_of(coding, static_cast<int>(col % cols_per_word(coding)));
  return {(col / cols_per_word(coding) * kPanelRows + row) * 4 + bit / 8, bit % 8};
}

/// Where the parts of a buffer lie.
struct Layout {
  GroupedWeights w;
  int64_t panels;
  int64_t padded_cols;
  /// In a row.
  int64_t groups;
  /// The scales that a panel holds for a group.
  int64_t group_slots;
  /// Within a panel.
  static constexpr int64_t kScalesOffset = kPanelRows * sizeof(float);
  int64_t zeros_offset;
  int64_t head_bytes;
  int64_t panel_bytes;

  OCTAD_INLINE explicit Layout(const GroupedWeights& weights)
      : w(weights),
        panels(ceil_div(w.rows, kPanelRows)),
        padded_cols(round_up(w.cols, kColMultiple)),
        groups(w.has_groups() ? ceil_div(w.cols, w.group_cols) : 1),
        group_slots(w.shares_scales ? 1 : kPanelRows),
        zeros_offset(kScalesOffset + groups * group_slots * w.scale_bytes()),
        head_bytes(round_up(zeros_offset + (w.has_zeros ? groups * kPanelRows : 0), kLineBytes)),
        panel_bytes(head_bytes + padded_cols * kPanelRows * bits_of(w.coding) / 8) {}

  [[nodiscard]] OCTAD_INLINE int64_t bytes() const { return panels * (panel_bytes + int64_t{sizeof(RowMask)}); }

  [[nodiscard]] OCTAD_INLINE uint8_t* codes(int64_t panel) const { return at<uint8_t>(panel, head_bytes); }

  /// `[kPanelRows, groups]`.
  [[nodiscard]] OCTAD_INLINE ScaleGrid scales(int64_t panel) const {
    return ScaleGrid::of(
        {at<void>(panel, kScalesOffset), w.scale_dtype, kPanelRows, groups, w.shares_scales ? 0 : 1, group_slots});
  }

  /// `[groups, kPanelRows]`, or null.
  [[nodiscard]] OCTAD_INLINE uint8_t* zeros(int64_t panel) const {
    return w.has_zeros ? at<uint8_t>(panel, zeros_offset) : nullptr;
  }

  [[nodiscard]] OCTAD_INLINE float* global_scales(int64_t panel) const { return at<float>(panel, 0); }
  [[nodiscard]] OCTAD_INLINE RowMask* nan_rows() const { return at<RowMask>(panels, 0); }

  [[nodiscard]] OCTAD_INLINE uint8_t code(int64_t row, int64_t col) const {
    const Place place = place_of(w.coding, row % kPanelRows, col);
    return static_cast<uint8_t>(codes(row / kPanelRows)[place.byte] >> place.shift & ((1 << bits_of(w.coding)) - 1));
  }

 private:
  template <class T>
  [[nodiscard]] OCTAD_INLINE T* at(int64_t panel, int64_t offset) const {
    return static_cast<T*>(static_cast<void*>(static_cast<char*>(w.data) + panel * panel_bytes + offset));
  }
};

}  // namespace octad::cpu_groups

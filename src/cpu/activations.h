// The activations of a product as its micro-kernels read them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "cpu/any_product.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/plan.h"
#include "cpu/segments.h"
#include "formats/arena.h"

namespace octad::cpu {

/// The tokens of one pass in the workspace, as words `[chunks of K, tokens, kChunkWords]`. A tile of any height so
/// finds its segment in one piece.
///
/// Each token is multiplied by a power of two of its own: its values if they are floats, and otherwise its scales.
/// That keeps the sums of a segment, which the weights' scales have not yet reached, clear of overflow and underflow.
class Activations {
 public:
  static size_t workspace_bytes(const AnyProduct& product, const Plan& plan);

  /// For those rows of `a`, which are no more than a pass of the plan has.
  Activations(const RowKernels& kernels, const AnyProduct& product, const Plan& plan, const Rows& rows,
              void* workspace);

  // They are converted in two sweeps. Threads may share the steps of each.
  [[nodiscard]] Work token_work() const;
  void convert_tokens(int64_t begin, int64_t end);
  [[nodiscard]] Work segment_work() const;
  void finish_segments(int64_t begin, int64_t end) const;

  [[nodiscard]] const Rows& rows() const { return rows_; }
  [[nodiscard]] std::span<const Segment> segments() const { return {segments_, segments_ + count_.segments}; }

  [[nodiscard]] Word* words(const Segment& segment, int64_t token) const {
    const int64_t in_chunk = segment.first_word & (kChunkWords - 1);
    return words_ + (segment.first_word - in_chunk) * tokens_ + token * kChunkWords + in_chunk;
  }

  /// `Tile::token_scales`.
  [[nodiscard]] TokenScale* token_scales(const Segment& segment, int64_t token) const {
    const bool has_scales = segment.ends_run && multiplier_.operand != DType::kFloat32;
    return has_scales ? token_scales_ + (&segment - segments_) * segment_groups_ * tokens_ + token : nullptr;
  }

  [[nodiscard]] Spills spills(const Segment& segment, int64_t first_token, int tokens, int panels) const {
    const int32_t* starts = spill_starts(segment) + first_token;
    return {spill_list(segment) + starts[0], spill_list(segment) + starts[tokens], static_cast<int>(first_token),
            panels};
  }

  /// With the members that do not concern the weights or the sums.
  [[nodiscard]] DotTile dot_tile() const;

  /// Whether the only token is as `Multiplier::subnormal` needs it.
  [[nodiscard]] bool suit_subnormals() const { return suit_subnormals_; }

  /// What turns a token's sums into its results.
  [[nodiscard]] float factor(int64_t token) const { return factors_[token]; }

 private:
  Activations(const RowKernels* kernels, const AnyProduct& product, const Plan& plan, const Rows& rows, void* workspace,
              SegmentCount count);

  // Where each token's spills start in the segment's list, and where the last one's end.
  [[nodiscard]] int32_t* spill_starts(const Segment& segment) const {
    return spill_starts_ + (&segment - segments_) * (tokens_ + 1);
  }
  [[nodiscard]] Spill* spill_list(const Segment& segment) const {
    return spills_ + segment.first_word * spills_per_word_ * tokens_;
  }

  void* clear_padding(const Segment& segment, int64_t token) const;
  void convert_run(int64_t row, int64_t first, int64_t end, void* to, float factor) const;
  [[nodiscard]] Matrix gather(int64_t row, int64_t first, int64_t end, void* buffer) const;
  [[nodiscard]] uint32_t find_amax(int64_t row) const;
  int choose_excess(int64_t token, uint32_t amax_bits) const;
  void convert_to_floats(int64_t row, int64_t token);
  void convert_bfloat16(int64_t row, int64_t token);
  void convert_codes(int64_t row, int64_t token);
  void fix_chunk(const Segment* limbs) const;
  void find_spills(const Segment& segment) const;

  const RowKernels* kernels_;
  ScaledMatrix a_;
  Rows rows_;
  ColumnOrder column_order_;
  // Of the weights, without the padding at the end of a row.
  int64_t packed_cols_;
  const Multiplier& multiplier_;
  LineOrder order_;
  int weight_offset_;
  int limbs_;
  int group_cols_;
  int segment_groups_;
  // The most that there can be.
  int spills_per_word_;
  bool tries_subnormals_;
  bool suit_subnormals_ = false;
  SegmentCount count_;
  int64_t tokens_;

  // The workspace, and its parts.
  Arena arena_;
  Word* words_;
  Segment* segments_;
  float* factors_;
  TokenScale* token_scales_;
  int32_t* spill_starts_;
  Spill* spills_;
};

}  // namespace octad::cpu

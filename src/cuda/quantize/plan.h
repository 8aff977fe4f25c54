// How the work of the quantizer is divided. The workspace and the bits of the result depend on shapes and formats only.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/alignment.h"
#include "cuda/quantize/tiling.h"
#include "formats/row_operands.h"

namespace octad::cuda {

/// Threads read and write a row in pieces of this many elements.
constexpr int kPieceCols = 8;
constexpr int kMostTeamLanes = 1024;
/// The pieces that a thread holds: few in a narrow span, so that more threads share the work.
constexpr int kFewPieces = 2;
constexpr int kManyPieces = 4;

/// A span is a rectangle that a team of threads holds in its registers: a block of the format, a row of one, or for a
/// norm a whole row.
struct Spans {
  Tiling tiling;
  uint32_t rows = 1;
  uint32_t cols = 0;
  /// The threads of a team: a power of two up to a warp, or a whole block.
  int lanes = 1;
  /// A thread's index, shifted by this, is its team's.
  int team_shift = 0;
  /// The lanes that lie side by side.
  Divisor lanes_across;
  /// From each of a thread's pieces to the next. One of the two is 0.
  uint32_t row_step = 0;
  uint32_t col_step = 0;
  /// The threads that have one scale.
  int scale_lanes = 1;
  /// If not 0, a span has many groups of `1 << group_shift` columns, and each of a thread's pieces lies in another.
  int group_shift = 0;
};

enum class Pass : uint8_t {
  kMeasureAndEncode,
  /// For blocks that no team holds. Writes nothing but their largest magnitudes, to the workspace.
  kMeasure,
  /// With static scales, or after `kMeasure`.
  kEncode,
};

/// One launch of the general quantizer.
struct Job {
  Spans spans;
  Divisor block_rows;
  Pass pass = Pass::kMeasureAndEncode;
  /// Whether every piece is whole, contiguous and aligned, in the inputs and in the output.
  bool is_aligned = false;
  /// Whether a norm's weight is so too, and of the input's type.
  bool has_plain_weight = false;
  /// Whether there are row counts, or rows of no expert.
  bool has_dead_rows = false;
  bool shares_scales = false;
  /// If not 0, there is one scale only, and each of this many blocks of threads has a word of `amax_bits` to itself.
  int partial_maxima = 0;
  /// The swizzled tiles whose spare rows are left to further blocks of threads. One thread takes 15 microseconds.
  int64_t padded_tiles = 0;
  /// Null unless there are two passes.
  uint32_t* amax_bits = nullptr;
  /// If its codes are floats, they get what the source gives, and there are no scales.
  Quantization quantization;
};

/// The more a kernel knows of its job when it is compiled, the fewer instructions and registers it takes.
enum class QuantizeKernel : uint8_t {
  /// For what no span holds: a block of threads walks along each row, with a team to a group.
  kWalking,
  kAnySpans,
  /// A norm of aligned 16-bit floats, with a plain weight.
  kAlignedNorm,
  /// One whole matrix of aligned 16-bit floats, for e4m3 or rounded int8 codes with dynamic, strided float32 scales for
  /// blocks of one row.
  kUsual,
  /// The same for narrow spans. Only this and `kWalking` have few pieces.
  kUsualNarrow,
};

struct QuantizePlan {
  /// Of the first launch, and without the workspace.
  Job job;
  QuantizeKernel kernel = QuantizeKernel::kAnySpans;
  /// With two passes, the words for largest magnitudes. After them comes a copy of the scale floors, if there are any.
  int64_t amax_words = 0;
  size_t workspace_bytes = 0;
};

/// Whether every piece is whole, contiguous and aligned.
inline bool has_aligned_pieces(const Stack& stack) {
  const int bytes = stack.holds_floats() ? 16 : kPieceCols;
  return stack.cols % kPieceCols == 0 && has_aligned_rows(stack, bytes) &&
         stack.batch_stride * stack.element_bytes() % bytes == 0;
}

inline Tiling tiling_of_pieces(const Stack& stack) {
  return {stack.batches, stack.rows, ceil_div(stack.cols, kPieceCols)};
}

/// The matrices that have scales of their own.
inline int64_t scale_batches(const QuantizedStack& q) { return q.shares_scales() ? 1 : q.codes.batches; }

QuantizePlan plan_quantizer(const Quantization& quantization);

}  // namespace octad::cuda

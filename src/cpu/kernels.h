// One instruction set's micro-kernels for products, as the drivers see them. A micro-kernel works on a small piece of
// contiguous memory; it never allocates, schedules or keeps state.
#pragma once

#include <cstdint>

#include "cpu/row_kernels.h"
#include "formats/block_scale.h"
#include "formats/cpu_panels.h"
#include "octad/tensor_view.h"

namespace octad::cpu {

using cpu_panels::kPanelRows;
using cpu_panels::RowMask;

/// Codes in one block of a panel.
constexpr int kPanelBlockCodes = kPanelRows * kBlockSize;

/// `Kernels::interleave` takes multiples of this many columns, up to a block.
constexpr int kInterleaveCols = 32;

/// The most panels and tokens that one call of a kernel multiplies.
constexpr int kMaxTilePanels = 4;
constexpr int kMaxTileTokens = 12;

/// The most panels in `Tile::decoded`, which has to stay in L1.
constexpr int kMaxDecodedPanels = 2;

/// Floats from one token's sums to the next one's.
constexpr int kSumsStride = kMaxTilePanels * kPanelRows;

/// Decoders give a code's value divided by 2 to this power. The activations make up for it.
constexpr int kDecoderExponent = 8;

/// One block along K of a few tokens times a few panels: `sums += (activations @ weights.T) * scales`.
struct Tile {
  /// `[tokens, kBlockSize]`.
  const float* activations;
  /// For each panel, the codes of this block.
  const uint8_t* codes[kMaxTilePanels];
  /// The same weights as floats, `[depth, rows]`.
  float* decoded;
  /// One for each row of weights.
  const float* scales;
  /// `[tokens, kSumsStride]`.
  float* sums;
  /// Columns in this block: a multiple of `cpu_panels::kColMultiple`.
  int depth;
  /// From the codes to those that are read next.
  int64_t prefetch_offset_bytes;
};

struct TileKernel {
  void (*run)(const Tile& tile);
  int panels;
};

/// The rows, and the most tokens, of one call of a dot kernel.
constexpr int kDotRows = 4;
constexpr int kMaxDotTokens = 6;

/// All of K for a few tokens times `kDotRows` rows that are not packed: `sums = activations @ weights.T`.
struct DotTile {
  /// `[blocks, tokens, kBlockSize]`, in `ColumnOrder::kEvenThenOdd`.
  const float* activations;
  const uint8_t* codes[kDotRows];
  /// Each row's first scale, and the step to its next one.
  const float* scales[kDotRows];
  int64_t scale_stride;
  /// `[tokens, kSumsStride]`.
  float* sums;
  /// Above 0.
  int64_t cols;
  int64_t prefetch_offset_bytes;
};

struct Kernels {
  const RowKernels* rows;

  /// `to = sums * factor + addends`, rounded once. Reads whole panels of both.
  void (*finish)(const float* sums, float factor, const float* addends, void* to, DType to_dtype, int count);

  /// Puts `kPanelRows` rows of `cols` codes in panel order. Says whether one of them is NaN.
  bool (*interleave)(const uint8_t* rows, int64_t row_stride, int cols, uint8_t* panel);

  /// By the number of tokens less one: kernels that decode `Tile::codes` in registers.
  TileKernel streaming[kMaxTileTokens];
  int streaming_tokens;

  /// Likewise, and all of one width. The first also fill `Tile::decoded`; the rest read that in place of the codes.
  TileKernel blocked_first[kMaxTileTokens];
  TileKernel blocked_rest[kMaxTileTokens];
  int blocked_tokens;

  /// By the number of tokens less one. They say whether a code was NaN; the sums of its row are then wrong.
  bool (*dot[kMaxDotTokens])(const DotTile& tile);
  int dot_tokens;

  /// Floats in a vector.
  int lanes;
};

namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace neon {
extern const Kernels kKernels;
}

}  // namespace octad::cpu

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

/// What one vector lane multiplies at a time: a float32, two bfloat16 or int16, or four int8, from neighbouring
/// columns.
using Word = uint32_t;

/// Activations lie in chunks of this many words for each token, and one call of a kernel stays within a chunk.
constexpr int kChunkWords = 128;

/// `Multiplier::operand` for int16, which `DType` lacks. No kernel multiplies float16 itself.
constexpr DType kFixedPoint = DType::kFloat16;
/// The columns of a chunk of those, and the fewest that a weight-only layer has in a group.
constexpr int kFixedPointCols = 2 * kChunkWords;
constexpr int kLeastGroupCols = 16;

/// An E2M1 code is read as twice its value plus this zero point.
constexpr int kE2M1Zero = 12;

/// `Kernels::interleave` takes multiples of this many columns, up to `kBlockSize`.
constexpr int kInterleaveCols = 32;

/// The most panels of any kernel, and the most tokens whose sums a kernel holds in vector registers.
constexpr int kMaxTilePanels = 4;
constexpr int kMaxTileTokens = 12;

/// The most panels in `Tile::decoded`, which has to stay in L1.
constexpr int kMaxDecodedPanels = 2;

/// Elements from one token's sums to the next one's.
constexpr int kSumsStride = kMaxTilePanels * kPanelRows;

/// The difference between the exponent biases of float32 and float16.
constexpr int kSubnormalExponent = 112;

/// A matrix register has this many rows of this many words.
constexpr int kMatrixSide = 16;

/// A piece of K that a kernel takes at once. A run, in which no scale changes, is one segment or several. In
/// fixed point a segment is a chunk, whatever its groups, and there is one for each limb of the activations.
struct Segment {
  /// Its own columns are those from `first` up to `end`.
  int first;
  int end;
  /// Kernels read `depth` columns of weights from `col` on, both multiples of `cpu_panels::kColMultiple`. The
  /// activations are zero in those that belong to a neighbour.
  int col;
  int depth;
  /// Where its activations lie among the words of a token, and how many they are with their padding.
  int64_t first_word;
  int words;
  /// The columns of its scales.
  int w_block;
  int a_block;
  bool ends_run;
};

/// What ends a run for one token that is not summed in float32: its sum plus `offset`, times `scale`. In fixed
/// point there is one for each group, and `offset` is first multiplied by the zero point.
struct TokenScale {
  float scale;
  int32_t offset;
};

/// One segment of a few tokens times a few panels: `sums += (activations @ weights.T) * scales`.
struct Tile {
  /// `[tokens, kChunkWords]`.
  const Word* activations;
  /// For each panel, the codes of this segment.
  const uint8_t* codes[kMaxTilePanels];
  /// The same weights as the arithmetic takes them, `[words, rows]`.
  Word* decoded;
  /// One for each row of weights.
  const float* scales;
  /// One for each token. Null if the run goes on after this segment.
  const TokenScale* token_scales;
  /// `[tokens, kSumsStride]`.
  float* sums;
  /// Likewise: the integer sums of the run so far. Its end moves them to `sums`, and leaves zeros.
  uint32_t* carried;
  /// `Segment::depth`, which is above 0.
  int depth;
  /// From the codes to those that are read next.
  int64_t prefetch_offset_bytes;
  /// A kernel fetches only the first of 2 to this power parts of those, so that tiles of the same codes can share them.
  int prefetch_shift;
  /// What a column takes in a panel.
  int col_bytes;
  /// Only for a weight-only layer: one zero point beside each scale.
  const uint32_t* zeros;
  /// In fixed point, after this many columns, those and the scales move on by `kSumsStride`, and the tokens' scales by
  /// their own stride.
  int group_cols;
  int token_scale_stride;
};

struct TileKernel {
  void (*run)(const Tile& tile);
  int panels;
};

/// int8 activations that were taken out of a word of a segment, because an instruction would saturate on them. In
/// fixed point: a float32 that the limbs do not hold, and its column.
struct Spill {
  Word codes;
  uint16_t token;
  uint16_t word;
};

/// Those of the tokens from `first_token` on, for that many panels of a tile.
struct Spills {
  const Spill* begin;
  const Spill* end;
  int first_token;
  int panels;
};

/// One token's floats for a chunk, and where they go in fixed point.
struct Fixing {
  /// A multiple of `kLeastGroupCols`.
  const float* values;
  int count;
  int group_cols;
  /// 1 or 2: the int16 that each value gets.
  int limbs;
  Word* words[2];
  TokenScale* scales[2];
  int64_t scale_stride;
  Spill* spills;
  uint16_t token;
};

/// The rows, and the most tokens, of one call of a dot kernel.
constexpr int kDotRows = 4;
constexpr int kMaxDotTokens = 6;

/// All of K for a few tokens times `kDotRows` rows that are not packed: `sums = activations @ weights.T`.
struct DotTile {
  /// `[chunks, tokens, kChunkWords]`.
  const Word* activations;
  /// At least one. Each starts at a multiple of `kCacheLineBytes`.
  const Segment* segments;
  int64_t segment_count;
  const uint8_t* codes[kDotRows];
  /// Each row's first scale, and the step to its next one.
  const float* scales[kDotRows];
  int64_t scale_stride;
  /// `[segments, tokens]`.
  const TokenScale* token_scales;
  /// `[tokens, kSumsStride]`, in which the rows lie that far apart.
  float* sums;
  int64_t row_step;
  int64_t cols;
  int64_t prefetch_offset_bytes;
};

enum class LineOrder : uint8_t {
  kPlain,
  /// In each run of `kCacheLineBytes` columns the even ones come first, as they do when a line of FP8 codes is decoded.
  kEvenThenOdd,
};

/// The kernels for one type of weights in one arithmetic, and how they need their activations.
struct Multiplier {
  /// The instructions that it multiplies with.
  const char* name;
  /// About how many products a core sums in a cycle.
  int terms_per_cycle;

  /// What a word of activations holds.
  DType operand;
  /// Weights are decoded to their value divided by 2 to this power, or to their value plus this offset. The
  /// activations make up for both.
  int decoder_exponent;
  int weight_offset;
  /// Adds what was left out of the words. If it is set for int8, tile kernels need `|a[2i] + a[2i+1]| <= 128`.
  void (*add_spills)(const Tile& tile, const Spills& spills);
  /// For `kFixedPoint`. Returns the number of spills.
  int (*fix)(const Fixing& fixing);

  /// By the number of tokens less one: kernels that decode `Tile::codes` in registers.
  TileKernel streaming[kMaxTileTokens];
  int streaming_tokens;

  /// If set, a faster `streaming[0]` for `processor_multiplies_subnormals`. Its weights are smaller, and its
  /// activations larger, by 2 to the power `kSubnormalExponent`. So its products are the same, if the activations have
  /// the room.
  void (*subnormal)(const Tile& tile);

  /// Likewise, and all of one width. The first also fill `Tile::decoded`; the rest read that in place of the codes.
  TileKernel blocked_first[kMaxTileTokens];
  TileKernel blocked_rest[kMaxTileTokens];
  int blocked_tokens;

  /// By the number of tokens less one. They say whether a code was NaN; the sums of its row are then wrong.
  bool (*dot[kMaxDotTokens])(const DotTile& tile);
  int dot_tokens;
  LineOrder dot_order;
  int dot_weight_offset;

  /// In place of all those, a kernel on matrix registers for `kMaxDecodedPanels` and any number of tokens. It reads
  /// whole registers of activations. A thread calls it between `claim` and `release`.
  void (*matrix)(const Tile& tile, int tokens);
  void (*claim)();
  void (*release)();
};

/// For the codings of weight-only layers. E4M3 needs none of its own.
struct LevelMultipliers {
  Multiplier uint4;
  Multiplier uint8;
  Multiplier e2m1;
};

struct Multipliers {
  /// By the type of the weights, with float sums.
  Multiplier e4m3;
  Multiplier fnuz;
  Multiplier int8;
  Multiplier float16;
  Multiplier bfloat16;
  /// For int8 codes on both sides. The second, if there is one, needs `processor_has_dot_products`.
  const Multiplier* integers;
  const Multiplier* integer_dots;
  /// Likewise.
  const LevelMultipliers* levels;
  const LevelMultipliers* level_dots;
};

struct Kernels {
  const RowKernels* rows;

  /// `to = sums * factor + addends`, rounded once. Reads whole panels of both.
  void (*finish)(const float* sums, float factor, const float* addends, void* to, DType to_dtype, int count);

  /// Puts `kPanelRows` rows of `cols` FP8 codes in panel order, which transposes pairs of bytes. Says whether one of
  /// them is E4M3's NaN.
  bool (*interleave)(const uint8_t* rows, int64_t row_stride, int cols, uint8_t* panel);

  /// Takes the scales and any zero points of `count` groups of a panel, which are no more than a chunk of fixed point
  /// can have, and writes a group every `kSumsStride` elements.
  void (*widen_groups)(const uint8_t* packed_scales, const uint8_t* packed_zeros, DType dtype, int count, float* scales,
                       uint32_t* zeros);

  Multipliers multipliers;
};

namespace avx2 {
extern const Kernels kKernels;
extern const Multiplier kIntegers;
extern const LevelMultipliers kLevels;
}  // namespace avx2
namespace avx512 {
extern const Kernels kKernels;
extern const Multiplier kIntegerDots;
extern const LevelMultipliers kLevelDots;
}  // namespace avx512
namespace amx {
extern const Multipliers kMultipliers;
}
namespace neon {
extern const Kernels kKernels;
extern const Multiplier kIntegers;
extern const Multiplier kIntegerDots;
extern const LevelMultipliers kLevels;
}  // namespace neon

}  // namespace octad::cpu

// The compiled instances of the tiled mma.sync kernel, and the shared memory that each needs. The planner and the
// kernel both read this; it needs no CUDA.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "formats/gpu_fragments.h"

namespace octad::cuda::sm80 {

/// What is multiplied, activations first. Float8 is e4m3 or e4m3fnuz.
enum class Operands : uint8_t {
  /// int8 codes on both sides, whose scales do not change along K.
  kInt8Rows,
  kInt8Blocks,
  kFloat8,
  /// 16-bit floats on both sides, without scales. Each counts as two terms, and is loaded as two codes.
  kFloat16,
  kBFloat16,
  kFloat16ByFloat8,
  kBFloat16ByFloat8,
  kFloat16ByInt8,
  kBFloat16ByInt8,
  /// 16-bit floats by the units of gpu_fragments.h. These tiles are compiled once for each type of tokens.
  kByUInt4,
  /// With several groups in a unit.
  kByUInt4Finely,
  kByUInt8,
  kByE4M3,
  kByE2M1,
};

/// The main loop multiplies this many terms of plain codes at a time, so their scales can change no more often.
constexpr int kStepTerms = 32;
/// Operands are copied this many bytes at a time.
constexpr int kChunkBytes = 16;

/// What sm_86 grants a block, and what CUDA keeps for itself beside it.
constexpr int kMostSharedBytes = 99 * 1024;
constexpr int kReservedSharedBytes = 1024;

struct Extents {
  int tokens;
  int rows;
  int terms;
};

struct Tile {
  Operands operands;
  /// The tokens and weight rows that a block computes, and the terms in a stage of its ring.
  Extents block;
  /// Among how many warps each of those is divided.
  Extents warps;
  int stages;
  /// The most blocks on an SM for which registers are set aside.
  int blocks_per_sm;

  [[nodiscard]] OCTAD_INLINE constexpr int threads() const { return warps.tokens * warps.rows * warps.terms * 32; }
  [[nodiscard]] OCTAD_INLINE constexpr Extents warp() const {
    return {block.tokens / warps.tokens, block.rows / warps.rows, block.terms / warps.terms};
  }
  [[nodiscard]] OCTAD_INLINE constexpr bool splits_k() const { return warps.terms > 1; }
  [[nodiscard]] OCTAD_INLINE constexpr bool has_integer_sums() const { return operands < Operands::kFloat8; }
  [[nodiscard]] OCTAD_INLINE constexpr bool has_float_tokens() const { return operands > Operands::kBFloat16; }
  [[nodiscard]] OCTAD_INLINE constexpr bool is_unscaled() const {
    return operands == Operands::kFloat16 || operands == Operands::kBFloat16;
  }

  // Scales are applied in one of three places: to weights as their units are decoded, to the finished sums, or as sums
  // move to float32 totals, run by run.

  [[nodiscard]] OCTAD_INLINE constexpr bool has_units() const { return operands >= Operands::kByUInt4; }
  [[nodiscard]] OCTAD_INLINE constexpr bool scales_last() const { return operands == Operands::kInt8Rows; }
  [[nodiscard]] OCTAD_INLINE constexpr bool has_runs() const {
    return !has_units() && !scales_last() && !is_unscaled();
  }

  [[nodiscard]] OCTAD_INLINE constexpr Coding coding() const {
    return operands == Operands::kByE2M1    ? Coding::kE2M1
           : operands == Operands::kByE4M3  ? Coding::kE4M3
           : operands == Operands::kByUInt8 ? Coding::kUInt8
                                            : Coding::kUInt4;
  }
  /// The most that a unit may have.
  [[nodiscard]] OCTAD_INLINE constexpr int groups() const {
    return operands == Operands::kByUInt4 ? 1 : operands == Operands::kByE2M1 ? 8 : 4;
  }
  /// With room for float32 scales, and for the zero points of integers.
  [[nodiscard]] OCTAD_INLINE constexpr int unit_bytes() const {
    return gpu_fragments::code_bytes_per_unit(coding()) +
           groups() * gpu_fragments::kUnitRows * (middle_of(coding()) != 0 ? 5 : 4);
  }
  [[nodiscard]] OCTAD_INLINE constexpr int units_per_stage() const {
    return block.rows / gpu_fragments::kUnitRows * (block.terms / kBlockSize);
  }

  // Shared memory holds a ring of weights and tokens, a ring of scales for each step, and what the epilogue needs of
  // each row and token. The sums of warps that split K meet in the finished ring.

  [[nodiscard]] OCTAD_INLINE constexpr int token_term_bytes() const { return has_float_tokens() ? 2 : 1; }
  [[nodiscard]] OCTAD_INLINE constexpr int weight_bytes() const {
    return has_units() ? round_up(units_per_stage() * unit_bytes(), 128) : block.rows * block.terms;
  }
  [[nodiscard]] OCTAD_INLINE constexpr int stage_bytes() const {
    return weight_bytes() + block.tokens * block.terms * token_term_bytes();
  }
  [[nodiscard]] OCTAD_INLINE constexpr int scales_per_step() const {
    return has_runs() ? block.rows + (has_float_tokens() ? 0 : block.tokens) : 0;
  }
  [[nodiscard]] OCTAD_INLINE constexpr int scale_stage_bytes() const {
    return block.terms / kStepTerms * scales_per_step() * 4;
  }
  /// A stage's last scales are read after its codes have been given up.
  [[nodiscard]] OCTAD_INLINE constexpr int scale_stages() const { return stages + 1; }
  [[nodiscard]] OCTAD_INLINE constexpr int scales_offset() const { return stages * stage_bytes(); }
  [[nodiscard]] OCTAD_INLINE constexpr int epilogue_offset() const {
    return scales_offset() + scale_stages() * scale_stage_bytes();
  }
  [[nodiscard]] OCTAD_INLINE constexpr int shared_bytes() const {
    return epilogue_offset() + (scales_last() ? 2 * block.rows + block.tokens : block.rows) * 4;
  }
};

/// Each pair of operands ends with its largest tile. Batch-invariant mode keeps to the tiles that sum as that one does.
// clang-format off
constexpr std::array kTiles = std::to_array<Tile>({
    {Operands::kInt8Rows, {16, 16, 512}, {1, 1, 4}, 3, 4},
    {Operands::kInt8Rows, {32, 32, 256}, {1, 1, 4}, 4, 3},
    {Operands::kInt8Rows, {64, 32, 256}, {2, 1, 4}, 4, 2},
    {Operands::kInt8Rows, {64, 64, 128}, {2, 2, 1}, 4, 3},
    {Operands::kInt8Rows, {128, 64, 64}, {2, 2, 1}, 6, 2},
    {Operands::kInt8Rows, {128, 128, 64}, {2, 2, 1}, 5, 2},
    {Operands::kInt8Rows, {128, 192, 64}, {2, 4, 1}, 4, 1},
    {Operands::kInt8Rows, {256, 128, 64}, {4, 2, 1}, 4, 1},

    {Operands::kInt8Blocks, {32, 32, 256}, {1, 2, 2}, 4, 3},
    {Operands::kInt8Blocks, {64, 64, 128}, {2, 2, 1}, 4, 2},
    {Operands::kInt8Blocks, {128, 128, 128}, {2, 4, 1}, 2, 1},

    {Operands::kFloat8, {16, 32, 256}, {1, 1, 4}, 4, 3},
    {Operands::kFloat8, {64, 64, 128}, {2, 2, 1}, 4, 2},

    {Operands::kFloat16ByFloat8, {16, 16, 256}, {1, 1, 4}, 4, 4},
    {Operands::kFloat16ByFloat8, {64, 32, 128}, {1, 2, 2}, 4, 2},
    {Operands::kFloat16ByFloat8, {64, 64, 128}, {1, 2, 2}, 3, 2},

    {Operands::kBFloat16ByFloat8, {16, 16, 256}, {1, 1, 4}, 4, 4},
    {Operands::kBFloat16ByFloat8, {64, 32, 128}, {1, 2, 2}, 4, 2},
    {Operands::kBFloat16ByFloat8, {64, 64, 128}, {1, 2, 2}, 3, 2},

    {Operands::kFloat16ByInt8, {16, 16, 256}, {1, 1, 4}, 4, 4},
    {Operands::kFloat16ByInt8, {64, 32, 128}, {1, 2, 2}, 4, 2},
    {Operands::kFloat16ByInt8, {64, 64, 128}, {1, 2, 2}, 3, 2},

    {Operands::kBFloat16ByInt8, {16, 16, 256}, {1, 1, 4}, 4, 4},
    {Operands::kBFloat16ByInt8, {64, 32, 128}, {1, 2, 2}, 4, 2},
    {Operands::kBFloat16ByInt8, {64, 64, 128}, {1, 2, 2}, 3, 2},

    {Operands::kByUInt4, {16, 32, 512}, {1, 2, 4}, 3, 3},
    {Operands::kByUInt4, {16, 32, 128}, {1, 2, 1}, 8, 4},
    {Operands::kByUInt4, {32, 64, 256}, {1, 2, 4}, 3, 2},
    {Operands::kByUInt4, {64, 128, 128}, {1, 4, 1}, 3, 3},
    {Operands::kByUInt4, {128, 128, 128}, {1, 4, 1}, 2, 2},

    {Operands::kByUInt4Finely, {16, 32, 512}, {1, 2, 4}, 3, 2},
    {Operands::kByUInt4Finely, {64, 64, 128}, {1, 4, 1}, 3, 3},

    {Operands::kByUInt8, {16, 16, 512}, {1, 1, 4}, 3, 2},
    {Operands::kByUInt8, {64, 64, 128}, {1, 4, 1}, 3, 2},

    {Operands::kByE4M3, {16, 16, 512}, {1, 1, 4}, 3, 2},
    {Operands::kByE4M3, {64, 64, 128}, {1, 4, 1}, 3, 2},

    {Operands::kByE2M1, {16, 32, 512}, {1, 2, 4}, 3, 2},
    {Operands::kByE2M1, {64, 64, 128}, {1, 4, 1}, 3, 3},
});

/// Those of grouped products, each pair's by rising tokens. Many experts fill the GPU, so no tile splits K, and all of a
/// pair give the same bits.
constexpr std::array kGroupedTiles = std::to_array<Tile>({
    {Operands::kInt8Rows, {16, 64, 128}, {1, 4, 1}, 4, 4},
    {Operands::kInt8Rows, {128, 128, 64}, {2, 2, 1}, 5, 2},
    {Operands::kInt8Blocks, {16, 64, 128}, {1, 4, 1}, 4, 4},
    {Operands::kInt8Blocks, {64, 64, 128}, {2, 2, 1}, 4, 2},
    {Operands::kFloat8, {32, 64, 128}, {1, 4, 1}, 4, 3},
    {Operands::kFloat16, {16, 64, 128}, {1, 4, 1}, 4, 4},
    {Operands::kFloat16, {128, 128, 64}, {2, 2, 1}, 5, 2},
    {Operands::kBFloat16, {16, 64, 128}, {1, 4, 1}, 4, 4},
    {Operands::kBFloat16, {128, 128, 64}, {2, 2, 1}, 5, 2},
    {Operands::kFloat16ByFloat8, {16, 64, 128}, {1, 4, 1}, 4, 4},
    {Operands::kFloat16ByFloat8, {64, 64, 128}, {2, 2, 1}, 3, 2},
    {Operands::kBFloat16ByFloat8, {16, 64, 128}, {1, 4, 1}, 4, 4},
    {Operands::kBFloat16ByFloat8, {64, 64, 128}, {2, 2, 1}, 3, 2},
    {Operands::kFloat16ByInt8, {32, 64, 128}, {1, 4, 1}, 4, 3},
    {Operands::kBFloat16ByInt8, {32, 64, 128}, {1, 4, 1}, 4, 3},

    {Operands::kByUInt4, {16, 64, 128}, {1, 4, 1}, 4, 5},
    {Operands::kByUInt4, {64, 128, 128}, {1, 4, 1}, 3, 3},
    {Operands::kByUInt4Finely, {16, 64, 128}, {1, 4, 1}, 4, 5},
    {Operands::kByUInt4Finely, {64, 64, 128}, {1, 4, 1}, 3, 3},
    {Operands::kByUInt8, {32, 64, 128}, {1, 4, 1}, 3, 4},
    {Operands::kByE4M3, {32, 64, 128}, {1, 4, 1}, 3, 4},
    {Operands::kByE2M1, {16, 64, 128}, {1, 4, 1}, 4, 5},
    {Operands::kByE2M1, {64, 64, 128}, {1, 4, 1}, 3, 3},
});
// clang-format on

template <class Tiles>
constexpr int first_with_units(const Tiles& tiles) {
  return static_cast<int>(std::ranges::find_if(tiles, &Tile::has_units) - tiles.begin());
}

constexpr int kFirstWithUnits = first_with_units(kTiles);

}  // namespace octad::cuda::sm80

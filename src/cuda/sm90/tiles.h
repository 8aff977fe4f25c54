// The compiled Hopper kernels, and the shared memory and registers that each needs. The planner and the kernels both
// read this; it needs no CUDA.
#pragma once

#include <array>
#include <cstdint>
#include <type_traits>

#include "cuda/device_properties.h"
#include "formats/block_scale.h"
#include "formats/portable.h"
#include "formats/weight_only.h"

namespace octad::cuda::sm90 {

enum class Family : uint8_t {
  /// Few tokens, as wgmma's narrow operand. Quantizes them itself where that pays.
  kDecode,
  /// Any number of tokens, as wgmma's 64-row operand.
  kTiled,
  /// Any number of 16-bit tokens, as the narrow operand. Decodes the weights in registers.
  kWeightOnly,
};

/// What a main loop multiplies, and when it moves the tensor cores' sums to float32.
enum class Summing : uint8_t {
  /// Every 128 terms, under a scale for each token and for each 128 weight rows.
  kE4M3,
  /// Only at the end: no scale changes along K.
  kInt8Throughout,
  /// As `kE4M3`.
  kInt8,
  /// Every 32, 64 or 128 terms, under a scale for each token and each weight row.
  kE4M3Finely,
  kInt8Finely,
  /// Only at the end. Both operands are 16-bit floats without scales, so a stage has 64 terms.
  kFloat16,
  kBFloat16,
  /// A few 16-bit tokens by weights that are decoded without their scales: every 128 terms, under a scale for each row.
  kScalingUInt4,
  kScalingUInt8,
  kScalingE4M3,
  /// 16-bit floats, whose sums are float32 throughout. The first has at most one group of weights in 128 terms.
  kDecodingUInt4,
  kDecodingUInt4Finely,
  kDecodingUInt8,
  kDecodingE4M3,
  kDecodingE2M1,
  /// MXFP8 weights that are not packed, by bfloat16.
  kDecodingMx,
  /// The same by a few MXFP8 tokens, on the FP8 tensor cores: every 32 terms. It shares the weight-only kernel.
  kMxCodes,
};

OCTAD_INLINE constexpr bool is_fine(Summing summing) {
  return summing == Summing::kE4M3Finely || summing == Summing::kInt8Finely;
}
OCTAD_INLINE constexpr bool is_unscaled(Summing summing) {
  return summing == Summing::kFloat16 || summing == Summing::kBFloat16;
}
OCTAD_INLINE constexpr bool sums_throughout(Summing summing) {
  return summing == Summing::kInt8Throughout || is_unscaled(summing);
}
OCTAD_INLINE constexpr bool is_decoding(Summing summing) { return summing >= Summing::kScalingUInt4; }
OCTAD_INLINE constexpr bool scales_sums(Summing summing) {
  return is_decoding(summing) && summing < Summing::kDecodingUInt4;
}
OCTAD_INLINE constexpr bool is_mx(Summing summing) { return summing >= Summing::kDecodingMx; }

/// The way that takes the same weights, and multiplies each by its scale.
OCTAD_INLINE constexpr Summing scaling_weights(Summing summing) {
  switch (summing) {
    case Summing::kScalingUInt4: return Summing::kDecodingUInt4;
    case Summing::kScalingUInt8: return Summing::kDecodingUInt8;
    case Summing::kScalingE4M3: return Summing::kDecodingE4M3;
    default: return summing;
  }
}

OCTAD_INLINE constexpr Coding coding_of(Summing summing) {
  const Summing decoding = scaling_weights(summing);
  return decoding == Summing::kDecodingUInt8                     ? Coding::kUInt8
         : decoding == Summing::kDecodingE4M3 || is_mx(decoding) ? Coding::kE4M3
         : decoding == Summing::kDecodingE2M1                    ? Coding::kE2M1
                                                                 : Coding::kUInt4;
}

/// The most that a lane meets.
OCTAD_INLINE constexpr int groups_per_stage(Summing decoding) {
  if (decoding <= Summing::kDecodingUInt4 || is_mx(decoding)) return 1;
  return decoding == Summing::kDecodingE2M1 ? 8 : 4;
}

/// What the tensor cores add up in, and what the main loop does.
template <Summing kSumming>
using PartialSum =
    std::conditional_t<kSumming == Summing::kE4M3 || kSumming == Summing::kE4M3Finely || is_unscaled(kSumming), float,
                       int>;
template <Summing kSumming>
using TotalSum = std::conditional_t<kSumming == Summing::kInt8Throughout, int, float>;

/// What one block computes: `tokens` by `rows` of the weights. All but tiled kernels take fewer rows too, in 16s.
struct Tile {
  Family family;
  int tokens;
  int rows;
  /// It is compiled for each `Summing` of its family up to this one.
  Summing last_summing;
  /// Has a warpgroup that quantizes later activations while the others multiply earlier ones.
  bool rolls = false;
  /// Is also compiled for operands that are both 16-bit floats.
  bool takes_floats = false;
  /// Is compiled only for packed codes of this width; 0 for any.
  int code_bits = 0;

  /// What it does for a problem that allows `summing`. With more tokens, a lane has as many sums as weights.
  [[nodiscard]] constexpr Summing summing_for(Summing summing) const {
    return tokens <= 32 ? summing : scaling_weights(summing);
  }

  [[nodiscard]] constexpr bool takes(Summing summing) const { return has(summing_for(summing)); }

  [[nodiscard]] constexpr bool has(Summing summing) const {
    if (is_unscaled(summing)) return takes_floats;
    if (summing != summing_for(summing)) return false;
    if (code_bits != 0 && bits_of(coding_of(summing)) != code_bits) return false;
    return is_decoding(summing) == (family == Family::kWeightOnly) && summing <= last_summing;
  }
};

// clang-format off
constexpr std::array kTiles = [] {
  using enum Family;
  using enum Summing;
  return std::to_array<Tile>({
      {kDecode, 8, 128, kInt8}, {kDecode, 16, 128, kInt8}, {kDecode, 32, 128, kInt8},

      {kTiled, 64, 32, kInt8Throughout}, {kTiled, 64, 48, kInt8Throughout}, {kTiled, 64, 64, kInt8Finely},
      {kTiled, 64, 96, kInt8Throughout}, {kTiled, 64, 112, kInt8Throughout}, {kTiled, 64, 128, kInt8},

      {kTiled, 128, 64, kInt8}, {kTiled, 128, 96, kInt8Throughout}, {kTiled, 128, 112, kInt8Throughout},
      {kTiled, 128, 128, kInt8Finely}, {kTiled, 128, 160, kInt8Throughout}, {kTiled, 128, 192, kInt8},

      {kTiled, 256, 112, kInt8Throughout}, {kTiled, 256, 128, kInt8Throughout},

      {kTiled, 128, 192, kE4M3, true}, {kTiled, 256, 128, kE4M3, true},

      {kWeightOnly, 8, 128, kScalingUInt4}, {kWeightOnly, 16, 128, kMxCodes},
      {kWeightOnly, 32, 128, kDecodingUInt4}, {kWeightOnly, 64, 128, kDecodingMx},
      {kWeightOnly, 128, 128, kDecodingMx},
      {kWeightOnly, 64, 256, kDecodingUInt4}, {kWeightOnly, 128, 256, kDecodingMx},
  });
}();

/// Those of grouped products, each family's by rising tokens. Only decode blocks take fewer than `rows`.
constexpr std::array kGroupedTiles = [] {
  using enum Family;
  using enum Summing;
  return std::to_array<Tile>({
      {kDecode, 8, 128, kInt8},

      {kTiled, 64, 128, kInt8, false, true},
      {kTiled, 128, 128, kInt8Finely, false, true},
      {kTiled, 256, 128, kInt8Throughout, false, true},

      {kWeightOnly, 16, 128, kDecodingE2M1}, {kWeightOnly, 64, 128, kDecodingE2M1},
      {kWeightOnly, 128, 128, kDecodingE2M1, false, false, 8}, {kWeightOnly, 128, 256, kDecodingE2M1, false, false, 4},
  });
}();
// clang-format on

constexpr const Tile& tile_of(size_t instance, bool is_grouped) {
  return is_grouped ? kGroupedTiles.at(instance) : kTiles.at(instance);
}

/// A tiled kernel loads a bundle's tokens in up to this many boxes, and leaves out those that it does not reach.
constexpr int kBoxesPerBundle = 4;

constexpr int kWarpgroupThreads = 128;
/// wgmma's tall operand is a strip of 64 rows, of which each warp holds a fragment of 16.
constexpr int kStripRows = 64;
constexpr int kFragmentRows = 16;

/// CUDA keeps this much shared memory for itself.
constexpr int kReservedSharedBytesPerBlock = 1024;

/// With more, the barriers would cost two decode blocks that share an SM a stage each.
constexpr int kMaxStages = 31;
/// A full and an empty barrier for each stage, and one for the sum over K.
constexpr int kBarrierBytes = (2 * kMaxStages + 2) * 8;

/// One quad of sums from each lane of a warp. Blocks exchange partial sums in parcels of a few.
constexpr int kQuadBytes = 32 * 16;
constexpr int kMaxParcelQuads = 4;

/// Room for the partial sums that a block receives, however K is split.
OCTAD_INLINE constexpr int sum_buffer_bytes(int tokens, int rows) {
  return tokens * rows * 4 + (kMaxClusterBlocks - 1) * kMaxParcelQuads * kQuadBytes;
}

/// Shared memory of a decode kernel: a ring of weight tiles, a chunk of activations, their scales, the barriers, and
/// any final scales (final_scales.cuh).
struct DecodeLayout {
  static constexpr int kConsumerThreads = 2 * kWarpgroupThreads;
  static constexpr int kThreads = kConsumerThreads + 32;
  /// The most with which two blocks share an SM.
  static constexpr int kRegisters = 96;
  /// Groups of 128 activations in a chunk.
  static constexpr int kChunkGroups = 128;
  static constexpr int kMostTokens = 32;

  int rows;
  int stages;
  bool has_final_scales = false;

  /// Enough weights on their way to keep an SM's share of memory busy.
  static OCTAD_INLINE constexpr int stages_in_flight(int rows) { return ceil_div(48 * 1024, rows * kBlockSize); }

  [[nodiscard]] OCTAD_INLINE constexpr int stage_bytes() const { return rows * kBlockSize; }
  [[nodiscard]] OCTAD_INLINE constexpr int chunk_offset() const { return stages * stage_bytes(); }
  [[nodiscard]] OCTAD_INLINE constexpr int scales_offset() const { return chunk_offset() + kChunkGroups * kBlockSize; }
  [[nodiscard]] OCTAD_INLINE constexpr int barriers_offset() const { return scales_offset() + kChunkGroups * 4; }
  [[nodiscard]] OCTAD_INLINE constexpr int final_scales_offset() const { return barriers_offset() + kBarrierBytes; }
  [[nodiscard]] OCTAD_INLINE constexpr int bytes() const {
    return final_scales_offset() + (has_final_scales ? (kMostTokens + rows) * 4 : 0);
  }
};

/// Shared memory of a tiled kernel: a ring of token and weight tiles, the output on its way out, a ring of scales,
/// the barriers, any final scales. A block with only one tile to compute stages its output in the finished ring
/// instead.
struct TiledLayout {
  static constexpr int kFewestProducerRegisters = 40;
  static constexpr int kFewestConsumerRegisters = 88;
  static constexpr int kQuantizerRegisters = 56;
  /// The blocks of a token that a quantizing warp does at a time.
  static constexpr int kRollingBlocks = 16;
  static constexpr int kWeightScaleSlots = 8;
  /// The most runs of terms with scales of their own in a stage.
  static constexpr int kFineRuns = 4;

  int tokens;
  int rows;
  bool rolls = false;
  bool is_fine = false;
  int stages = 0;
  bool is_persistent = false;
  bool has_final_scales = false;
  /// Each warp stores its own sums, 64 columns of a fragment at a time. That takes longer, but leaves the ring more
  /// room.
  bool stores_by_warps = false;

  static constexpr int kWarpOutputBytes = kFragmentRows * kBlockSize;

  [[nodiscard]] OCTAD_INLINE constexpr int consumer_groups() const { return tokens == kStripRows ? 1 : 2; }
  [[nodiscard]] OCTAD_INLINE constexpr int groups() const { return consumer_groups() + (rolls ? 2 : 1); }
  [[nodiscard]] OCTAD_INLINE constexpr int strips_per_group() const { return tokens / kStripRows / consumer_groups(); }
  [[nodiscard]] OCTAD_INLINE constexpr int threads() const { return groups() * kWarpgroupThreads; }

  /// Where a second warpgroup is missing or too quickly done to hide a product's latency, each has two in flight.
  [[nodiscard]] OCTAD_INLINE constexpr int stages_at_once() const { return tokens * rows <= kStripRows * 128 ? 2 : 1; }

  /// Registers of each thread at launch; the producers then hand their surplus to the consumers. These need their
  /// totals, the partial sums in flight, the scales, and some for addresses.
  [[nodiscard]] OCTAD_INLINE constexpr int launch_registers() const {
    if (rolls) return 128;
    const int wanted = (strips_per_group() + stages_at_once()) * rows / 2 + (weight_scales() > 3 || is_fine ? 40 : 24);
    const int each = round_up(wanted < kFewestConsumerRegisters ? kFewestConsumerRegisters : wanted, 8);
    return round_up(ceil_div(each * consumer_groups() + kFewestProducerRegisters, groups()), 8);
  }
  [[nodiscard]] OCTAD_INLINE constexpr int consumer_registers() const {
    return (shared_registers() - kFewestProducerRegisters) / consumer_groups() / 8 * 8;
  }
  [[nodiscard]] OCTAD_INLINE constexpr int producer_registers() const {
    return shared_registers() - consumer_registers() * consumer_groups();
  }

  /// Tiles start at multiples of `rows`, so each run of this many of their rows lies in one block of scales.
  [[nodiscard]] OCTAD_INLINE constexpr int rows_per_scale() const { return largest_power_of_two_factor(kBlockSize); }
  [[nodiscard]] OCTAD_INLINE constexpr int weight_scales() const { return rows / rows_per_scale(); }
  /// The width of the boxes in which TMA writes the output.
  [[nodiscard]] OCTAD_INLINE constexpr int box_cols() const { return largest_power_of_two_factor(64); }

  [[nodiscard]] OCTAD_INLINE constexpr int stage_bytes() const { return (tokens + rows) * kBlockSize; }
  [[nodiscard]] OCTAD_INLINE constexpr int scale_stage_bytes() const {
    return (is_fine ? kFineRuns * (tokens + rows) : tokens + kWeightScaleSlots) * 4;
  }
  [[nodiscard]] OCTAD_INLINE constexpr int output_bytes() const {
    return stores_by_warps ? 4 * consumer_groups() * kWarpOutputBytes : tokens * rows * 2;
  }
  [[nodiscard]] OCTAD_INLINE constexpr int ring_bytes() const { return stages * stage_bytes(); }
  [[nodiscard]] OCTAD_INLINE constexpr int output_offset() const { return is_persistent ? ring_bytes() : 0; }
  [[nodiscard]] OCTAD_INLINE constexpr int scales_offset() const {
    return ring_bytes() + (is_persistent ? output_bytes() : 0);
  }
  [[nodiscard]] OCTAD_INLINE constexpr int barriers_offset() const {
    return scales_offset() + stages * scale_stage_bytes();
  }
  /// Each warpgroup has its own copy of the weights' final scales, after the tokens'.
  [[nodiscard]] OCTAD_INLINE constexpr int final_scales_offset() const { return barriers_offset() + kBarrierBytes; }
  [[nodiscard]] OCTAD_INLINE constexpr int bytes() const {
    return final_scales_offset() + (has_final_scales ? (tokens + consumer_groups() * rows) * 4 : 0);
  }

 private:
  // What the consumers and the producers have between them.
  [[nodiscard]] OCTAD_INLINE constexpr int shared_registers() const {
    return launch_registers() * groups() - (rolls ? kQuantizerRegisters : 0);
  }
  [[nodiscard]] OCTAD_INLINE constexpr int largest_power_of_two_factor(int limit) const {
    return (rows | limit) & -(rows | limit);
  }
};

/// Shared memory of a weight-only kernel: a ring of token tiles, the output on its way out, a ring of packed units, the
/// barriers. A block with only one tile to compute stages its output in the finished rings instead.
struct WeightOnlyLayout {
  static constexpr int kConsumerThreads = 2 * kWarpgroupThreads;
  static constexpr int kThreads = kConsumerThreads + kWarpgroupThreads;
  static constexpr int kProducerRegisters = 32;

  int tokens;
  int rows;
  int groups_per_stage;
  /// Of a stage: codes, scales and zero points.
  int row_bytes = 0;
  int stages = 0;
  bool is_persistent = false;

  [[nodiscard]] OCTAD_INLINE constexpr int strips_per_group() const { return ceil_div(rows, 2 * kStripRows); }
  [[nodiscard]] OCTAD_INLINE constexpr bool can_store_by_tma() const { return tokens % 16 == 0; }

  /// Two blocks share an SM where the sums leave room, so that the next layer's weights arrive while this one ends.
  [[nodiscard]] OCTAD_INLINE constexpr int launch_registers() const {
    return strips_per_group() * tokens <= (groups_per_stage == 1 ? 64 : 16) ? 80 : 168;
  }
  [[nodiscard]] OCTAD_INLINE constexpr int consumer_registers() const {
    return (3 * launch_registers() - kProducerRegisters) / 2 / 8 * 8;
  }

  [[nodiscard]] OCTAD_INLINE constexpr int token_stage_bytes() const { return tokens * kBlockSize * 2; }
  [[nodiscard]] OCTAD_INLINE constexpr int weight_stage_bytes() const { return rows * row_bytes; }
  [[nodiscard]] OCTAD_INLINE constexpr int stage_bytes() const { return token_stage_bytes() + weight_stage_bytes(); }
  [[nodiscard]] OCTAD_INLINE constexpr int output_offset() const {
    return is_persistent ? stages * token_stage_bytes() : 0;
  }
  [[nodiscard]] OCTAD_INLINE constexpr int weights_offset() const {
    return stages * token_stage_bytes() + (is_persistent ? tokens * rows * 2 : 0);
  }
  [[nodiscard]] OCTAD_INLINE constexpr int barriers_offset() const {
    return weights_offset() + stages * weight_stage_bytes();
  }
  [[nodiscard]] OCTAD_INLINE constexpr int bytes() const { return barriers_offset() + kBarrierBytes; }
};

}  // namespace octad::cuda::sm90

// Instantiates every micro-kernel of the products for one vector type.
#pragma once

#include <iterator>
#include <utility>

#include "cpu/kernels/dot.h"
#include "cpu/kernels/finish.h"
#include "cpu/kernels/multiply.h"

namespace octad::cpu::kernels {

template <class V, class Decoder, int kTokens>
consteval TileKernel tile_kernel() {
  constexpr int kPanels = Decoder::kVectors * V::kLanes / kPanelRows;
  static_assert(kMaxTilePanels % kPanels == 0 && kTokens <= kMaxTileTokens);
  return {multiply<V, Decoder, kTokens>, kPanels};
}

/// `Tiling` has the panels of the streaming kernel for 1, 2, ... tokens, the shape of the largest blocked one, and
/// the most tokens of a dot kernel.
template <class V, class Tiling>
consteval Kernels make_table(const RowKernels* rows, decltype(Kernels::interleave) interleave) {
  constexpr int kPanels = Tiling::kBlockedPanels;
  constexpr int kStreamingTokens = std::size(Tiling::kStreamingPanels);
  static_assert(kPanels <= kMaxDecodedPanels && Tiling::kDotTokens <= kMaxDotTokens);
  Kernels table{};
  table.rows = rows;
  table.finish = finish<V>;
  table.interleave = interleave;
  table.streaming_tokens = kStreamingTokens;
  table.blocked_tokens = Tiling::kBlockedTokens;
  table.dot_tokens = Tiling::kDotTokens;
  table.lanes = V::kLanes;
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    ((table.streaming[kIndex] = tile_kernel<V, E4M3Decoder<V, Tiling::kStreamingPanels[kIndex]>, kIndex + 1>()), ...);
  }
  (std::make_integer_sequence<int, kStreamingTokens>{});
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    ((table.blocked_first[kIndex] = tile_kernel<V, Keeping<V, E4M3Decoder<V, kPanels>>, kIndex + 1>()), ...);
    ((table.blocked_rest[kIndex] = tile_kernel<V, Kept<V, kPanels, kIndex + 1>, kIndex + 1>()), ...);
  }
  (std::make_integer_sequence<int, Tiling::kBlockedTokens>{});
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    ((table.dot[kIndex] = dot<V, E4M3RowDecoder<V>, kIndex + 1>), ...);
  }
  (std::make_integer_sequence<int, Tiling::kDotTokens>{});
  return table;
}

}  // namespace octad::cpu::kernels

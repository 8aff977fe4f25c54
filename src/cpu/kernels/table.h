// Instantiates every micro-kernel for one vector type.
#pragma once

#include <iterator>
#include <utility>

#include "cpu/kernels/multiply.h"
#include "cpu/kernels/rows.h"

namespace octad::cpu::kernels {

template <class V, template <class, int> class Decoder, int kPanels, int kTokens>
consteval TileKernel tile_kernel() {
  static_assert(kMaxTilePanels % kPanels == 0 && kTokens <= kMaxTileTokens);
  return {multiply<V, Decoder<V, kPanels>, kTokens>, kPanels};
}

/// `Tiling` has the panels of the streaming kernel for 1, 2, ... tokens, and the shape of the largest blocked one.
template <class V, class Tiling>
consteval Kernels make_table(decltype(Kernels::interleave) interleave) {
  constexpr int kPanels = Tiling::kBlockedPanels;
  constexpr int kStreamingTokens = std::size(Tiling::kStreamingPanels);
  Kernels table{};
  table.convert = convert<V>;
  table.finish = finish<V>;
  table.raise_amax = raise_amax<V>;
  table.encode = encode<V>;
  table.interleave = interleave;
  table.streaming_tokens = kStreamingTokens;
  table.decode = {decode<V, E4M3Decoder<V, kPanels>, DecodedWeights<V, kPanels>>, kPanels};
  table.blocked_tokens = Tiling::kBlockedTokens;
  table.lanes = V::kLanes;
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    ((table.streaming[kIndex] = tile_kernel<V, E4M3Decoder, Tiling::kStreamingPanels[kIndex], kIndex + 1>()), ...);
  }
  (std::make_integer_sequence<int, kStreamingTokens>{});
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    ((table.blocked[kIndex] = tile_kernel<V, DecodedWeights, kPanels, kIndex + 1>()), ...);
  }
  (std::make_integer_sequence<int, Tiling::kBlockedTokens>{});
  return table;
}

}  // namespace octad::cpu::kernels

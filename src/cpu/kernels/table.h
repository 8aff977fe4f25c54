// Instantiates the micro-kernels of the products for one vector type.
//
// A `Tiling` has the panels of the streaming kernel for 1, 2, ... tokens, the shape of the largest blocked one, and
// the most tokens of a dot kernel.
#pragma once

#include <iterator>
#include <utility>

#include "cpu/kernels/dot.h"
#include "cpu/kernels/finish.h"
#include "cpu/kernels/groups.h"
#include "cpu/kernels/multiply.h"

namespace octad::cpu::kernels {

/// Calls `body.operator()<tokens>()` for 1 to `kMost` tokens.
template <int kMost, class Body>
constexpr void for_each_height(const Body& body) {
  if constexpr (kMost > 0) {
    body.template operator()<kMost>();
    for_each_height<kMost - 1>(body);
  }
}

template <class Decoder, int kTokens>
constexpr TileKernel tile_kernel() {
  constexpr int kPanels = Decoder::kVectors * Decoder::Arithmetic::Vector::kLanes / kPanelRows;
  static_assert(kMaxTilePanels % kPanels == 0 && kTokens <= kMaxTileTokens);
  return {multiply<Decoder, kTokens>, kPanels};
}

/// The streaming and blocked kernels of `Decoder<Lanes, panels>`.
template <template <class, int> class Decoder, class Lanes, class Tiling>
consteval Multiplier tile_kernels() {
  constexpr int kPanels = Tiling::kBlockedPanels;
  constexpr int kStreamingTokens = std::size(Tiling::kStreamingPanels);
  static_assert(kPanels <= kMaxDecodedPanels && Tiling::kDotTokens <= kMaxDotTokens);
  using Blocked = Decoder<Lanes, kPanels>;
  Multiplier table{};
  table.streaming_tokens = kStreamingTokens;
  table.blocked_tokens = Tiling::kBlockedTokens;
  table.dot_tokens = Tiling::kDotTokens;
  for_each_height<kStreamingTokens>([&]<int kTokens>() {
    table.streaming[kTokens - 1] = tile_kernel<Decoder<Lanes, Tiling::kStreamingPanels[kTokens - 1]>, kTokens>();
  });
  for_each_height<Tiling::kBlockedTokens>([&]<int kTokens>() {
    table.blocked_first[kTokens - 1] = tile_kernel<Keeping<Blocked>, kTokens>();
    table.blocked_rest[kTokens - 1] = tile_kernel<Kept<typename Blocked::Arithmetic, kPanels, kTokens>, kTokens>();
  });
  return table;
}

template <class V, class Tiling, template <class, int> class Decoder>
consteval Multiplier float_tile_kernels(int exponent) {
  Multiplier table = tile_kernels<Decoder, V, Tiling>();
  table.name = "float32 FMAs";
  table.terms_per_cycle = 2 * V::kLanes;
  table.operand = DType::kFloat32;
  table.decoder_exponent = exponent;
  return table;
}

template <class V, class Tiling, DType kWeights, template <class, int> class Decoder, class RowDecoder>
consteval Multiplier make_float_multiplier() {
  Multiplier table = float_tile_kernels<V, Tiling, Decoder>(decoder_exponent(kWeights));
  table.dot_order = RowDecoder::kOrder;
  for_each_height<Tiling::kDotTokens>(
      [&]<int kTokens>() { table.dot[kTokens - 1] = float_dot<V, RowDecoder, kTokens>; });
  return table;
}

/// `IntegerArithmetic` says what `Q` is. Dot kernels get no spills, so `DotQ` may not saturate.
template <class Q, class Tiling, class DotQ = Q>
consteval Multiplier make_integer_multiplier(const char* name, int terms_per_cycle) {
  Multiplier table = tile_kernels<QuadDecoder, Q, Tiling>();
  table.name = name;
  table.terms_per_cycle = terms_per_cycle;
  table.operand = DType::kInt8;
  table.weight_offset = Q::kWeightOffset;
  table.dot_weight_offset = DotQ::kWeightOffset;
  if constexpr (Q::kSaturates) table.add_spills = add_spills<Q>;
  for_each_height<Tiling::kDotTokens>([&]<int kTokens>() { table.dot[kTokens - 1] = integer_dot<DotQ, kTokens>; });
  return table;
}

template <class V, class Tiling>
consteval Kernels make_table(const RowKernels* rows, decltype(Kernels::interleave) interleave,
                             const Multiplier* integers, const LevelMultipliers* levels,
                             const Multiplier* integer_dots = nullptr, const LevelMultipliers* level_dots = nullptr) {
  using enum DType;
  return {rows,
          finish<V>,
          interleave,
          widen_groups<V>,
          {make_float_multiplier<V, Tiling, kE4M3, Fp8Decoder, Fp8RowDecoder<V, kE4M3>>(),
           make_float_multiplier<V, Tiling, kE4M3Fnuz, Fp8Decoder, Fp8RowDecoder<V, kE4M3Fnuz>>(),
           make_float_multiplier<V, Tiling, kInt8, Int8Decoder, PlainRowDecoder<V, kInt8>>(),
           make_float_multiplier<V, Tiling, kFloat16, Halves<kFloat16>::Decoder, PlainRowDecoder<V, kFloat16>>(),
           make_float_multiplier<V, Tiling, kBFloat16, Halves<kBFloat16>::Decoder, PlainRowDecoder<V, kBFloat16>>(),
           integers, integer_dots, levels, level_dots}};
}

}  // namespace octad::cpu::kernels

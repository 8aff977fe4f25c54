// The kernel of x86/byte_limbs.h with `vpdpbusd`, for `kMaxTilePanels`.
#pragma once

#include <cstdint>

#include "cpu/avx512/vnni.h"
#include "cpu/x86/byte_limbs.h"

namespace octad::cpu::avx512 {

template <Coding kCoding>
void multiply_byte_limbs(const Tile& shared_tile) {
  using Bits = Vector::Bits;
  using L = kernels::Levels<Vector, kCoding>;
  static_assert(Vector::kLanes == kPanelRows);
  Tile tile = shared_tile;  // A vector store may alias anything, and would make the compiler read it again.
  alignas(kCacheLineBytes) Word limbs[kChunkWords];
  x86::split_activations(tile.activations, tile.depth, limbs);

  Vector::Floats sums[kMaxTilePanels];
  OCTAD_UNROLL
  for (int64_t panel = 0; panel < kMaxTilePanels; ++panel) sums[panel] = Vector::load(tile.sums + panel * kPanelRows);
  int64_t k = 0;
  do {
    Bits low[kMaxTilePanels];
    Bits high[kMaxTilePanels] = {};
    // The rows of E2M1 all have the same zero point.
    constexpr bool kSharesZero = kCoding == Coding::kE2M1;
    const Bits offset = kernels::splat<Vector>(tile.token_scales->offset * (kSharesZero ? kE2M1Zero : 1));
    OCTAD_UNROLL
    for (int64_t panel = 0; panel < kMaxTilePanels; ++panel) {
      low[panel] = kSharesZero ? offset : offset * kernels::load_as<Bits>(tile.zeros + panel * kPanelRows);
    }
    const int64_t end = k + tile.group_cols < tile.depth ? k + tile.group_cols : tile.depth;
    do {
      Bits line_limbs[kernels::kRoundWords];
      OCTAD_UNROLL
      for (int i = 0; i < kernels::kRoundWords; ++i) line_limbs[i] = kernels::splat<Vector>(limbs[k / 2 + i]);
      // On Zen 5, fetching to L2 is up to 15% slower.
      L::template prefetch_line<kMaxTilePanels, kernels::CacheLevel::kL1>(tile, k);
      OCTAD_UNROLL
      for (int panel = 0; panel < kMaxTilePanels; ++panel) {
        const Bits words = L::words(tile, k, panel);
        OCTAD_UNROLL
        for (int nibble = 0; nibble < 2; ++nibble) {
          const Bits levels = L::of_bytes(words >> nibble * 4 & 0x0f0f0f0f);
          add_byte_products(low[panel], levels, line_limbs[nibble]);
          add_byte_products(high[panel], levels, line_limbs[2 + nibble]);
        }
      }
      k += kernels::kRoundCols;
    } while (k < end);
    OCTAD_UNROLL
    for (int64_t panel = 0; panel < kMaxTilePanels; ++panel) {
      const auto whole = reinterpret_cast<kernels::Ints<Vector>>(low[panel] + (high[panel] << 8));
      sums[panel] = Vector::fma(kernels::floats_of_ints<Vector>(whole) * tile.token_scales->scale,
                                Vector::load(tile.scales + panel * kPanelRows), sums[panel]);
    }
    tile.scales += kSumsStride;
    tile.zeros += kSumsStride;
    tile.token_scales += tile.token_scale_stride;
  } while (k < tile.depth);
  OCTAD_UNROLL
  for (int64_t panel = 0; panel < kMaxTilePanels; ++panel) Vector::store(tile.sums + panel * kPanelRows, sums[panel]);
}

}  // namespace octad::cpu::avx512

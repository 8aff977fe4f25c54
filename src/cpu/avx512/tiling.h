#pragma once

namespace octad::cpu::avx512 {

/// A panel is one vector wide. Decoding takes the same two ports as the products, so streaming pays for as many tokens
/// as the registers hold. The blocked tile has 24 sums, and its decoded weights take half of a 32 KiB L1.
struct Tiling {
  static constexpr int kStreamingPanels[] = {4, 4, 4, 4, 2, 2, 2, 2, 2, 2, 2, 2};
  static constexpr int kBlockedPanels = 2;
  static constexpr int kBlockedTokens = 12;
  static constexpr int kDotTokens = 5;
};

}  // namespace octad::cpu::avx512

// The kernel of x86/byte_limbs.h with `vpmaddubsw`.
#pragma once

#include <immintrin.h>

#include <cstddef>
#include <cstdint>

#include "cpu/avx2/vector.h"
#include "cpu/x86/byte_limbs.h"

namespace octad::cpu::avx2 {

/// `kWordKernel` takes a segment that ends in the middle of a run.
template <Coding kCoding, auto kWordKernel>
class ByteLimbs {
 public:
  /// For `kMaxTilePanels`.
  static void multiply(const Tile& shared_tile) {
    if (shared_tile.depth % kRunCols != 0) return kWordKernel(shared_tile);
    Tile tile = shared_tile;  // A vector store may alias anything, and would make the compiler read it again.
    alignas(kCacheLineBytes) Word limbs[kChunkWords];
    x86::split_activations(tile.activations, tile.depth, limbs);
    tile.activations = limbs;
    const Word* last = limbs + tile.depth / 2;
    do {
      const Word* end = last - tile.activations > tile.group_cols / 2 ? tile.activations + tile.group_cols / 2 : last;
      Bits sums[kVectors];
      add_run<true>(tile, sums);
      while (tile.activations != end) add_run<false>(tile, sums);
      const float unit = tile.token_scales->scale;
      OCTAD_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const auto sum = kernels::floats_of_ints<Vector>(reinterpret_cast<kernels::Ints<Vector>>(sums[v]));
        kernels::add_scaled<Vector>(tile, 0, v, sum * unit);
      }
      tile.scales += kSumsStride;
      tile.zeros += kSumsStride;
      tile.token_scales += tile.token_scale_stride;
    } while (tile.activations != last);
  }

 private:
  using Bits = Vector::Bits;
  using L = kernels::Levels<Vector, kCoding>;

  static constexpr int kVectors = kMaxTilePanels * kPanelRows / Vector::kLanes;
  /// Two lines, whose limbs take eight registers while the rows pass. Their products are summed in two int16 a row.
  static constexpr int kRunCols = 2 * L::kCols;
  static constexpr int kRunWords = kRunCols / 2;
  static_assert(kRunCols == kLeastGroupCols && kRunCols / 2 * (2 * kE2M1Zero) * 128 <= INT16_MAX);

  /// In place and in the order written, as `Vector::accumulate` is.
  static OCTAD_INLINE void accumulate(Bits& sums, Bits levels, Bits limbs, bool is_first) {
    if (is_first) {
      asm volatile("vpmaddubsw %2, %1, %0" : "=x"(sums) : "x"(levels), "x"(limbs));
    } else {
      Bits products;
      asm volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+x"(sums), "=x"(products) : "x"(levels), "x"(limbs));
    }
  }

  /// The factors stay in memory, since no register is left for them.
  template <uint32_t kFactor>
  static OCTAD_INLINE Bits widen(Bits sums) {
    static constexpr Bits kFactors = Bits{} + kFactor * 0x10001;
    asm volatile("vpmaddwd %1, %0, %0" : "+x"(sums) : "m"(kFactors));
    return sums;
  }

  /// Each nibble comes straight from memory by one instruction, and the high one then moves down.
  static OCTAD_INLINE Bits load_levels(const uint8_t* codes, int nibble) {
    const Bits mask = kernels::splat<Vector>(0x0f0f0f0f);
    const auto& words = *reinterpret_cast<const __m256i_u*>(codes);
    Bits masked;
    if (nibble == 0) {
      asm("vpand %2, %1, %0" : "=x"(masked) : "x"(mask), "m"(words));
    } else {
      asm("vpandn %2, %1, %0" : "=x"(masked) : "x"(mask), "m"(words));
    }
    return L::of_bytes(masked >> nibble * 4);
  }

  /// Moves the tile's codes and activations on.
  template <bool kStartsGroup>
  static OCTAD_INLINE void add_run(Tile& tile, Bits (&sums)[kVectors]) {
    // Otherwise the compiler keeps a pointer for each load, and most of them on the stack.
    asm(""
        : "+r"(tile.activations), "+r"(tile.codes[0]), "+r"(tile.codes[1]), "+r"(tile.codes[2]), "+r"(tile.codes[3]));
    Bits limbs[kRunWords];
    OCTAD_UNROLL
    for (int i = 0; i < kRunWords; ++i) limbs[i] = kernels::splat<Vector>(tile.activations[i]);
    // The rows of E2M1 all have the same zero point.
    constexpr bool kSharesZero = kCoding == Coding::kE2M1;
    const Bits offset = kernels::splat<Vector>(tile.token_scales->offset * (kSharesZero ? kE2M1Zero : 1));
    OCTAD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      // One line for each that is read, and not in bursts, which stall.
      kernels::prefetch<kernels::CacheLevel::kL2>(tile.codes[v / 2] + v % 2 * kCacheLineBytes,
                                                  tile.prefetch_offset_bytes);
      Bits low;
      Bits high;
      OCTAD_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int line = i / 2;
        const int nibble = i % 2;
        const Bits levels = load_levels(L::address(tile, line * L::kCols, v), nibble);
        accumulate(low, levels, limbs[4 * line + nibble], i == 0);
        accumulate(high, levels, limbs[4 * line + 2 + nibble], i == 0);
      }
      if constexpr (kStartsGroup) {
        sums[v] = kSharesZero ? offset : offset * kernels::load_as<Bits>(tile.zeros + v * Vector::kLanes);
      }
      sums[v] += widen<1>(low) + widen<256>(high);
    }
    kernels::keep_in_memory(sums);
    tile.activations += kRunWords;
    OCTAD_UNROLL
    for (const uint8_t*& codes : tile.codes) codes += ptrdiff_t{2} * kCacheLineBytes;
  }
};

}  // namespace octad::cpu::avx2

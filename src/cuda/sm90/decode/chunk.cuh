// How the consumers of a decode kernel bring activations into shared memory: a chunk of 128 groups at a time.
//
// A chunk is one tile of `kTokens` rows for each of its blocks of 128 terms. A team of 8 lanes (group.cuh) keeps to one
// block and takes four tokens, in four passes; passes beyond the last token are skipped. Their rows keep whatever was
// there: a token is a column of the product, and those columns are not stored.
#pragma once

#include <cstdint>

#include "cuda/ptx/shared.cuh"
#include "cuda/quantize/group.cuh"
#include "cuda/sm90/params.h"

namespace octad::cuda::sm90 {

/// `kE4M3` stands for codes of either type.
template <int kTokens, DType kType>
class Chunk {
 public:
  static constexpr int kBlocks = DecodeLayout::kChunkGroups / kTokens;
  static constexpr int kTileBytes = kTokens * kBlockSize;

  /// For the `blocks` blocks of terms from `first_block` on. Rows are aligned, and K is a multiple of 8.
  __device__ __forceinline__ Chunk(const KernelParams& p, int first_block, int blocks)
      : values_(p.a.values),
        scales_(p.token_scales),
        tokens_(static_cast<int>(values_.rows)),
        col_((first_block + own_block()) * kBlockSize + piece_column(0)),
        end_col_(min((first_block + blocks) * kBlockSize, static_cast<int>(values_.cols))),
        row_(static_cast<const Bits*>(values_.data) + token_of(0) * values_.row_stride) {}

  /// Starts to read the next chunk into registers.
  __device__ __forceinline__ void fetch() {
    const Bits* source = row_ + col_;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass, source += kTokensPerPass * values_.row_stride) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const int offset = half * kBlockSize / kHalves;
        const bool exists = token_of(pass) < tokens_ && col_ + offset < end_col_;
        pieces_[pass][half] = exists ? Piece<kType>::load_aligned(source + offset) : Piece<kType>{};
      }
    }
    if constexpr (kType == DType::kE4M3) {
      const int token = token_of(Scales::own_group());
      const bool has_scale = scales_.data != nullptr && token < tokens_ && col_ - piece_column(0) < end_col_;
      scale_ = has_scale ? *reinterpret_cast<const float*>(scales_.at(token, col_ / kBlockSize)) : 1;
    }
    col_ += kBlocks * kBlockSize;
  }

  /// Writes what was fetched, as codes and scales, for wgmma to read after the next barrier.
  __device__ __forceinline__ void stage(uint32_t tiles, uint32_t scales) {
    if constexpr (kType == DType::kE4M3) {
      write(tiles, scales, scale_, [&](int pass, int half) { return pieces_[pass][half]; });
    } else {
      const Scales found(pieces_);
      write(tiles, scales, found.own_scale(),
            [&](int pass, int half) { return encode(pieces_[pass][half], found.inverse(pass)); });
    }
    ptx::fence_for_async_readers();
  }

 private:
  using Bits = typename Piece<kType>::Bits;
  static constexpr int kTeams = DecodeLayout::kConsumerThreads / kTeamLanes;
  static constexpr int kPasses = DecodeLayout::kChunkGroups / kTeams;
  static constexpr int kTokensPerPass = kTokens / kPasses;
  using Scales = TeamScales<kPasses>;

  static __device__ __forceinline__ int own_block() { return static_cast<int>(threadIdx.x / kTeamLanes % kBlocks); }
  static __device__ __forceinline__ int token_of(int pass) {
    return pass * kTokensPerPass + static_cast<int>(threadIdx.x / kTeamLanes / kBlocks);
  }

  template <class CodesOf>
  __device__ __forceinline__ void write(uint32_t tiles, uint32_t scales, float own_scale,
                                        const CodesOf& codes_of) const {
    if (Scales::writes_scale())
      ptx::store(scales + (own_block() * kTokens + token_of(Scales::own_group())) * 4, own_scale);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (pass * kTokensPerPass >= tokens_) break;
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        ptx::store(tiles + own_block() * kTileBytes + gpu_tiles::swizzled_offset(token_of(pass), piece_column(half)),
                   bit_cast<uint2>(codes_of(pass, half)));
      }
    }
  }

  const Matrix& values_;
  const ScaleSource& scales_;
  int tokens_;
  int col_;
  int end_col_;
  const Bits* row_;
  Piece<kType> pieces_[kPasses][kHalves];
  float scale_;
};

}  // namespace octad::cuda::sm90

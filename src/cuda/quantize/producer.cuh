// What a `Source` gives for a thread's share of it. Roundings are spelled out, so that every kernel gives the same
// bits.
#pragma once

#include "cuda/quantize/plan.h"
#include "cuda/quantize/share.cuh"
#include "cuda/quantize/team.cuh"

namespace octad::cuda {

/// Within a few units of float32's last place, and 0 where the result is below about 1e-36.
__device__ __forceinline__ float sigmoid(float value) {
  constexpr float kLog2E = 1.44269504f;
  float power = 0;
  float inverse = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(value * -kLog2E));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(1 + power));
  return inverse;
}

__device__ __forceinline__ float silu(float value) { return value * sigmoid(value); }

template <DType kType, int kPieces>
__device__ __forceinline__ void produce_silu_mul(Piece<kType> (&pieces)[kPieces], const Source& source,
                                                 const Share& share) {
  Piece<kType> ups[kPieces];
  share.load(pieces, source.x);
  share.load(ups, source.second);
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    pieces[i] = make_piece<kType>([&](int j) { return silu(element(pieces[i], j)); });
#pragma unroll
    for (int j = 0; j < Piece<kType>::kWords; ++j) {
      using Word = std::conditional_t<kType == DType::kFloat32, float, PairOf<kType>>;
      pieces[i].words[j] = bit_cast<uint32_t>(bit_cast<Word>(pieces[i].words[j]) * bit_cast<Word>(ups[i].words[j]));
    }
  }
}

/// The input of a norm, with the residual added if there is one.
template <DType kType, int kPieces>
class NormTerms {
 public:
  __device__ __forceinline__ NormTerms(const Source& source, const Share& share, bool updates_residual) {
    Piece<kType> x[kPieces];
    share.load(x, source.x);
    if (source.second.data == nullptr) {
#pragma unroll
      for (int i = 0; i < kPieces; ++i) terms_[i] = widen(x[i]);
      return;
    }
    Piece<kType> residual[kPieces];
    share.load(residual, source.second);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      terms_[i] = make_piece<DType::kFloat32>([&](int j) { return element(x[i], j) + element(residual[i], j); });
      residual[i] = make_piece<kType>([&](int j) { return element(terms_[i], j); });
    }
    if (updates_residual) share.store(residual, source.second);
  }

  __device__ __forceinline__ float sum_of_squares() const {
    float total = 0;
#pragma unroll
    for (const FloatPiece& piece : terms_) {
      float sum = 0;
#pragma unroll
      for (int j = 0; j < kPieceElements; ++j) sum = fmaf(element(piece, j), element(piece, j), sum);
      total += sum;
    }
    return total;
  }

  /// `find_factor()` may wait for other threads: the weights are on their way meanwhile.
  template <class FindFactor>
  __device__ __forceinline__ void normalize(Piece<kType> (&pieces)[kPieces], const Job& job, const Share& share,
                                            const FindFactor& find_factor) const {
    const Matrix& weight = job.quantization.source.weight;
    if (job.has_plain_weight) {
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        const auto* source = static_cast<const typename Piece<kType>::Bits*>(weight.data) + share.col;
        pieces[i] = {};
        if (share.has(i)) pieces[i] = Piece<kType>::load_aligned(source + i * share.col_step);
      }
    }
    // Without an epsilon, a row that is not there would have an infinite factor, and its zeros would become NaN.
    const float found = find_factor();
    const float factor = share.has(0) ? found : 0;
    const auto scaled = [&](int i, const auto& weights) {
      return make_piece<kType>([&](int j) { return element(terms_[i], j) * factor * element(weights, j); });
    };
    if (job.has_plain_weight) {
#pragma unroll
      for (int i = 0; i < kPieces; ++i) pieces[i] = scaled(i, pieces[i]);
      return;
    }
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      pieces[i] = scaled(i, gather_floats(weight, 0, share.col + i * share.col_step, share.elements(i)));
    }
  }

 private:
  FloatPiece terms_[kPieces];
};

/// From each thread's part of the squares of a row. The whole block must call it.
__device__ __forceinline__ float norm_factor(const Source& source, float squares, int lanes) {
  const float share_of_each = __fdividef(1, static_cast<float>(static_cast<uint32_t>(source.x.cols)));
  return rsqrtf(fmaf(team_sum(squares, lanes), share_of_each, source.eps));
}

}  // namespace octad::cuda

// From a tile's sums to the output.
#pragma once

#include <cstdint>

#include "cuda/alignment.h"
#include "cuda/sm80/geometry.cuh"

namespace octad::cuda::sm80 {

/// Adds the other warps' sums to their owner's, in a fixed order, by way of the finished ring.
template <class G, class Total>
__device__ __forceinline__ void add_splits(typename G::template Quads<Total>& totals, char* ring) {
  struct alignas(16) Quad {
    Total values[4];
  };
  constexpr int kThreadsPerSplit = G::kThreads / G::kSplits;
  using Parcels = Quad[G::kSplits - 1][G::kOctets][G::kStrips][kThreadsPerSplit];
  static_assert(sizeof(Parcels) <= G::kScalesOffset);
  Parcels& parcels = *reinterpret_cast<Parcels*>(ring);
  const uint32_t thread = threadIdx.x % kThreadsPerSplit;
  __syncthreads();
#pragma unroll
  for (int octet = 0; octet < G::kOctets; ++octet) {
    if (G::owns(octet)) continue;
    const int other = G::split() - (G::split() > octet % G::kSplits ? 1 : 0);
#pragma unroll
    for (int strip = 0; strip < G::kStrips; ++strip) {
      parcels[other][octet][strip][thread] = bit_cast<Quad>(totals[strip][octet]);
    }
  }
  __syncthreads();
#pragma unroll
  for (int octet = 0; octet < G::kOctets; ++octet) {
    if (!G::owns(octet)) continue;
#pragma unroll
    for (int i = 0; i < (G::kSplits - 1) * G::kStrips; ++i) {
      const Quad quad = parcels[i / G::kStrips][octet][i % G::kStrips][thread];
#pragma unroll
      for (int j = 0; j < 4; ++j) totals[i % G::kStrips][octet][j] += quad.values[j];
    }
  }
}

/// Neighbouring outputs of one token.
template <int kCount>
struct Outputs {
  float2 pairs[kCount / 2];
};

/// For any output. It stays a call, since a tile has many.
template <int kCount>
__device__ __noinline__ void store_anywhere(const Matrix& out, int token, int col, Outputs<kCount> outputs) {
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) store_pair(out, token, col + 2 * i, outputs.pairs[i]);
}

template <class G>
class Epilogue {
  // Each row's bias; and if they come last, each row's scale and each token's.
  static constexpr int kValues = G::kScalesLast ? 2 * G::kRows + G::kTokens : G::kRows;
  static constexpr int kValuesPerThread = ceil_div(kValues, G::kThreads);

  // The widest vector that divides a lane's 16-bit outputs.
  static constexpr int kVectorWords = G::kStrips % 4 == 0 ? 4 : G::kStrips % 2 == 0 ? 2 : 1;
  struct alignas(4 * kVectorWords) Vector {
    uint32_t words[kVectorWords];
  };

 public:
  /// Fetches its values beside the first stages, since their latency would otherwise come on top at the end. A barrier
  /// must follow.
  __device__ __forceinline__ Epilogue(const Product& product, Origin origin, char* shared)
      : p_(product), origin_(origin), values_(reinterpret_cast<float*>(shared + G::kEpilogueOffset)) {
    float fetched[kValuesPerThread]{};
#pragma unroll
    for (int i = 0; i < kValuesPerThread; ++i) {
      const int index = i * G::kThreads + threadIdx.x;
      const int row = min(origin.row + index % G::kRows, static_cast<int>(p_.n()) - 1);
      if (index < G::kRows) {
        fetched[i] = p_.has_bias() ? load_element(p_.bias, 0, row) : 0.0f;
      } else if constexpr (G::kScalesLast) {
        const int token = min(origin.token + index - 2 * G::kRows, static_cast<int>(p_.m()) - 1);
        fetched[i] = *(index < 2 * G::kRows ? p_.w.scale_at(row, 0) : p_.a.scale_at(token, 0));
      }
    }
#pragma unroll
    for (int i = 0; i < kValuesPerThread; ++i) {
      const int index = i * G::kThreads + threadIdx.x;
      if (index < kValues) values_[index] = fetched[i];
    }
  }

  template <class Total>
  __device__ __forceinline__ void store(const typename G::template Quads<Total>& totals) const {
    const Matrix& out = p_.out;
    const int col = origin_.row + G::lane_row();
    const bool takes_vectors =
        out.dtype != DType::kFloat32 && has_aligned_rows(out, sizeof(Vector)) && col + G::kLaneRows <= out.cols;
    if (!takes_vectors) {
      // A call would take all of a bundle's parameters out of their registers, were it to see their address.
      const std::conditional_t<G::kIsGrouped, const Matrix, const Matrix&> seen = out;
      for_each_token(totals, [&](int token, const auto& outputs) { store_anywhere(seen, token, col, outputs); });
    } else if (out.dtype == DType::kFloat16) {
      for_each_token(totals,
                     [&](int token, const auto& outputs) { store_vectors<DType::kFloat16>(token, col, outputs); });
    } else {
      for_each_token(totals,
                     [&](int token, const auto& outputs) { store_vectors<DType::kBFloat16>(token, col, outputs); });
    }
  }

 private:
  template <class Total, class Store>
  __device__ __forceinline__ void for_each_token(const typename G::template Quads<Total>& totals, Store store) const {
    const float unit = G::Pair::unit(p_.w.values.dtype);
    float2 biases[G::kStrips];
    float2 scales[G::kStrips];
#pragma unroll
    for (int strip = 0; strip < G::kStrips; ++strip) {
      const auto* of_rows = reinterpret_cast<const float2*>(values_ + G::lane_row()) + strip;
      biases[strip] = of_rows[0];
      scales[strip] = G::kScalesLast ? of_rows[G::kRows / 2] : float2{unit, unit};
    }
#pragma unroll
    for (int i = 0; i < 2 * G::kOctets; ++i) {
      if (!G::owns(i / 2)) continue;
      const int token = G::lane_token() + i / 2 * 8 + i % 2;
      const float scale = G::kScalesLast ? values_[2 * G::kRows + token] : 1.0f;
      Outputs<G::kLaneRows> outputs;
#pragma unroll
      for (int strip = 0; strip < G::kStrips; ++strip) {
        const auto& quad = totals[strip][i / 2];
        outputs.pairs[strip] = {fmaf(static_cast<float>(quad[i % 2]) * scale, scales[strip].x, biases[strip].x),
                                fmaf(static_cast<float>(quad[2 + i % 2]) * scale, scales[strip].y, biases[strip].y)};
      }
      store(origin_.token + token, outputs);
    }
  }

  template <DType kType>
  __device__ __forceinline__ void store_vectors(int token, int col, const Outputs<G::kLaneRows>& outputs) const {
    const Matrix& out = p_.out;
    auto* target = reinterpret_cast<Vector*>(static_cast<uint16_t*>(out.data) + token * out.row_stride + col);
#pragma unroll
    for (int i = 0; i < G::kStrips / kVectorWords; ++i) {
      Vector vector;
#pragma unroll
      for (int j = 0; j < kVectorWords; ++j) {
        const float2 pair = outputs.pairs[i * kVectorWords + j];
        vector.words[j] = narrow_pair<kType>(pair.x, pair.y);
      }
      if (token < static_cast<int>(out.rows)) target[i] = vector;
    }
  }

  const Product& p_;
  Origin origin_;
  float* values_;
};

}  // namespace octad::cuda::sm80

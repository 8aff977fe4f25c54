// The main loop, for every pair of operands.
#pragma once

#include <cstdint>

#include "cuda/sm80/loader.cuh"

namespace octad::cuda::sm80 {

/// Reads a warp's plain codes of one step.
template <class G>
struct CodeReader {
  using Weights = typename G::WeightPanel;

  __device__ __forceinline__ CodeReader(const Units&, int) {}

  __device__ __forceinline__ void read(uint2 (&weights)[G::kLaneRows], const char* stage, int step) const {
    const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(stage));
    const uint32_t lane = G::lane();
    const uint32_t offset = Weights::offset(G::warp_row() + lane % 8 * G::kLaneRows + lane / 8 % 2,
                                            G::warp_term() + lane / 16 * kChunkBytes);
#pragma unroll
    for (int strip = 0; strip < G::kStrips; ++strip) {
      const uint4 v = ptx::load_matrices(address + Weights::moved(offset, 2 * strip, step * kStepTerms));
      weights[2 * strip] = {v.x, v.z};
      weights[2 * strip + 1] = {v.y, v.w};
    }
  }
};

template <class G>
using WeightReader = std::conditional_t<G::kHasUnits, UnitReader<G>, CodeReader<G>>;

/// What a lane reads of one step. Of 32 terms of plain codes, lane l has four from `4 * (l % 4)` and four 16 further.
template <class G>
struct Fragments {
  using Tokens = typename G::TokenPanel;

  uint2 weights[G::kLaneRows];
  typename G::Pair::Tokens tokens[G::kOctets];

  __device__ __forceinline__ void read(WeightReader<G>& reader, const char* stage, int step) {
    const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(stage));
    const uint32_t lane = G::lane();
    const uint32_t first_term = G::warp_term();
    reader.read(weights, stage, step);
    if constexpr (G::kWideSteps) {
      const uint32_t offset = Tokens::offset(G::warp_token() + lane / 4, 2 * (first_term + lane % 4 * 4));
#pragma unroll
      for (int octet = 0; octet < G::kOctets; ++octet) {
        const auto four_from = [&](int term) {
          return *reinterpret_cast<const uint2*>(stage + G::kWeightBytes + Tokens::moved(offset, 8 * octet, 2 * term));
        };
        const uint2 low = four_from(step * kStepTerms);
        const uint2 high = four_from(step * kStepTerms + 16);
        tokens[octet] = {low.x, low.y, high.x, high.y};
      }
    } else {
      const uint32_t offset = Tokens::offset(G::warp_token() + lane / 16 * 8 + lane % 8,
                                             first_term * G::kTokenTermBytes + lane / 8 % 2 * kChunkBytes);
#pragma unroll
      for (int octet = 0; octet < G::kOctets; octet += 2) {
        // The keys of a narrow panel repeat only after 16 rows.
        const uint4 v =
            ptx::load_matrices(address + G::kWeightBytes + Tokens::moved(offset, 8 * octet, step * 2 * kChunkBytes));
        tokens[octet] = {v.x, v.y};
        tokens[octet + 1] = {v.z, v.w};
      }
    }
  }

  __device__ __forceinline__ void multiply(const typename G::Pair& pair,
                                           typename G::template Quads<typename G::Pair::Sum>& sums) const {
    decltype(pair.token_operand(tokens[0])) operands[G::kOctets];
#pragma unroll
    for (int octet = 0; octet < G::kOctets; ++octet) operands[octet] = pair.token_operand(tokens[octet]);
#pragma unroll
    for (int strip = 0; strip < G::kStrips; ++strip) {
      const auto upper = pair.weight_operand(weights[2 * strip]);
      const auto lower = pair.weight_operand(weights[2 * strip + 1]);
#pragma unroll
      for (int i = 0; i < G::kOctets; ++i) {
        // Back and forth, so that each mma shares an operand with the one before.
        const int octet = strip % 2 == 0 ? i : G::kOctets - 1 - i;
        pair.multiply(sums[strip][octet], upper, lower, operands[octet]);
      }
    }
  }
};

/// Whether sums move to their totals after this step of the warp's part of a stage. With `kEvenRuns`, each such part
/// is known to be one run.
template <class G, bool kEvenRuns>
__device__ __forceinline__ bool ends_run(const KernelParams& p, int stage, int step) {
  const bool is_last = step == G::kSteps - 1;
  if constexpr (kEvenRuns) return is_last;
  const int end = stage * G::kStageTerms + (G::split() * G::kSteps + step + 1) * kStepTerms;
  return (p.run_terms.divide(end).remainder == 0) | (is_last & (end >= static_cast<int>(p.product.k())));
}

/// Moves the sums of a run to their totals. `scales` has the tile's rows' and then its tokens'.
template <class G, class Sum>
__device__ __forceinline__ void finish_run(typename G::template Quads<float>& totals,
                                           typename G::template Quads<Sum>& sums, const float* scales) {
#pragma unroll
  for (int strip = 0; strip < G::kStrips; ++strip) {
    const float2 of_rows = *reinterpret_cast<const float2*>(scales + G::lane_row() + 2 * strip);
#pragma unroll
    for (int octet = 0; octet < G::kOctets; ++octet) {
      float2 of_tokens{1.0f, 1.0f};
      if constexpr (!G::kFloatTokens) {
        of_tokens = *reinterpret_cast<const float2*>(scales + G::kRows + G::lane_token() + 8 * octet);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float scale = (i < 2 ? of_rows.x : of_rows.y) * (i % 2 == 0 ? of_tokens.x : of_tokens.y);
        totals[strip][octet][i] = fmaf(static_cast<float>(sums[strip][octet][i]), scale, totals[strip][octet][i]);
        sums[strip][octet][i] = 0;
      }
    }
  }
}

/// Adds the warp's part of a tile to `totals`, once the first stage has landed.
///
/// Each step's fragments are read while the step before is multiplied. So a stage is given up, and the next one
/// awaited, ahead of its last step, whose mma then hide the barrier and the reads.
template <class G, bool kEvenRuns, class Total>
__device__ __forceinline__ void multiply_tile(typename G::template Quads<Total>& totals, const KernelParams& p,
                                              Loader<G>& loader, WeightReader<G>& reader, const char* shared) {
  using Pair = typename G::Pair;
  const Pair pair(p.product.w.values.dtype);
  typename G::template Quads<typename Pair::Sum> sums{};
  Fragments<G> fragments[2];
  fragments[0].read(reader, shared, 0);
  const int stages = ceil_div(static_cast<int>(p.product.k()), G::kStageTerms);
  int slot = 0;
  int scale_slot = 0;
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage) {
#pragma unroll
    for (int step = 0; step < G::kSteps; ++step) {
      const int next = (step + 1) % G::kSteps;
      if (next == 0) {
        ptx::wait_for_copies<G::kStages - 2>();
        __syncthreads();
        slot = next_slot<G::kStages>(slot);
      }
      fragments[next % 2].read(reader, shared + slot * G::kStageBytes, next);
      if (next < Loader<G>::kParts) loader.template load<kEvenRuns>(next);
      if constexpr (G::kHasRuns) {
        fragments[step % 2].multiply(pair, sums);
        if (ends_run<G, kEvenRuns>(p, stage, step)) {
          const uint32_t stage_step = G::split() * G::kSteps + step;
          const char* scales = shared + G::kScalesOffset + scale_slot * G::kScaleStageBytes;
          finish_run<G>(totals, sums, reinterpret_cast<const float*>(scales) + stage_step * G::kScalesPerStep);
        }
      } else {
        fragments[step % 2].multiply(pair, totals);
      }
    }
    scale_slot = next_slot<G::kScaleStages>(scale_slot);
  }
}

}  // namespace octad::cuda::sm80

// SiLU-multiply, RMSNorm, and the steps after an expert's products. `RowKernels` says what each kernel computes.
#pragma once

#include <cstdint>

#include "cpu/kernels/runs.h"
#include "formats/experts.h"

namespace octad::cpu::kernels {

/// `1 + exp(x)` to about one unit in the last place. It overflows where `exp` does.
template <class V>
OCTAD_INLINE typename V::Floats one_plus_exp(typename V::Floats x) {
  // The magnitudes of negative floats order as their bits do, above all positive ones.
  const auto clamped = as_floats<V>(V::min(as_bits<V>(V::at_most(x, V::broadcast(89))), as_bits<V>(V::broadcast(-80))));
  // x = n ln 2 + r. Adding this rounds to an integer, and leaves the exponent field of 2^(n - 1) in the low bits.
  constexpr float kRounder = 0x1.8p23f + 126;
  const auto shifted = V::fma(clamped, V::broadcast(0x1.715476p0f), V::broadcast(kRounder));
  const auto n = shifted - kRounder;
  const auto r = V::fma(n, V::broadcast(0x1.05c61p-29f), V::fma(n, V::broadcast(-0x1.62e43p-1f), clamped));
  // Taylor's series of 2 exp(r), for |r| up to ln 2 / 2.
  constexpr float kCoefficients[] = {2.0f / 720, 2.0f / 120, 2.0f / 24, 2.0f / 6, 1, 2, 2};
  auto series = V::broadcast(2.0f / 5040);
  OCTAD_UNROLL
  for (const float coefficient : kCoefficients) series = V::fma(series, r, V::broadcast(coefficient));
  return V::fma(series, as_floats<V>(as_bits<V>(shifted) << 23), V::broadcast(1));
}

/// Calls `finish(i, gate * sigmoid(alpha * gate))` for each vector, of which `gate_at(i)` gives the gate.
template <class V, class GateAt, class Finish>
OCTAD_INLINE void for_each_silu(int64_t count, float alpha, const GateAt& gate_at, const Finish& finish) {
  // One vector's chain is longer than a processor looks ahead, so the series has a loop of its own.
  constexpr int kPiece = 256;
  for (int64_t first = 0; first < count; first += kPiece) {
    const int64_t length = count - first < kPiece ? count - first : kPiece;
    alignas(kCacheLineBytes) float divisors[kPiece];
    for (int64_t i = 0; i < length; i += V::kLanes)
      V::store(divisors + i, one_plus_exp<V>(-(gate_at(first + i) * alpha)));
    for (int64_t i = 0; i < length; i += V::kLanes) finish(first + i, gate_at(first + i) / V::load(divisors + i));
  }
}

template <class V, DType kDType>
void gating_steps(const Gating gating, const void* gate, const void* up, void* to, int64_t count) {
  const auto limit = V::broadcast(gating.limit);
  for_each_silu<V>(
      count, gating.alpha, [=](int64_t i) { return V::at_most(load_elements<V, kDType>(gate, i), limit); },
      [=](int64_t i, typename V::Floats silu) {
        const auto within = -V::at_most(-V::at_most(load_elements<V, kDType>(up, i), limit), limit);
        const auto activation = gating.rounds_activation ? rounded<V, kDType>(silu) : silu;
        store_elements<V, kDType>(to, i, activation * (within + gating.up_offset));
      });
}

template <class V>
void apply_gating(const Gating& gating, const void* gate, const void* up, DType dtype, int64_t count, void* to) {
  const Operand operands[] = {operand(gate, dtype), operand(up, dtype), operand(to, dtype, true)};
  in_multiples<V::kLanes>(count, operands, [&](void* const* at, int64_t /*first*/, int64_t whole) {
    with_float_dtype(dtype, [&]<DType kDType>() { gating_steps<V, kDType>(gating, at[0], at[1], at[2], whole); });
  });
}

template <class V, DType kDType>
void add_weighted_steps(const void* x, float* sums, int64_t count, float weight) {
  for (int64_t i = 0; i < count; i += V::kLanes) {
    V::store(sums + i, V::fma(V::broadcast(weight), load_elements<V, kDType>(x, i), V::load(sums + i)));
  }
}

template <class V>
void add_weighted(const void* x, DType dtype, int64_t count, float weight, float* sums) {
  const Operand operands[] = {operand(x, dtype), operand(sums, DType::kFloat32, true)};
  in_multiples<V::kLanes>(count, operands, [&](void* const* at, int64_t /*first*/, int64_t whole) {
    with_float_dtype(dtype, [&]<DType kDType>() {
      add_weighted_steps<V, kDType>(at[0], static_cast<float*>(at[1]), whole, weight);
    });
  });
}

template <class V, DType kDType>
OCTAD_INLINE typename V::Floats load_sum(const void* x, const void* residual, int64_t index) {
  const auto values = load_elements<V, kDType>(x, index);
  return residual == nullptr ? values : values + load_elements<V, kDType>(residual, index);
}

template <class V, DType kDType>
float sum_square_steps(const void* x, const void* residual, int64_t count, float factor) {
  typename V::Floats sums[4] = {};
  for (int64_t i = 0; i < count; i += kStep<V>) {
    OCTAD_UNROLL
    for (int part = 0; part < 4; ++part) {
      const auto t = load_sum<V, kDType>(x, residual, i + part * V::kLanes) * factor;
      sums[part] = V::fma(t, t, sums[part]);
    }
  }
  return V::reduce_add((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

template <class V>
float sum_squares(const NormRun& run, float factor) {
  float sum = 0;
  const Operand operands[] = {operand(run.x, run.dtype), operand(run.residual, run.dtype)};
  in_multiples<kStep<V>>(run.count, operands, [&](void* const* at, int64_t /*first*/, int64_t whole) {
    with_float_dtype(run.dtype,
                     [&]<DType kDType>() { sum += sum_square_steps<V, kDType>(at[0], at[1], whole, factor); });
  });
  return sum;
}

template <class V, DType kDType, DType kWeight>
void normalize_steps(const void* x, void* residual, const void* weight, void* to, int64_t count, float factor,
                     bool updates_residual) {
  for (int64_t i = 0; i < count; i += V::kLanes) {
    const auto t = load_sum<V, kDType>(x, residual, i);
    if (residual != nullptr && updates_residual) store_elements<V, kDType>(residual, i, t);
    store_elements<V, kDType>(to, i, t * factor * load_elements<V, kWeight>(weight, i));
  }
}

template <class V>
void normalize(const NormRun& run, float factor, const void* weight, DType weight_dtype, void* to,
               bool updates_residual) {
  void (*steps)(const void*, void*, const void*, void*, int64_t, float, bool) = nullptr;
  with_float_dtype(run.dtype, [&]<DType kDType>() {
    with_float_dtype(weight_dtype, [&]<DType kWeight>() { steps = normalize_steps<V, kDType, kWeight>; });
  });
  const Operand operands[] = {operand(run.x, run.dtype), operand(run.residual, run.dtype, updates_residual),
                              operand(weight, weight_dtype), operand(to, run.dtype, true)};
  in_multiples<V::kLanes>(run.count, operands, [&](void* const* at, int64_t /*first*/, int64_t whole) {
    steps(at[0], at[1], at[2], at[3], whole, factor, updates_residual);
  });
}

}  // namespace octad::cpu::kernels

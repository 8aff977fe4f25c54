// Rotary embeddings of one token's heads. `RowKernels` says what each kernel computes.
#pragma once

#include <cstdint>

#include "cpu/kernels/runs.h"

namespace octad::cpu::kernels {

template <DType kDType>
OCTAD_INLINE Operand head_of(const Matrix& heads, int64_t row) {
  return {static_cast<char*>(heads.data) + row * heads.row_stride * kElementBytes<kDType>, kElementBytes<kDType>, true};
}

template <class V>
void rotate_halves(const Matrix& u, const Matrix& v, const float* cos, const float* sin) {
  with_float_dtype(u.dtype, [=]<DType kDType>() {
    for (int64_t row = 0; row < u.rows; ++row) {
      const Operand operands[] = {head_of<kDType>(u, row), head_of<kDType>(v, row)};
      in_multiples<V::kLanes>(u.cols, operands, [=](void* const* at, int64_t first, int64_t whole) {
        for (int64_t i = 0; i < whole; i += V::kLanes) {
          const auto a = load_elements<V, kDType>(at[0], i);
          const auto b = load_elements<V, kDType>(at[1], i);
          const auto cosines = V::load(cos + first + i);
          const auto sines = V::load(sin + first + i);
          store_elements<V, kDType>(at[0], i, a * cosines - b * sines);
          store_elements<V, kDType>(at[1], i, b * cosines + a * sines);
        }
      });
    }
  });
}

template <class V>
void rotate_neighbours(const Matrix& x, const float* cos, const float* sin) {
  with_float_dtype(x.dtype, [=]<DType kDType>() {
    for (int64_t row = 0; row < x.rows; ++row) {
      const Operand operands[] = {head_of<kDType>(x, row)};
      in_multiples<V::kLanes>(x.cols, operands, [=](void* const* at, int64_t first, int64_t whole) {
        for (int64_t i = 0; i < whole; i += V::kLanes) {
          const auto own = load_elements<V, kDType>(at[0], i);
          const auto turned = own * V::load(cos + first + i) + V::swap_neighbours(own) * V::load(sin + first + i);
          store_elements<V, kDType>(at[0], i, turned);
        }
      });
    }
  });
}

}  // namespace octad::cpu::kernels

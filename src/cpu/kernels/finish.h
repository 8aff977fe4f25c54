// The last step of a product: its sums become results.
#pragma once

#include "cpu/kernels/elements.h"

namespace octad::cpu::kernels {

template <class V>
void finish(const float* sums, float factor, const float* addends, void* to, DType to_dtype, int count) {
  const auto result = [=](int i) { return V::fma(V::load(sums + i), V::broadcast(factor), V::load(addends + i)); };
  with_float_dtype(to_dtype, [=]<DType kTo>() {
    int i = 0;
    for (; i + V::kLanes <= count; i += V::kLanes) store_elements<V, kTo>(to, i, result(i));
    if (i < count) store_first<V, kTo>(to, i, count - i, result(i));
  });
}

}  // namespace octad::cpu::kernels

// Instantiates every row kernel for one vector type.
#pragma once

#include "cpu/kernels/rows.h"
#include "cpu/row_kernels.h"

namespace octad::cpu::kernels {

template <class V>
consteval RowKernels make_row_table() {
  return {.convert = convert<V>, .raise_amax = raise_amax<V>, .encode = encode<V>};
}

}  // namespace octad::cpu::kernels

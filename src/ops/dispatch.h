// The back-end calls that several operations make.
#pragma once

#include <cstddef>

#include "cpu/isa.h"
#include "formats/row_operands.h"
#include "octad/context.h"

namespace octad::ops {

/// Calls one of the three: `gpu(index)`, `vectors(isa)` or `scalar()`.
template <class Gpu, class Vectors, class Scalar>
auto dispatch(Device device, const Gpu& gpu, const Vectors& vectors, const Scalar& scalar) {
  if (device.kind == DeviceKind::kCuda) return gpu(device.index);
  const cpu::Isa isa = cpu::selected_isa();
  return isa == cpu::Isa::kScalar ? scalar() : vectors(isa);
}

size_t workspace_bytes(Device device, const Quantization& quantization);
void run(Device device, const Quantization& quantization, const Context& context);
void run(Device device, const Conversion& conversion, const Context& context);

}  // namespace octad::ops

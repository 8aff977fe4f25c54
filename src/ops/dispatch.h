// The back-end calls that several operations make, and their workspace.
#pragma once

#include <cstddef>

#include "cpu/isa.h"
#include "formats/row_operands.h"
#include "octad/context.h"
#include "ops/checks.h"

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

/// Copies scales to another layout or type, and leaves the codes alone.
void copy_scales(Device device, const QuantizedStack& from, const ScaleGrid& to, const Context& context);

/// What a caller must provide so that `bytes` of it are aligned.
size_t with_room_to_align(size_t bytes);
/// Refuses a workspace that is too small.
Context with_aligned_workspace(std::string_view operation, Context context, size_t bytes);

}  // namespace octad::ops

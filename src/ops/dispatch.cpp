#include "ops/dispatch.h"

#include <memory>
#include <string>

#include "cpu/backend.h"
#include "cuda/backend.h"
#include "reference/reference.h"

namespace octad::ops {

size_t workspace_bytes(Device device, const Quantization& quantization) {
  return dispatch(
      device, [&](int /*gpu*/) { return cuda::quantize_workspace_bytes(quantization); },
      [&](cpu::Isa /*isa*/) { return cpu::quantize_workspace_bytes(quantization); }, [] { return size_t{0}; });
}

void run(Device device, const Quantization& quantization, const Context& context) {
  dispatch(
      device, [&](int gpu) { cuda::quantize(gpu, quantization, context); },
      [&](cpu::Isa isa) { cpu::quantize(isa, quantization, context); }, [&] { reference::quantize(quantization); });
}

void run(Device device, const Conversion& conversion, const Context& context) {
  dispatch(
      device, [&](int gpu) { cuda::convert(gpu, conversion, context); },
      [&](cpu::Isa isa) { cpu::convert(isa, conversion); }, [&] { reference::convert(conversion); });
}

void copy_scales(Device device, const QuantizedStack& from, const ScaleGrid& to, const Context& context) {
  if (to.rows * to.cols == 0) return;
  run(device, Conversion{from, {from.codes, to, from.block_rows, from.block_cols}}, context);
}

size_t with_room_to_align(size_t bytes) { return bytes == 0 ? 0 : bytes + kWorkspaceAlignmentBytes - 1; }

Context with_aligned_workspace(std::string_view operation, Context context, size_t bytes) {
  if (bytes == 0) return context;
  const size_t available = context.workspace == nullptr ? 0 : context.workspace_bytes;
  if (available < with_room_to_align(bytes)) {
    Argument{operation, "workspace"}.refuse(std::to_string(with_room_to_align(bytes)) + " bytes",
                                            std::to_string(available));
  }
  std::align(kWorkspaceAlignmentBytes, bytes, context.workspace, context.workspace_bytes);
  return context;
}

}  // namespace octad::ops

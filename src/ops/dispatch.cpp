#include "ops/dispatch.h"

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

}  // namespace octad::ops

// The entry points of the memory-bound operations.
#include "cuda/backend.h"

#include "cuda/device.h"
#include "cuda/quantize/kernels.h"
#include "cuda/quantize/plan.h"

namespace octad::cuda {

size_t quantize_workspace_bytes(const Quantization& quantization) {
  return plan_quantizer(quantization).workspace_bytes;
}

void quantize(int device, const Quantization& quantization, const Context& context) {
  const DeviceGuard guard(device);
  launch_quantize(quantization, context.workspace, {}, queue_of(device, context));
}

void dequantize(int device, const QuantizedStack& q, const Stack& out, const Context& context) {
  const DeviceGuard guard(device);
  launch_dequantize(q, out, queue_of(device, context));
}

void convert(int device, const Conversion& conversion, const Context& context) {
  const DeviceGuard guard(device);
  launch_convert(conversion, queue_of(device, context));
}

void rms_norm(int device, const Source& source, const Stack& out, const Context& context) {
  const DeviceGuard guard(device);
  launch_rms_norm(source, out, queue_of(device, context));
}

void rotary(int device, const Rotation& rotation, const Context& context) {
  const DeviceGuard guard(device);
  launch_rotary(rotation, queue_of(device, context));
}

void pack_codes(int device, const Matrix& codes, const ScaledMatrix& packed, const Context& context) {
  const DeviceGuard guard(device);
  const Queue queue = queue_of(device, context);
  launch_copy_codes({codes, {}}, packed, queue);
  launch_fence(queue);
}

void unpack_codes(int device, const ScaledMatrix& packed, const Matrix& codes, const Context& context) {
  const DeviceGuard guard(device);
  launch_copy_codes(packed, {codes, {}}, queue_of(device, context));
}

}  // namespace octad::cuda

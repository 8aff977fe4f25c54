// The entry points of the memory-bound operations.
#include "cuda/backend.h"

#include "cuda/device.h"
#include "cuda/quantize/kernels.h"
#include "octad/error.h"

namespace octad::cuda {

// TODO: these five.
size_t quantize_workspace_bytes(const Quantization&) { return 0; }
void quantize(int, const Quantization&, const Context&) { throw DeviceError("TODO"); }
void dequantize(int, const QuantizedStack&, const Stack&, const Context&) { throw DeviceError("TODO"); }
void convert(int, const Conversion&, const Context&) { throw DeviceError("TODO"); }
void rms_norm(int, const Source&, const Stack&, const Context&) { throw DeviceError("TODO"); }
void rotary(int, const Rotation&, const Context&) { throw DeviceError("TODO"); }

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

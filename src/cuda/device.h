#pragma once

#include "cuda/device_properties.h"
#include "cuda/runtime.h"
#include "octad/context.h"
#include "octad/tensor_view.h"

namespace octad::cuda {

/// The first call for a device asks the driver and loads its kernels, so that no later shape stalls.
const DeviceProperties& properties(int device);

/// Whether work on that device gets the Hopper kernels: it can run them, and `OCTAD_CUDA_ARCH` does not say `sm80`.
bool uses_sm90(const DeviceProperties& properties);

/// Whether the device's kernel family multiplies these codes as they are, so that it pays to quantize activations.
inline bool has_arithmetic(const DeviceProperties& properties, DType codes) {
  return codes == DType::kInt8 || (codes == DType::kE4M3 && uses_sm90(properties));
}

inline Queue queue_of(int device, const Context& context) { return {context.stream, uses_sm90(properties(device))}; }

}  // namespace octad::cuda

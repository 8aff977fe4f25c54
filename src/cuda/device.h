#pragma once

#include "cuda/device_properties.h"

namespace octad::cuda {

/// The first call for a device asks the driver and loads its kernels, so that no later shape stalls.
const DeviceProperties& properties(int device);

/// Whether work on that device gets the Hopper kernels: it can run them, and `OCTAD_CUDA_ARCH` does not say `sm80`.
bool uses_sm90(const DeviceProperties& properties);

}  // namespace octad::cuda

#pragma once

#include "octad/tensor_view.h"

namespace octad::binding {

/// torch's current `cudaStream_t` for this thread on `device`; null for the CPU.
void* current_stream(Device device);

}  // namespace octad::binding

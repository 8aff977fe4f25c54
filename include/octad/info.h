#pragma once

#include <string>

#include "octad/tensor_view.h"

namespace octad {

/// The CUDA version and GPU architectures in this build, or an empty string if it was built without CUDA.
std::string cuda_build();

/// The family of kernels that work on `device` gets: `scalar`, `avx2`, `avx512`, `amx` or `neon`; `sm80` or `sm90`. It
/// is the best one the hardware runs, unless `OCTAD_CPU_ISA` or `OCTAD_CUDA_ARCH` names another.
std::string kernel_family(Device device);

}  // namespace octad

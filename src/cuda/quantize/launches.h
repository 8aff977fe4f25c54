// The quantizer's kernels, as quantize.cpp launches them.
#pragma once

#include <cstdint>

#include "cuda/quantize/kernels.h"
#include "cuda/quantize/plan.h"

namespace octad::cuda {

using JobKernel = void (*)(Job);

JobKernel spans_kernel(QuantizeKernel kernel, DType dtype, Producer producer);
JobKernel walking_kernel(DType dtype);

const void* plain_kernel(DType dtype);
void launch_plain(const Matrix& x, const Matrix& codes, const Matrix& scales, const Counters& counters,
                  const Queue& queue);

const void* clearing_kernel();
/// Launches nothing for a count of 0.
void launch_clear(uint32_t* words, int64_t count, const Queue& queue);

/// For codes without elements.
void launch_scales_of_zeros(const Quantization& quantization, const Queue& queue);

}  // namespace octad::cuda

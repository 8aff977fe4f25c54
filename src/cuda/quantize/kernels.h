// The memory-bound kernels, for every architecture.
#pragma once

#include <cstdint>

#include "cuda/runtime.h"
#include "formats/operands.h"

namespace octad::cuda {

/// Words that the quantizer clears on the side, for the product after it.
struct Counters {
  uint32_t* data = nullptr;
  int count = 0;
};

/// Calls `prefer_shared_memory` for the kernels that run between products.
void prepare_quantizer_for_products();

/// `workspace` has `quantize_workspace_bytes`.
void launch_quantize(const Quantization& quantization, void* workspace, const Counters& counters, const Queue& queue);
void launch_dequantize(const QuantizedStack& q, const Stack& out, const Queue& queue);
void launch_convert(const Conversion& conversion, const Queue& queue);
void launch_rms_norm(const Source& source, const Stack& out, const Queue& queue);
void launch_rotary(const Rotation& rotation, const Queue& queue);

/// From one order or stride to another.
void launch_copy_codes(const ScaledMatrix& from, const ScaledMatrix& to, const Queue& queue);
void launch_copy_scales(const Matrix& from, const Matrix& to, const Queue& queue);

/// Nothing queued after this starts until all before it has finished, not even a kernel that starts early.
void launch_fence(const Queue& queue);

}  // namespace octad::cuda

// The memory-bound kernels, for every architecture.
#pragma once

#include <cstdint>

#include "cuda/runtime.h"
#include "formats/operands.h"

namespace octad::cuda {

/// Bytes that the kernel after the quantizer reads first: the starts of evenly spaced runs. The quantizer is small
/// enough to start beside the kernel before it, and asks for them then, so memory is busy while it waits and works.
struct Lookahead {
  static constexpr int kChunkBytes = 8192;

  const uint8_t* data = nullptr;
  int64_t total_bytes = 0;
  int64_t run_stride_bytes = 0;
  int runs = 0;
  int chunks_per_run = 0;
  int mode = 0;
};

/// What the quantizer of 1x128 blocks does on the side, for the product after it.
struct Errands {
  Lookahead lookahead;
  uint32_t* counters = nullptr;
  int counters_to_clear = 0;
};

void launch_quantize(const Matrix& x, const ScaledMatrix& out, const Errands& errands, const Queue& queue);
void launch_dequantize(const ScaledMatrix& q, const Matrix& out, const Queue& queue);

/// Copies codes from one order or stride to another, and the scales too unless both have the same.
void launch_copy(const ScaledMatrix& from, const ScaledMatrix& to, const Queue& queue);

/// Nothing queued after this starts until all before it has finished, not even a kernel that starts early.
void launch_fence(const Queue& queue);

}  // namespace octad::cuda

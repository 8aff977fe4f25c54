// Activations on their way through the workspace: codes with aligned rows, their scales, counters for a product that
// quantizes some of them itself, and what the quantizer needs.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/quantize/kernels.h"
#include "formats/arena.h"
#include "formats/operands.h"

namespace octad::cuda {

/// Column-major: a product reads one block's scales for many tokens at once.
inline Matrix take_token_scales(Arena& arena, int64_t rows, int64_t cols) {
  return {arena.take(round_up(rows, 8) * cols * 4), DType::kFloat32, rows, cols, 1, round_up(rows, 8)};
}

size_t staging_bytes(const Product& product);

struct Staged {
  /// The operand to use instead of `a`.
  ScaledMatrix a;
  /// Cleared by the quantizer if it does only a head: one for each 128 rows, and one more.
  uint32_t* counters;
};

/// Where `stage_activations` puts the operand.
ScaledMatrix staged_activations(const Product& product, void* workspace);

/// The first rows and columns of a matrix.
struct Head {
  int64_t rows = kWholeExtent;
  int64_t cols = kWholeExtent;
};

/// Quantizes the `head` of floats, or copies the scales of codes, and the codes too if TMA cannot address them.
Staged stage_activations(const Product& product, const Head& head, void* workspace, const Queue& queue);

}  // namespace octad::cuda

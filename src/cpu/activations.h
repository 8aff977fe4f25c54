// The activations of a product as its micro-kernels read them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/kernels.h"
#include "formats/operands.h"

namespace octad::cpu {

enum class ColumnOrder : uint8_t {
  kPlain,
  /// In each run of `kCacheLineBytes` columns the even ones come first, as they do when a line of codes is decoded.
  kEvenThenOdd,
};

/// A run of tokens in the workspace, as float32 `[blocks of K, tokens, kBlockSize]` and padded with zeros. A tile of
/// any height so finds its block in one piece.
///
/// Each token is multiplied by a power of two of its own. That makes up for the decoder's factor, and keeps the sums
/// of a block, which are not yet scaled, clear of overflow and underflow.
class Activations {
 public:
  static size_t workspace_bytes(int64_t tokens, int64_t cols);

  /// Converts rows `first` to `first + tokens` of `a`.
  Activations(const Kernels& kernels, const ScaledMatrix& a, int64_t first, int64_t tokens, ColumnOrder order,
              void* workspace);

  [[nodiscard]] const float* block(int64_t index, int64_t token) const { return values_ + offset(index, token); }

  /// What turns a token's sums into its results.
  [[nodiscard]] float factor(int64_t token) const { return factors_[token]; }

 private:
  [[nodiscard]] int64_t offset(int64_t index, int64_t token) const { return (index * tokens_ + token) * kBlockSize; }

  void convert_token(const Kernels& kernels, const ScaledMatrix& a, int64_t row, int64_t token);

  ColumnOrder order_;
  int64_t tokens_;
  int64_t blocks_;
  float* values_;
  float* factors_;
};

}  // namespace octad::cpu

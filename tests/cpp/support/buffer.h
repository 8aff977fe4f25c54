// Test memory that faults when a kernel strays, and matrices of any strides in it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "formats/operands.h"
#include "octad/octad.h"

namespace octad::test {

/// Bytes between two pages that can be neither read nor written. Copies share the memory.
class GuardedBuffer {
 public:
  /// What every byte holds at first: a NaN in each float type and in E4M3, so that reading a gap shows too.
  static constexpr uint8_t kUnwritten = 0xff;

  enum class Touches : uint8_t { kEndGuard, kStartGuard };

  GuardedBuffer() = default;
  explicit GuardedBuffer(size_t bytes, size_t alignment = 1, Touches touches = Touches::kEndGuard);

  /// Zeros that take no memory until they are written, for offsets beyond 32 bits.
  static GuardedBuffer sparse(size_t bytes);

  [[nodiscard]] uint8_t* data() const { return data_; }
  [[nodiscard]] size_t size() const { return size_; }
  [[nodiscard]] std::vector<uint8_t> bytes() const { return {data_, data_ + size_}; }

 private:
  void map(size_t bytes, size_t alignment, Touches touches);

  std::shared_ptr<void> mapping_;
  uint8_t* data_ = nullptr;
  size_t size_ = 0;
};

enum class Layout : uint8_t {
  kContiguous,
  /// Without gaps too, but it is the first element that touches a guard page.
  kAtPageStart,
  /// An odd number of unused elements follows each row.
  kPaddedRows,
  kTransposed,
  /// Every second column of a wider matrix.
  kSpacedColumns,
  /// The last row starts more than 2^32 elements after the first.
  kFarRows,
};

constexpr Layout kLayouts[] = {Layout::kContiguous, Layout::kAtPageStart, Layout::kPaddedRows, Layout::kTransposed,
                               Layout::kSpacedColumns};
constexpr int kBlockRows[] = {1, kBlockSize};
constexpr Element kCodeElements[] = {Element::kE4M3, Element::kE4M3Fnuz, Element::kInt8};
constexpr DType kFloatDTypes[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};

std::string name(Layout layout);

/// A matrix that owns its memory.
struct Tensor : Matrix {
  Tensor() = default;
  Tensor(DType type, int64_t row_count, int64_t col_count, Layout layout = Layout::kContiguous);

  [[nodiscard]] TensorView view() const;
  /// The first row, as a tensor of one dimension.
  [[nodiscard]] TensorView vector_view() const;

  void fill(float value) const;

  /// The bits of each element, row by row.
  [[nodiscard]] std::vector<uint32_t> bits() const;

  /// Whether all bytes between the elements are as they were made.
  [[nodiscard]] bool gaps_are_unwritten() const;

  GuardedBuffer buffer;
};

struct Quantized {
  Quantized() = default;
  /// With float32 scales, whatever the format's are.
  Quantized(const Format& blocks, int64_t rows, int64_t cols, Layout layout = Layout::kContiguous);
  /// E4M3 in blocks of `kBlockSize` columns.
  Quantized(int block_rows, int64_t rows, int64_t cols, Layout layout = Layout::kContiguous)
      : Quantized(Format{Element::kE4M3, block_rows, kBlockSize}, rows, cols, layout) {}

  [[nodiscard]] QuantizedView view() const { return {codes.view(), scales.view(), format}; }
  [[nodiscard]] ScaledMatrix matrix() const;

  /// A code times its scale, not rounded.
  [[nodiscard]] double value(int64_t row, int64_t col) const;

  Format format;
  Tensor codes;
  Tensor scales;
};

struct Packed {
  explicit Packed(const Quantized& source);

  PackedWeights weights;
  GuardedBuffer buffer;
};

}  // namespace octad::test

#include "support/buffer.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <new>

#include "ops/quantized.h"

namespace octad::test {

GuardedBuffer::GuardedBuffer(size_t bytes, size_t alignment, Touches touches) {
  map(bytes, alignment, touches);
  memset(data_, kUnwritten, size_);
}

GuardedBuffer GuardedBuffer::sparse(size_t bytes) {
  GuardedBuffer buffer;
  buffer.map(bytes, 1, Touches::kEndGuard);
  return buffer;
}

void GuardedBuffer::map(size_t bytes, size_t alignment, Touches touches) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  const size_t usable = round_up(bytes, page);
  const size_t total = usable + 2 * page;
  void* start = mmap(nullptr, total, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  mapping_ = {start, [total](void* mapped) { munmap(mapped, total); }};
  data_ = static_cast<uint8_t*>(start) + page;
  if (usable != 0 && mprotect(data_, usable, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
  if (touches == Touches::kEndGuard) data_ += (usable - bytes) / alignment * alignment;
  size_ = bytes;
}

std::string name(Layout layout) {
  constexpr const char* kNames[] = {"contiguous", "at page start",  "padded rows",
                                    "transposed", "spaced columns", "far rows"};
  return kNames[static_cast<int>(layout)];
}

Tensor::Tensor(DType type, int64_t row_count, int64_t col_count, Layout layout)
    : Matrix{nullptr, type, row_count, col_count, col_count} {
  if (layout == Layout::kPaddedRows) row_stride = cols + 3;
  if (layout == Layout::kFarRows) row_stride = (int64_t{1} << 32) / std::max<int64_t>(rows - 1, 1) + cols;
  if (layout == Layout::kTransposed) row_stride = 1, col_stride = rows;
  if (layout == Layout::kSpacedColumns) row_stride = 2 * cols, col_stride = 2;
  const int64_t count = rows * cols == 0 ? 0 : (rows - 1) * row_stride + (cols - 1) * col_stride + 1;
  const size_t bytes = count * size_bytes(dtype);
  using enum GuardedBuffer::Touches;
  buffer = layout == Layout::kFarRows
               ? GuardedBuffer::sparse(bytes)
               : GuardedBuffer(bytes, 1, layout == Layout::kAtPageStart ? kStartGuard : kEndGuard);
  data = buffer.data();
}

TensorView Tensor::view() const { return {data, dtype, {}, 2, {rows, cols}, {row_stride, col_stride}}; }

TensorView Tensor::vector_view() const { return {data, dtype, {}, 1, {cols}, {col_stride}}; }

void Tensor::fill(float value) const {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; ++col) store(row, col, value);
  }
}

std::vector<uint32_t> Tensor::bits() const {
  std::vector<uint32_t> result(rows * cols);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; ++col) {
      const int64_t offset = (row * row_stride + col * col_stride) * element_bytes();
      memcpy(&result[row * cols + col], static_cast<char*>(data) + offset, element_bytes());
    }
  }
  return result;
}

bool Tensor::gaps_are_unwritten() const {
  std::vector<uint8_t> rest = buffer.bytes();
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; ++col) {
      const int64_t offset = (row * row_stride + col * col_stride) * element_bytes();
      memset(&rest[offset], GuardedBuffer::kUnwritten, element_bytes());
    }
  }
  return rest == std::vector(rest.size(), GuardedBuffer::kUnwritten);
}

Quantized::Quantized(const Format& blocks, int64_t rows, int64_t cols, Layout layout)
    : format(blocks),
      codes(ops::code_dtype(format), rows, cols, layout),
      scales(DType::kFloat32, format.row_blocks(rows), format.col_blocks(cols), layout) {}

ScaledMatrix Quantized::matrix() const {
  return {codes, scales, ops::block_extent(format.block_rows), ops::block_extent(format.block_cols)};
}

double Quantized::value(int64_t row, int64_t col) const {
  return double{codes.load(row, col)} * scales.load(format.row_blocks(row + 1) - 1, format.col_blocks(col + 1) - 1);
}

Packed::Packed(const Quantized& source)
    : weights{nullptr, {}, source.codes.rows, source.codes.cols, source.format},
      buffer(packed_bytes(weights), PackedWeights::kAlignmentBytes) {
  weights.data = buffer.data();
  pack_weights(source.view(), weights);
}

}  // namespace octad::test

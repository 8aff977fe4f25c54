// The drivers of `quantize` and `dequantize`: they cut a matrix into patches of whole blocks and share those out.
#include <algorithm>

#include "cpu/backend.h"
#include "cpu/parallel.h"
#include "cpu/row_kernels.h"
#include "cpu/views.h"
#include "reference/reference.h"

namespace octad::cpu {
namespace {

constexpr double kCyclesPerElement = 0.7;

// Quantizing reads a patch twice, so a patch of one row fits in L1, and one of square blocks in L2.
constexpr int kRowPatchBlocks = 16;
constexpr int kSquarePatchBlocks = 4;

// A patch that has to be copied is one block wide, and tall, which suits a transposed matrix.
struct Staging {
  alignas(kCacheLineBytes) float floats[kBlockSize * kBlockSize];
  alignas(kCacheLineBytes) uint8_t codes[kBlockSize * kBlockSize];
};

// Calls `body(floats, q, staging)` on the parts of both that make up each patch.
template <class Body>
void for_each_patch(const Matrix& floats, const ScaledMatrix& q, int block_rows, const Body& body) {
  const bool is_staged = floats.col_stride != 1 || q.values.col_stride != 1;
  const int64_t rows = is_staged ? kBlockSize : block_rows;
  const int64_t blocks = is_staged ? 1 : block_rows == 1 ? kRowPatchBlocks : kSquarePatchBlocks;
  const int64_t cols = blocks * kBlockSize;
  const int64_t across = ceil_div(floats.cols, cols);
  const int threads = threads_for(kCyclesPerElement * static_cast<double>(floats.rows * floats.cols));
  parallel_for(ceil_div(floats.rows, rows) * across, threads, [&](int64_t begin, int64_t end) {
    Staging staging;
    for (int64_t patch = begin; patch < end; ++patch) {
      const int64_t row = patch / across * rows;
      const int64_t col = patch % across * cols;
      const Matrix scales = window(q.scales, row / q.block_rows, col / kBlockSize, rows, blocks);
      body(window(floats, row, col, rows, cols), {window(q.values, row, col, rows, cols), scales, q.block_rows},
           staging);
    }
  });
}

// Rows `first` to `end` share their scales.
void quantize_block_row(const RowKernels& kernels, const Matrix& x, const ScaledMatrix& out, int64_t first,
                        int64_t end) {
  uint32_t amax_bits[kRowPatchBlocks] = {};
  for (int64_t row = first; row < end; ++row) kernels.raise_amax(address(x, row, 0), x.dtype, x.cols, amax_bits);
  float inverse_scales[kRowPatchBlocks];
  for (int64_t block = 0; block < out.scales.cols; ++block) {
    const float scale = e4m3_block_scale(amax_bits[block]);
    *out.scale_at(first, block) = scale;
    inverse_scales[block] = 1.0f / scale;
  }
  for (int64_t row = first; row < end; ++row) {
    kernels.encode(address(x, row, 0), x.dtype, x.cols, inverse_scales, out.values.at<uint8_t>(row, 0));
  }
}

}  // namespace

void quantize_matrix(Isa isa, const Matrix& x, const ScaledMatrix& out) {
  const RowKernels& kernels = row_kernels_of(isa);
  for_each_patch(x, out, out.block_rows, [&](const Matrix& floats, const ScaledMatrix& q, Staging& staging) {
    const Matrix from = with_contiguous_rows(floats, staging.floats);
    const ScaledMatrix to{contiguous_stand_in(q.values, staging.codes), q.scales, q.block_rows};
    for (int64_t row = 0; row < from.rows; row += q.block_rows) {
      quantize_block_row(kernels, from, to, row, std::min(row + q.block_rows, from.rows));
    }
    copy(to.values, q.values);
  });
}

void dequantize_matrix(Isa isa, const ScaledMatrix& q, const Matrix& out) {
  const RowKernels& kernels = row_kernels_of(isa);
  // With nothing to find in a block first, rows are read from end to end.
  for_each_patch(out, q, 1, [&](const Matrix& floats, const ScaledMatrix& part, Staging& staging) {
    const Matrix from = with_contiguous_rows(part.values, staging.codes);
    const Matrix to = contiguous_stand_in(floats, staging.floats);
    for (int64_t row = 0; row < to.rows; ++row) {
      for (int64_t col = 0; col < to.cols; col += kBlockSize) {
        kernels.convert(address(from, row, col), from.dtype, address(to, row, col), to.dtype,
                        std::min<int64_t>(kBlockSize, to.cols - col), *part.scale_at(row, col / kBlockSize));
      }
    }
    copy(to, floats);
  });
}

// TODO: vector kernels for everything below.
size_t quantize_workspace_bytes(const Quantization&) { return 0; }
void quantize(Isa, const Quantization& quantization, const Context&) { reference::quantize(quantization); }
void dequantize(Isa, const QuantizedStack& q, const Stack& out) { reference::dequantize(q, out); }
void convert(Isa, const Conversion& conversion) { reference::convert(conversion); }
void rms_norm(Isa, const Source& source, const Stack& out) { reference::rms_norm(source, out); }
void rotary(Isa, const Rotation& rotation) { reference::rotary(rotation); }
void fill_rotary_table(const Yarn&, const Matrix&) {}

}  // namespace octad::cpu

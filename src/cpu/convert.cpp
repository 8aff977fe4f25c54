// The drivers of `dequantize` and `convert`.
#include <algorithm>

#include "cpu/backend.h"
#include "cpu/scales.h"

namespace octad::cpu {
namespace {

constexpr double kDecodeCyclesPerElement = 0.7;
constexpr double kCopyCyclesPerCode = 0.1;
constexpr double kCyclesPerScale = 20;

struct DecodeBuffers {
  DecodeBuffers() {}  // NOLINT(modernize-use-equals-default): that would fill them with zeros.

  float scales[kPatchEntries];
  alignas(kCacheLineBytes) float floats[kStagedElements];
  alignas(kCacheLineBytes) uint8_t codes[kStagedElements];
};

struct NoBuffers {};

void convert_scales(const Conversion& conversion) {
  const QuantizedStack& to = conversion.to;
  const Patches patches({.batches = to.shares_scales() ? std::min<int64_t>(to.codes.batches, 1) : to.codes.batches,
                         .rows = to.scales.rows,
                         .cols = to.scales.cols,
                         .block_cols = 1});
  patches.share_out(
      kCyclesPerScale, [] { return NoBuffers{}; },
      [&](NoBuffers /*worker*/, const Window& blocks) {
        for (int64_t row = blocks.row; row < blocks.row + blocks.rows; ++row) {
          for (int64_t col = blocks.col; col < blocks.col + blocks.cols; ++col) {
            conversion.copy_scale(blocks.batch, row, col);
          }
        }
      });
}

void convert_codes(const RowKernels& kernels, const Conversion& conversion) {
  const Stack& from = conversion.from.codes;
  const Stack& to = conversion.to.codes;
  const Patches patches({.batches = to.batches,
                         .rows = to.rows,
                         .cols = to.cols,
                         .is_staged = from.col_stride != 1 || to.col_stride != 1});
  patches.share_out(
      kCopyCyclesPerCode, [] { return NoBuffers{}; },
      [&](NoBuffers /*worker*/, const Window& patch) {
        if (!conversion.recodes()) return copy(patch.in(from), patch.in(to));
        uint8_t staged[kStagedElements];
        const Matrix codes = with_contiguous_rows(patch.in(from), staged);
        const Matrix recoded = contiguous_stand_in(patch.in(to), staged);
        for (int64_t row = 0; row < patch.rows; ++row) {
          kernels.recode(codes.at<uint8_t>(row, 0), recoded.at<uint8_t>(row, 0), patch.cols);
        }
        copy(recoded, patch.in(to));
      });
}

}  // namespace

void dequantize(Isa isa, const QuantizedStack& q, const Stack& out) {
  const RowKernels& kernels = row_kernels_of(isa);
  // Blocks may be cut, so a patch fits the buffers.
  const Patches patches({.batches = out.batches,
                         .rows = out.rows,
                         .cols = out.cols,
                         .block_rows = q.block_rows,
                         .block_cols = q.block_cols,
                         .is_staged = q.codes.col_stride != 1 || out.col_stride != 1});
  patches.share_out(
      kDecodeCyclesPerElement, [] { return DecodeBuffers(); },
      [&](DecodeBuffers& buffers, const Window& patch) {
        const Window blocks = patches.blocks_of(patch);
        load_scales(q.scales, blocks, buffers.scales);
        std::fill_n(buffers.scales + blocks.rows * blocks.cols, kSpareEntries, 0.0f);
        const Matrix from = with_contiguous_rows(patch.in(q.codes), buffers.codes);
        const Matrix to = contiguous_stand_in(patch.in(out), buffers.floats);
        for (int row = 0; row < patch.rows; ++row) {
          kernels.scale(address(from, row, 0), from.dtype, address(to, row, 0), to.dtype, patch.cols,
                        {buffers.scales + row / q.block_rows * blocks.cols, q.block_cols});
        }
        copy(to, patch.in(out));
      });
}

void convert(Isa isa, const Conversion& conversion) {
  convert_scales(conversion);
  if (conversion.writes_codes()) convert_codes(row_kernels_of(isa), conversion);
}

}  // namespace octad::cpu

// The driver of `check_ranges`. Vectors tell whether a row has a fault, and only then is its place looked for.
#include <cstdint>

#include "cpu/backend.h"
#include "cpu/patches.h"
#include "cpu/row_kernels.h"

namespace octad::cpu {
namespace {

constexpr double kCyclesPerByte = 0.1;

void look_in_row(const RangeCheck& check, int part, const Window& patch, int64_t row) {
  for (int64_t col = patch.col; col < patch.col + patch.cols; ++col) {
    if (check.is_in_range(part, patch.batch, row, col)) continue;
    const int64_t index = check.index(part, patch.batch, row, col);
    return update_atomically(check.findings[part],
                             [&](int64_t first) { return first < 0 || index < first ? index : first; });
  }
}

void check_bytes(const RowKernels& kernels, const RangeCheck& check, int part) {
  const Stack& stack = check.bytes(part);
  const RangeCheck::Bytes allowed = check.allowed();
  const auto [batches, rows, cols] = check.extents(part);
  if (batches == 0) return;
  const Patches patches({.batches = batches, .rows = rows, .cols = cols, .is_staged = stack.col_stride != 1});
  patches.share_out(
      kCyclesPerByte, [] { return NoBuffers{}; },
      [&](NoBuffers /*worker*/, const Window& patch) {
        uint8_t staged[kStagedElements];
        const Matrix bytes = with_contiguous_rows(patch.in(stack), staged);
        for (int64_t row = 0; row < patch.rows; ++row) {
          if (kernels.any_above(bytes.at<uint8_t>(row, 0), patch.cols, allowed.bias, allowed.most)) {
            return look_in_row(check, part, patch, patch.row + row);
          }
        }
      });
}

}  // namespace

void check_ranges(Isa isa, const RangeCheck& check) {
  std::fill_n(check.findings, RangeCheck::kParts, -1);
  check_bytes(row_kernels_of(isa), check, RangeCheck::kCodes);
  check_bytes(row_kernels_of(isa), check, RangeCheck::kZeros);
  look_in_row(check, RangeCheck::kGroupIndex, {.rows = 1, .cols = check.extents(RangeCheck::kGroupIndex).cols}, 0);
}

}  // namespace octad::cpu

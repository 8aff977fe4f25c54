#include "cpu/panels.h"

#include <algorithm>
#include <cstring>

#include "cpu/views.h"
#include "cpu/zip.h"

namespace octad::cpu {
namespace {

using cpu_panels::group_cols;
using cpu_panels::offset_in_panel;

template <class Vector>
void zip_strided(const uint8_t* from, int64_t stride, uint8_t* to, int64_t to_stride) {
  zip_four<Vector>({from, from + stride, from + 2 * stride, from + 3 * stride}, to, to_stride);
}

// `Kernels::interleave` for int8.
void interleave_quads(const uint8_t* rows, int64_t row_stride, int64_t cols, uint8_t* panel) {
  for (int row = 0; row < kPanelRows; row += 4) {
    for (int64_t col = 0; col < cols; col += sizeof(Quads)) {
      zip_strided<Quads>(rows + row * row_stride + col, row_stride, panel + offset_in_panel(DType::kInt8, row, col),
                         kCacheLineBytes);
    }
  }
}

RowMask find_nan_rows(DType dtype, const uint8_t* panel, int64_t bytes) {
  if (dtype == DType::kInt8) return 0;
  const uint8_t mask = dtype == DType::kE4M3 ? kE4M3Nan : 0xff;
  const uint8_t nan = dtype == DType::kE4M3 ? kE4M3Nan : kFnuzNan;
  // The usual answer comes from a loop that the compiler vectorizes.
  uint8_t least = 1;
  for (int64_t i = 0; i < bytes; ++i) least = std::min<uint8_t>(least, (panel[i] & mask) ^ nan);
  if (least != 0) return 0;
  RowMask rows = 0;
  for (int64_t i = 0; i < bytes; ++i) {
    if ((panel[i] & mask) == nan) rows |= 1 << (i / group_cols(dtype) % kPanelRows);
  }
  return rows;
}

// By value: a store of bytes may alias anything, and would make the compiler read the strides again.
void gather_columns(const Matrix codes, int64_t first_col, uint8_t* panel) {
  const int group = group_cols(codes.dtype);
  int64_t col = first_col;
  static_assert(sizeof(Bytes) == kPanelRows);
  // In a transposed matrix, a panel only has to zip the columns of a group.
  for (; codes.rows == kPanelRows && codes.row_stride == 1 && col + group <= codes.cols; col += group) {
    const uint8_t* from = codes.at<uint8_t>(0, col);
    if (group == 4) {
      zip_strided<Bytes>(from, codes.col_stride, panel + col * kPanelRows, sizeof(Bytes));
    } else {
      Bytes pairs[2];
      zip_two(from, from + codes.col_stride, pairs);
      memcpy(panel + col * kPanelRows, pairs, sizeof pairs);
    }
  }
  memset(panel + col * kPanelRows, 0, cpu_panels::panel_bytes(codes.cols) - col * kPanelRows);
  for (; col < codes.cols; ++col) {
    uint8_t* to = panel + offset_in_panel(codes.dtype, 0, col);
    for (int64_t row = 0; row < codes.rows; ++row) to[row * group] = *codes.at<uint8_t>(row, col);
  }
}

RowMask gather_block(const Kernels* kernels, const Matrix& codes, uint8_t* panel) {
  int done = 0;
  if (kernels != nullptr && codes.rows == kPanelRows && codes.col_stride == 1) {
    done = static_cast<int>(codes.cols) / kInterleaveCols * kInterleaveCols;
    const uint8_t* rows = codes.at<uint8_t>(0, 0);
    if (codes.dtype == DType::kInt8) {
      interleave_quads(rows, codes.row_stride, done, panel);
    } else if (!kernels->interleave(rows, codes.row_stride, done, panel) && codes.dtype == DType::kE4M3 &&
               done == codes.cols) {
      return 0;
    }
  }
  gather_columns(codes, done, panel);
  return find_nan_rows(codes.dtype, panel, cpu_panels::panel_bytes(codes.cols));
}

// One column after another, so a pair of FP8 codes and a 16-bit float move alike.
void gather_halves(const Kernels& kernels, const Matrix& halves, uint8_t* panel) {
  int64_t done = 0;
  if (halves.rows == kPanelRows && halves.col_stride == 1) {
    done = halves.cols * 2 / kInterleaveCols * kInterleaveCols;
    for (int64_t byte = 0; byte < done; byte += kBlockSize) {
      kernels.interleave(static_cast<const uint8_t*>(halves.data) + byte, halves.row_stride * 2,
                         static_cast<int>(std::min<int64_t>(done - byte, kBlockSize)), panel + byte * kPanelRows);
    }
  }
  if (done == halves.cols * 2) return;
  uint8_t* to = panel + done * kPanelRows;
  const Matrix rest = window(halves, 0, done / 2, kPanelRows, halves.cols);
  memset(to, 0, 2 * cpu_panels::panel_bytes(rest.cols));
  copy(rest, {to, rest.dtype, rest.rows, rest.cols, 1, kPanelRows});
}

template <DType kDType>
void scatter_block(const uint8_t* panel, const Matrix codes) {
  constexpr int kGroup = group_cols(kDType);
  const int64_t whole_cols = codes.col_stride == 1 ? codes.cols / kGroup * kGroup : 0;
  for (int64_t row = 0; row < codes.rows; ++row) {
    auto* to = codes.at<uint8_t>(row, 0);
    int64_t col = 0;
    for (; col < whole_cols; col += kGroup) memcpy(to + col, panel + offset_in_panel(kDType, row, col), kGroup);
    for (; col < codes.cols; ++col) to[col * codes.col_stride] = panel[offset_in_panel(kDType, row, col)];
  }
}

}  // namespace

RowMask gather_panel(const Kernels* kernels, const Matrix& codes, uint8_t* panel) {
  if (codes.holds_floats()) {
    gather_halves(*kernels, codes, panel);
    return 0;
  }
  RowMask nan_rows = 0;
  for (int64_t col = 0; col < codes.cols; col += kBlockSize) {
    nan_rows |= gather_block(kernels, window(codes, 0, col, kPanelRows, kBlockSize), panel + col * kPanelRows);
  }
  return nan_rows;
}

void scatter_panel(const uint8_t* panel, const Matrix& codes) {
  const auto scatter = codes.dtype == DType::kInt8 ? scatter_block<DType::kInt8> : scatter_block<DType::kE4M3>;
  for (int64_t col = 0; col < codes.cols; col += kBlockSize) {
    scatter(panel + col * kPanelRows, window(codes, 0, col, kPanelRows, kBlockSize));
  }
}

}  // namespace octad::cpu

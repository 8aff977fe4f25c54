#include <cstring>

#include "cpu/backend.h"
#include "cpu/panels.h"
#include "cpu/parallel.h"
#include "cpu/views.h"

namespace octad::cpu {
namespace {

constexpr double kCyclesPerCode = 0.5;

template <class Body>
void for_each_panel(const Matrix& codes, const Body& body) {
  const int threads = threads_for(kCyclesPerCode * static_cast<double>(codes.rows * codes.cols));
  parallel_for(ceil_div(codes.rows, kPanelRows), threads, [&](int64_t begin, int64_t end) {
    for (int64_t panel = begin; panel < end; ++panel) body(panel);
  });
}

}  // namespace

void pack_codes(const Matrix& codes, const ScaledMatrix& packed) {
  const Kernels* kernels = kernels_of(selected_isa());
  RowMask* nan_rows = packed_nan_rows(packed.values);
  // Up to the scales, so that equal weights give equal buffers.
  memset(nan_rows, 0, static_cast<char*>(packed.scales.data) - reinterpret_cast<char*>(nan_rows));
  for_each_panel(codes, [&](int64_t panel) {
    RowMask found = 0;
    for (int64_t col = 0; col < codes.cols; col += kBlockSize) {
      found |= gather_panel_block(kernels, window(codes, panel * kPanelRows, col, kPanelRows, kBlockSize),
                                  packed_panel_block(packed.values, panel, col));
    }
    nan_rows[panel] = found;
  });
}

void unpack_codes(const ScaledMatrix& packed, const Matrix& codes) {
  for_each_panel(codes, [&](int64_t panel) {
    for (int64_t col = 0; col < codes.cols; col += kBlockSize) {
      scatter_panel_block(packed_panel_block(packed.values, panel, col),
                          window(codes, panel * kPanelRows, col, kPanelRows, kBlockSize));
    }
  });
}

}  // namespace octad::cpu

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

Matrix rows_of_panel(const Matrix& codes, int64_t panel) {
  return window(codes, panel * kPanelRows, 0, kPanelRows, codes.cols);
}

}  // namespace

void pack_codes(const Matrix& codes, const ScaledMatrix& packed) {
  const Kernels* kernels = kernels_of(selected_isa());
  RowMask* nan_rows = packed_nan_rows(packed.values);
  // Up to the scales, so that equal weights give equal buffers.
  memset(nan_rows, 0, static_cast<char*>(packed.scales.data) - reinterpret_cast<char*>(nan_rows));
  for_each_panel(codes, [&](int64_t panel) {
    nan_rows[panel] = gather_panel(kernels, rows_of_panel(codes, panel), packed_panel(packed.values, panel, 0));
  });
}

void unpack_codes(const ScaledMatrix& packed, const Matrix& codes) {
  for_each_panel(
      codes, [&](int64_t panel) { scatter_panel(packed_panel(packed.values, panel, 0), rows_of_panel(codes, panel)); });
}

}  // namespace octad::cpu

#include "cpu/backend.h"
#include "formats/packed_layout.h"
#include "octad/error.h"

namespace octad::cpu {
namespace {

void copy_scales(const Matrix& from, const Matrix& to) {
  for (int64_t row = 0; row < from.rows; ++row) {
    for (int64_t col = 0; col < from.cols; ++col) *to.at<float>(row, col) = *from.at<float>(row, col);
  }
}

}  // namespace

void pack_weights(const ScaledMatrix& w, const ScaledMatrix& packed) {
  auto* bytes = static_cast<uint8_t*>(packed.values.data);
  for (int64_t row = 0; row < w.values.rows; ++row) {
    for (int64_t col = 0; col < w.values.cols; ++col) bytes[row * w.values.cols + col] = load_code(w, row, col);
  }
  copy_scales(w.scales, packed.scales);
}

void unpack_weights(const ScaledMatrix& packed, const ScaledMatrix& out) {
  for (int64_t row = 0; row < out.values.rows; ++row) {
    for (int64_t col = 0; col < out.values.cols; ++col) *out.values.at<uint8_t>(row, col) = load_code(packed, row, col);
  }
  copy_scales(packed.scales, out.scales);
}

void quantize(Isa, const Matrix&, const ScaledMatrix&) { throw DeviceError("no vector kernels"); }
void dequantize(Isa, const ScaledMatrix&, const Matrix&) { throw DeviceError("no vector kernels"); }
size_t matmul_workspace_bytes(Isa, const Product&, const Context&) { throw DeviceError("no vector kernels"); }
void matmul(Isa, const Product&, const Context&) { throw DeviceError("no vector kernels"); }
std::string explain_matmul(Isa, const Product&, const Context&) { throw DeviceError("no vector kernels"); }

}  // namespace octad::cpu

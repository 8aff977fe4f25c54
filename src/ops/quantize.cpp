#include "octad/quantize.h"

#include <algorithm>

#include "cpu/backend.h"
#include "cuda/backend.h"
#include "ops/checks.h"
#include "reference/reference.h"

namespace octad {
namespace {

using namespace ops;

TensorView select_outermost(const TensorView& view, int64_t index) {
  TensorView part{static_cast<char*>(view.data) + index * view.strides[0] * size_bytes(view.dtype), view.dtype,
                  view.device, view.rank - 1};
  std::copy_n(view.shape.begin() + 1, part.rank, part.shape.begin());
  std::copy_n(view.strides.begin() + 1, part.rank, part.strides.begin());
  return part;
}

// Calls `run` on as few matrices as cover both tensors: one, unless strides or partial blocks break the run of rows.
template <class Run>
void for_each_matrix(const Argument& argument, const TensorView& floats, const QuantizedView& q, const Run& run) {
  const Shape shape = shape_of(floats);
  if (count_elements(shape) == 0) return;
  const bool is_one_matrix =
      floats.rank <= 2 ||
      (floats.row_stride() && q.codes.row_stride() && q.scales.row_stride() &&
       shape[floats.rank - 2] % q.format.block_rows == 0 && count_elements(shape.first(floats.rank - 1)) <= kMaxExtent);
  if (is_one_matrix) return run(as_matrix(argument, floats), as_matrix(argument, q));
  for (int64_t i = 0; i < shape[0]; ++i) {
    for_each_matrix(argument, select_outermost(floats, i),
                    {select_outermost(q.codes, i), select_outermost(q.scales, i), q.format}, run);
  }
}

}  // namespace

void quantize(const TensorView& x, const QuantizedView& out, const Context& context) {
  constexpr Argument kX{"quantize", "x"};
  constexpr Argument kOut{"quantize", "out"};
  check_format({"quantize", "format"}, out.format);
  check_floats(kX, x, x.device);
  check_quantized(kOut, out, x.device);
  check_shape(kOut.codes(), shape_of(out.codes), shape_of(x));
  check_has_data(kX, x);
  check_has_data(kOut, out);
  check_writable(kOut, out);
  check_apart(kOut.codes(), out.codes, kX, x);
  check_apart(kOut.scales(), out.scales, kX, x);

  for_each_matrix(kX, x, out, [&](const Matrix& floats, const ScaledMatrix& q) {
    if (x.device.kind == DeviceKind::kCuda) return cuda::quantize(x.device.index, floats, q, context);
    const cpu::Isa isa = cpu::selected_isa();
    return isa == cpu::Isa::kScalar ? reference::quantize(floats, q) : cpu::quantize(isa, floats, q);
  });
}

void dequantize(const QuantizedView& q, const TensorView& out, const Context& context) {
  constexpr Argument kQ{"dequantize", "q"};
  constexpr Argument kOut{"dequantize", "out"};
  const Device device = q.codes.device;
  check_quantized(kQ, q, device);
  check_floats(kOut, out, device);
  check_shape(kOut, shape_of(out), shape_of(q.codes));
  check_has_data(kQ, q);
  check_has_data(kOut, out);
  check_writable(kOut, out);
  check_apart(kOut, out, kQ.codes(), q.codes);
  check_apart(kOut, out, kQ.scales(), q.scales);

  for_each_matrix(kQ, out, q, [&](const Matrix& floats, const ScaledMatrix& codes) {
    if (device.kind == DeviceKind::kCuda) return cuda::dequantize(device.index, codes, floats, context);
    const cpu::Isa isa = cpu::selected_isa();
    return isa == cpu::Isa::kScalar ? reference::dequantize(codes, floats) : cpu::dequantize(isa, codes, floats);
  });
}

}  // namespace octad

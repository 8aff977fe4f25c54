#include "tensors.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "formats/portable.h"
#include "octad/error.h"

namespace octad::binding {
namespace {

// In the order of `DType`.
constexpr std::array kScalarTypes{ScalarType::Float, ScalarType::Half, ScalarType::BFloat16, ScalarType::Float8_e4m3fn};

int32_t shim_dtype(DType dtype) {
  switch (dtype) {
    case DType::kFloat32: return aoti_torch_dtype_float32();
    case DType::kFloat16: return aoti_torch_dtype_float16();
    case DType::kBFloat16: return aoti_torch_dtype_bfloat16();
    default: return aoti_torch_dtype_float8_e4m3fn();
  }
}

bool fits_a_view(const Tensor& tensor) { return tensor.dim() <= TensorView::kMaxRank || tensor.is_contiguous(); }

void fill_contiguous_strides(Shape shape, int64_t* strides) {
  uint64_t stride = 1;  // Unsigned, so that a shape too large to allocate cannot overflow here.
  for (size_t dim = shape.size(); dim-- > 0;) {
    strides[dim] = static_cast<int64_t>(stride);
    stride *= std::max<int64_t>(shape[dim], 1);
  }
}

TensorView contiguous_view(void* data, Shape shape, DType dtype, Device device) {
  TensorView view{data, dtype, device, std::min(static_cast<int>(shape.size()), TensorView::kMaxRank)};
  std::ranges::copy(shape.last(view.rank), view.shape.begin());
  view.shape[0] *= ops::count_elements(shape.first(shape.size() - view.rank));
  fill_contiguous_strides(ops::shape_of(view), view.strides.data());
  return view;
}

}  // namespace

Shape shape_of(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  return {sizes.data(), sizes.size()};
}

Device device_of(const Argument& argument, const Tensor& tensor) {
  if (tensor.is_cuda()) return {DeviceKind::kCuda, tensor.get_device_index()};
  if (!tensor.is_cpu()) argument.refuse("device cpu or cuda", "another kind");
  return {};
}

DType dtype_of(const Argument& argument, ScalarType type) {
  const auto* found = std::ranges::find(kScalarTypes, type);
  if (found == kScalarTypes.end()) {
    argument.refuse("dtype float32, float16, bfloat16 or float8_e4m3fn", torch::headeronly::toString(type));
  }
  return static_cast<DType>(found - kScalarTypes.begin());
}

TensorView view_of(const Argument& argument, const Tensor& tensor) {
  const Shape shape = shape_of(tensor);
  if (shape.empty()) argument.refuse("at least 1 dimension", "shape []");
  if (!fits_a_view(tensor)) {
    argument.refuse("a contiguous tensor, or at most " + std::to_string(TensorView::kMaxRank) + " dimensions",
                    "gaps in shape " + ops::describe(shape));
  }
  TensorView view =
      contiguous_view(tensor.data_ptr(), shape, dtype_of(argument, tensor.scalar_type()), device_of(argument, tensor));
  if (shape.size() <= TensorView::kMaxRank) std::ranges::copy(tensor.strides(), view.strides.begin());
  return view;
}

Operand readable(const Argument& argument, const Tensor& tensor) {
  if (fits_a_view(tensor)) {
    const TensorView view = view_of(argument, tensor);
    if (view.row_stride() && is_aligned(view.data, size_bytes(view.dtype))) return {tensor, view};
  }
  Operand copy = allocate(shape_of(tensor), dtype_of(argument, tensor.scalar_type()), device_of(argument, tensor));
  TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(copy.tensor.get(), tensor.get(), /*non_blocking=*/0));
  return copy;
}

Operand allocate(Shape shape, DType dtype, Device device) {
  std::vector<int64_t> strides(shape.size());
  fill_contiguous_strides(shape, strides.data());
  const int32_t kind = device.kind == DeviceKind::kCuda ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu();
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(std::ssize(shape), shape.data(), strides.data(), shim_dtype(dtype), kind, device.index,
                               &handle) != 0) {
    throw DeviceError("out of memory on " + name(device) + " for " + std::string(name(dtype)) + " " +
                      ops::describe(shape));
  }
  Tensor tensor(handle);
  const TensorView view = contiguous_view(tensor.data_ptr(), shape, dtype, device);
  return {std::move(tensor), view};
}

}  // namespace octad::binding

// torch's tensors as the core's views, and new tensors from torch's allocator.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "octad/tensor_view.h"
#include "ops/checks.h"
#include "ops/workspace.h"

namespace octad::binding {

using ops::Argument;
using ops::Extents;
using ops::Shape;
using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

/// A view, and the tensor that keeps its memory alive.
struct Operand {
  Tensor tensor;
  TensorView view;
};

/// Refuses a tensor without dimensions, or with more than `Extents` holds.
Shape shape_of(const Argument& argument, const Tensor& tensor);
Device device_of(const Argument& argument, const Tensor& tensor);
DType dtype_of(const Argument& argument, ScalarType type);

/// The tensor as it lies. Dimensions beyond the most that a view has are folded into its first.
TensorView view_of(const Argument& argument, const Tensor& tensor);
std::optional<TensorView> view_of(const Argument& argument, const OptionalTensor& tensor);

/// A contiguous tensor, not initialized.
Operand allocate(Shape shape, DType dtype, Device device);

/// Contiguous too if `column_multiple` is 0; else column-major, with columns padded to a multiple of that many rows.
Tensor allocate_scales(Shape shape, DType dtype, Device device, int64_t column_multiple);

/// The temporary tensors of one call. They are freed with it, and torch's allocator hands their memory only to later
/// work on the same stream.
class Temporaries {
 public:
  /// An input as the core can read it in one pass: the tensor itself, or a contiguous copy if its matrices are not
  /// evenly spaced or its elements are misaligned, as those mapped from some safetensors files are. Never for an
  /// operand that is written.
  TensorView readable(const Argument& argument, const Tensor& tensor);
  std::optional<TensorView> readable(const Argument& argument, const OptionalTensor& tensor);

  /// The same for a product, which also needs evenly spaced rows.
  TensorView readable_rows(const Argument& argument, const Tensor& tensor);

  /// An input that the host reads. A copy from a GPU waits for it, and cannot be part of a CUDA graph.
  TensorView on_cpu(const Argument& argument, const Tensor& tensor);
  TensorView copy_to(Device device, const std::vector<int32_t>& entries);

  ops::WorkspaceSource workspace_on(Device device);

 private:
  TensorView copy(const Argument& argument, const Tensor& tensor);
  TensorView copy(const Argument& argument, const Tensor& tensor, Device device);

  std::vector<Tensor> copies_;
  OptionalTensor workspace_;
};

}  // namespace octad::binding

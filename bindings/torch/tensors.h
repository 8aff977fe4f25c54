// torch's tensors as the core's views, and new tensors from torch's allocator.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <vector>

#include "octad/tensor_view.h"
#include "ops/checks.h"

namespace octad::binding {

using ops::Argument;
using ops::Shape;
using torch::headeronly::ScalarType;
using torch::stable::Tensor;

/// A view, and the tensor that keeps its memory alive.
struct Operand {
  Tensor tensor;
  TensorView view;
};

Shape shape_of(const Tensor& tensor);
Device device_of(const Argument& argument, const Tensor& tensor);
DType dtype_of(const Argument& argument, ScalarType type);

/// The tensor as it lies. Dimensions beyond the most that a view has are folded into its first.
TensorView view_of(const Argument& argument, const Tensor& tensor);

/// An input as the core can read it: the tensor itself, or a contiguous copy if its rows are not evenly spaced or its
/// elements are misaligned, as those mapped from some safetensors files are.
Operand readable(const Argument& argument, const Tensor& tensor);

/// A contiguous tensor, not initialized.
Operand allocate(Shape shape, DType dtype, Device device);

}  // namespace octad::binding

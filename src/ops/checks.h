// Argument checks, and the step from a caller's views to the operands of the back ends.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "formats/operands.h"
#include "octad/packed_weights.h"
#include "octad/tensor_view.h"

namespace octad::ops {

/// The most rows or columns of a matrix. GPU tile coordinates are 32-bit, and a last tile reaches past the edge.
constexpr int64_t kMaxExtent = (int64_t{1} << 31) - 4096;

/// An argument, or a part of one, as messages name it: `w` or `w.scales`.
struct Argument {
  std::string_view operation;
  std::string_view name;
  std::string_view part{};

  [[nodiscard]] Argument codes() const { return {operation, name, ".codes"}; }
  [[nodiscard]] Argument scales() const { return {operation, name, ".scales"}; }

  [[noreturn]] void refuse(const std::string& expected, const std::string& got) const;
};

using Shape = std::span<const int64_t>;

inline Shape shape_of(const TensorView& view) { return {view.shape.data(), static_cast<size_t>(view.rank)}; }
std::string describe(Shape shape);
int64_t count_elements(Shape shape);

void check_format(const Argument& argument, const Format& format);
void check_shape(const Argument& argument, Shape shape, Shape expected);
void check_device(const Argument& argument, Device device, Device expected);

// Each of these checks all that can be said of one argument and its device, but for null pointers.
void check_floats(const Argument& argument, const TensorView& view, Device device);
void check_quantized(const Argument& argument, const QuantizedView& view, Device device);
void check_packed(const Argument& argument, const PackedWeights& weights, Device device);

void check_has_data(const Argument& argument, const TensorView& view);
void check_has_data(const Argument& argument, const QuantizedView& view);
void check_has_data(const Argument& argument, const PackedWeights& weights);

/// Refuses an output of which two elements are one place in memory.
void check_writable(const Argument& argument, const TensorView& view);
void check_writable(const Argument& argument, const QuantizedView& view);

/// Refuses an output that overlaps an input. Different columns of one buffer do not overlap.
void check_apart(const Argument& argument, const TensorView& output, const Argument& other, const TensorView& input);

/// All dimensions but the last as rows. Refuses a view whose rows are not evenly spaced.
Matrix as_matrix(const Argument& argument, const TensorView& view);
ScaledMatrix as_matrix(const Argument& argument, const QuantizedView& view);
ScaledMatrix as_matrix(const PackedWeights& weights);

/// The whole buffer, as one row of bytes.
TensorView as_bytes(const PackedWeights& weights);

}  // namespace octad::ops

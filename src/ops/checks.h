// The checks of plain arguments.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

#include "formats/matrix.h"
#include "octad/tensor_view.h"

namespace octad::ops {

/// The most rows or columns of a matrix. GPU tile coordinates are 32-bit, and a last tile reaches past the edge.
constexpr int64_t kMaxExtent = (int64_t{1} << 31) - 4096;

/// An argument, or a part of one, as messages name it: `w` or `w.scales`.
struct Argument {
  std::string_view operation;
  std::string_view name;
  std::string_view part{};

  [[nodiscard]] Argument with(std::string_view member) const { return {operation, name, member}; }
  [[nodiscard]] Argument codes() const { return with(".codes"); }
  [[nodiscard]] Argument scales() const { return with(".scales"); }
  [[nodiscard]] Argument offsets() const { return with(".expert_offsets"); }
  [[nodiscard]] Argument counts() const { return with(".expert_rows"); }
  [[nodiscard]] Argument zeros() const { return with(".zeros"); }
  [[nodiscard]] Argument group_index() const { return with(".group_index"); }
  [[nodiscard]] Argument global_scale() const { return with(".global_scale"); }

  [[noreturn]] void refuse(const std::string& expected, const std::string& got) const;
};

using Shape = std::span<const int64_t>;

/// A shape that can be changed. It stays off the heap, since an eager call makes several.
class Extents {
 public:
  /// The most that torch's own operators take.
  static constexpr size_t kMaxRank = 64;

  /// `shape` has at most `kMaxRank` dimensions, and one more may be appended.
  explicit Extents(Shape shape) : rank_(shape.size()) { std::ranges::copy(shape, extents_.begin()); }

  [[nodiscard]] int64_t* begin() { return extents_.data(); }
  [[nodiscard]] int64_t* end() { return begin() + rank_; }
  /// The last extent is 1 from the end.
  [[nodiscard]] int64_t& from_end(size_t place) { return extents_[rank_ - place]; }
  void append(int64_t extent) { extents_[rank_++] = extent; }

  [[nodiscard]] Shape shape() const { return {extents_.data(), rank_}; }

 private:
  std::array<int64_t, kMaxRank + 1> extents_;
  size_t rank_;
};

inline Shape shape_of(const TensorView& view) { return {view.shape.data(), static_cast<size_t>(view.rank)}; }
std::string describe(Shape shape);
std::string describe(double number);
std::string describe_layout(const TensorView& view);
int64_t count_elements(Shape shape);

void check_shape(const Argument& argument, Shape shape, Shape expected);
void check_extents(const Argument& argument, Shape shape);
void check_device(const Argument& argument, Device device, Device expected);
void check_dtype(const Argument& argument, DType dtype, std::initializer_list<DType> allowed);
void check_amax_cap(const Argument& argument, float cap, float amax_floor);

// Each of these checks all that can be said of one argument and its device, but for null pointers.
void check_view(const Argument& argument, const TensorView& view, Device device);
void check_floats(const Argument& argument, const TensorView& view, Device device);
/// A vector of int32 or int64.
void check_integers(const Argument& argument, const TensorView& view, Device device);
/// It has the shape, type and device of `model`.
void check_like(const Argument& argument, const TensorView& view, const TensorView& model);

/// Refuses gaps in the last `dims` dimensions.
void check_contiguous_tail(const Argument& argument, const TensorView& view, int dims);

/// `given` with the extents of `grid`, by strides of 0 where it has only one.
TensorView broadcast(const Argument& argument, const TensorView& given, Shape grid);

void check_has_data(const Argument& argument, const TensorView& view);

/// Refuses an output of which two elements are one place in memory.
void check_writable(const Argument& argument, const TensorView& view);

/// Refuses an output that overlaps an input. Different columns of one buffer do not overlap.
void check_apart(const Argument& argument, const TensorView& output, const Argument& other, const TensorView& input);

/// Whether each element of one is the same element of the other.
bool is_same_memory(const TensorView& a, const TensorView& b);

/// All dimensions but the last as rows. Refuses a view whose rows are not evenly spaced.
Matrix as_matrix(const Argument& argument, const TensorView& view);

}  // namespace octad::ops

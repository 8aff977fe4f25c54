#include "ops/checks.h"

#include <algorithm>
#include <array>
#include <utility>

#include "formats/packed_layout.h"
#include "octad/error.h"

namespace octad::ops {
namespace {

// Far beyond any memory, and small enough that sizes and offsets in bytes cannot overflow.
constexpr double kMaxElements = 0x1p56;

Shape strides_of(const TensorView& view) { return {view.strides.data(), static_cast<size_t>(view.rank)}; }

std::string describe_layout(const TensorView& view) {
  return "shape " + describe(shape_of(view)) + " with strides " + describe(strides_of(view));
}

void check_extents(const Argument& argument, Shape shape) {
  double count = 1;
  for (const int64_t extent : shape) {
    if (extent < 0 || extent > kMaxExtent) {
      argument.refuse("extents from 0 to " + std::to_string(kMaxExtent), "shape " + describe(shape));
    }
    count *= static_cast<double>(std::max<int64_t>(extent, 1));
  }
  if (count > kMaxElements) argument.refuse("at most 2^56 elements", "shape " + describe(shape));
}

void check_view(const Argument& argument, const TensorView& view, Device device) {
  if (view.rank < 1 || view.rank > TensorView::kMaxRank) {
    argument.refuse("1 to " + std::to_string(TensorView::kMaxRank) + " dimensions", std::to_string(view.rank));
  }
  check_device(argument, view.device, device);
  check_extents(argument, shape_of(view));
  for (int dim = 0; dim < view.rank; ++dim) {
    const double reach = static_cast<double>(view.strides[dim]) * static_cast<double>(view.shape[dim]);
    if (view.strides[dim] < 0 || reach > kMaxElements) {
      argument.refuse("strides that are not negative and reach at most 2^56 elements", describe_layout(view));
    }
  }
  if (!is_aligned(view.data, size_bytes(view.dtype))) {
    argument.refuse("an address aligned for " + std::string(name(view.dtype)), "one that is not");
  }
}

void check_dtype(const Argument& argument, DType dtype, DType expected) {
  if (dtype != expected) argument.refuse("dtype " + std::string(name(expected)), std::string(name(dtype)));
}

// The bytes that a view touches: `row_bytes` from each of a run of starts, `pitch_bytes` apart.
struct Footprint {
  uintptr_t begin;
  uintptr_t end;
  uintptr_t row_bytes;
  uintptr_t pitch_bytes;
};

Footprint footprint(const TensorView& view) {
  const auto reach = [&](int dim) { return (view.shape[dim] - 1) * view.strides[dim]; };
  const uintptr_t element_bytes = size_bytes(view.dtype);
  int64_t last = 0;
  for (int dim = 0; dim < view.rank; ++dim) last += reach(dim);
  const auto begin = reinterpret_cast<uintptr_t>(view.data);
  return {begin, begin + (last + 1) * element_bytes, (reach(view.rank - 1) + 1) * element_bytes,
          view.row_stride().value_or(0) * element_bytes};
}

bool overlap(const Footprint& a, const Footprint& b) {
  if (a.begin > b.begin) return overlap(b, a);
  if (a.end <= b.begin) return false;
  if (a.pitch_bytes != b.pitch_bytes || a.pitch_bytes == 0) return true;
  const uintptr_t shift = (b.begin - a.begin) % a.pitch_bytes;
  return shift < a.row_bytes || shift + b.row_bytes > a.pitch_bytes;
}

}  // namespace

void Argument::refuse(const std::string& expected, const std::string& got) const {
  throw ArgumentError(std::string(operation) + ": " + std::string(name) + std::string(part) + ": expected " + expected +
                      ", got " + got);
}

std::string describe(Shape shape) {
  std::string text;
  for (const int64_t extent : shape) text += (text.empty() ? "" : ", ") + std::to_string(extent);
  return "[" + text + "]";
}

int64_t count_elements(Shape shape) {
  int64_t count = 1;
  for (const int64_t extent : shape) count *= extent;
  return count;
}

void check_format(const Argument& argument, const Format& format) {
  if (format != Format{Element::kE4M3, 1, kBlockSize} && format != Format{Element::kE4M3, kBlockSize, kBlockSize}) {
    argument.refuse("format e4m3:1x128 or e4m3:128x128", format.str());
  }
}

void check_shape(const Argument& argument, Shape shape, Shape expected) {
  if (!std::ranges::equal(shape, expected)) argument.refuse("shape " + describe(expected), describe(shape));
}

void check_device(const Argument& argument, Device device, Device expected) {
  if (device != expected) argument.refuse("device " + name(expected), name(device));
}

void check_floats(const Argument& argument, const TensorView& view, Device device) {
  if (view.dtype != DType::kFloat32 && view.dtype != DType::kFloat16 && view.dtype != DType::kBFloat16) {
    argument.refuse("dtype float32, float16 or bfloat16", std::string(name(view.dtype)));
  }
  check_view(argument, view, device);
}

void check_quantized(const Argument& argument, const QuantizedView& view, Device device) {
  check_format(argument, view.format);
  check_dtype(argument.codes(), view.codes.dtype, DType::kE4M3);
  check_view(argument.codes(), view.codes, device);
  check_dtype(argument.scales(), view.scales.dtype, DType::kFloat32);
  check_view(argument.scales(), view.scales, device);
  const int rank = view.codes.rank;
  TensorView blocks = view.codes;
  blocks.shape[rank - 1] = view.format.col_blocks(blocks.shape[rank - 1]);
  if (rank > 1) blocks.shape[rank - 2] = view.format.row_blocks(blocks.shape[rank - 2]);
  check_shape(argument.scales(), shape_of(view.scales), shape_of(blocks));
}

void check_packed(const Argument& argument, const PackedWeights& weights, Device device) {
  check_format(argument, weights.format);
  check_device(argument, weights.device, device);
  check_extents(argument, std::array{weights.rows, weights.cols});
  if (!is_aligned(weights.data, PackedWeights::kAlignmentBytes)) {
    argument.refuse("an address aligned to " + std::to_string(PackedWeights::kAlignmentBytes) + " bytes",
                    "one that is not");
  }
}

void check_has_data(const Argument& argument, const TensorView& view) {
  if (view.data == nullptr && count_elements(shape_of(view)) != 0) argument.refuse("data", "a null pointer");
}

void check_has_data(const Argument& argument, const QuantizedView& view) {
  check_has_data(argument.codes(), view.codes);
  check_has_data(argument.scales(), view.scales);
}

void check_has_data(const Argument& argument, const PackedWeights& weights) {
  if (weights.data == nullptr && weights.rows * weights.cols != 0) argument.refuse("data", "a null pointer");
}

void check_writable(const Argument& argument, const TensorView& view) {
  if (count_elements(shape_of(view)) == 0) return;
  // Each stride must step over all that the smaller ones reach.
  for (int dim = 0; dim < view.rank; ++dim) {
    int64_t reach = 0;
    for (int inner = 0; inner < view.rank; ++inner) {
      if (std::pair(view.strides[inner], inner) < std::pair(view.strides[dim], dim)) {
        reach += (view.shape[inner] - 1) * view.strides[inner];
      }
    }
    if (view.shape[dim] > 1 && view.strides[dim] <= reach) {
      argument.refuse("elements that do not share memory", describe_layout(view));
    }
  }
}

void check_writable(const Argument& argument, const QuantizedView& view) {
  check_writable(argument.codes(), view.codes);
  check_writable(argument.scales(), view.scales);
  check_apart(argument.scales(), view.scales, argument.codes(), view.codes);
}

void check_apart(const Argument& argument, const TensorView& output, const Argument& other, const TensorView& input) {
  if (count_elements(shape_of(output)) == 0 || count_elements(shape_of(input)) == 0) return;
  if (overlap(footprint(output), footprint(input))) {
    argument.refuse("memory of its own", "memory that overlaps " + std::string(other.name) + std::string(other.part));
  }
}

Matrix as_matrix(const Argument& argument, const TensorView& view) {
  const int last = view.rank - 1;
  const int64_t rows = count_elements(shape_of(view).first(last));
  if (rows > kMaxExtent) argument.refuse("at most " + std::to_string(kMaxExtent) + " rows", std::to_string(rows));
  const std::optional<int64_t> row_stride = view.row_stride();
  if (!row_stride) argument.refuse("evenly spaced rows", describe_layout(view));
  return {view.data, view.dtype, rows, view.shape[last], *row_stride, view.shape[last] > 1 ? view.strides[last] : 1};
}

ScaledMatrix as_matrix(const Argument& argument, const QuantizedView& view) {
  return {as_matrix(argument.codes(), view.codes), as_matrix(argument.scales(), view.scales), view.format.block_rows};
}

ScaledMatrix as_matrix(const PackedWeights& weights) {
  const Packing packing = weights.device.kind == DeviceKind::kCuda ? Packing::kGpuTiles : Packing::kCpuPanels;
  const int64_t col_blocks = weights.format.col_blocks(weights.cols);
  auto* scales = static_cast<char*>(weights.data);
  if (scales != nullptr) scales += packed_scales_offset(packing, weights.rows, weights.cols);
  return {{weights.data, DType::kE4M3, weights.rows, weights.cols},
          {scales, DType::kFloat32, weights.format.row_blocks(weights.rows), col_blocks, col_blocks},
          weights.format.block_rows,
          packing};
}

TensorView as_bytes(const PackedWeights& weights) {
  const ScaledMatrix w = as_matrix(weights);
  const int64_t scale_bytes = w.scales.rows * w.scales.cols * w.scales.element_bytes();
  const int64_t bytes =
      scale_bytes == 0 ? 0 : packed_scales_offset(w.packing, weights.rows, weights.cols) + scale_bytes;
  return TensorView::contiguous(weights.data, DType::kE4M3, {bytes}, weights.device);
}

}  // namespace octad::ops

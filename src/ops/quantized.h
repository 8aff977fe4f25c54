// The checks of quantized arguments, and their step to the operands of the back ends.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "formats/operands.h"
#include "octad/packed_weights.h"
#include "ops/checks.h"

namespace octad::ops {

using Origin = std::array<int32_t, 2>;

std::string_view name(ScaleLayout layout);
std::string describe_origin(const Origin& origin);

/// Whether codes of this format can be multiplied by codes, and activations quantized to it.
inline bool has_8_bit_kernels(const Format& format) {
  return format.element == Element::kE4M3 || format.element == Element::kE4M3Fnuz || format.element == Element::kInt8;
}
inline bool has_zeros(const Format& format) { return format.element >= Element::kUInt2; }
/// False for the formats of activations that no device multiplies in, and that layers therefore leave unquantized.
bool has_arithmetic(const Format& activations);

/// Refuses a format that has no kernels.
void check_format(const Argument& argument, const Format& format);
void check_8_bit_format(const Argument& argument, const Format& format);
/// Of strided scales.
void check_scale_dtype(const Argument& argument, const Format& format, DType dtype);
/// Refuses blocks that a group index cannot take the place of.
void check_indexable(const Argument& argument, const Format& format, const Origin& origin);
/// Refuses an origin or a group index.
void check_whole_blocks(const Argument& argument, const QuantizedView& view);
/// Refuses a layout that such scales cannot have.
void check_layout(const Argument& argument, const Format& format, ScaleLayout layout, int64_t rank);
/// Refuses a way to quantize activations that a product with such weights cannot follow.
void check_activations(std::string_view operation, const Format& weights, const std::optional<Format>& activations,
                       bool has_input_scale, float amax_cap);
/// Refuses codes of another type than the weights have.
void check_same_element(const Argument& argument, const Format& format, const Format& weights);

/// For a format that has kernels.
DType code_dtype(const Format& format);

/// The shape of the tensor that holds the scales of such codes.
Extents scales_shape(Shape codes, const Format& format, ScaleLayout layout = ScaleLayout::kStrided);

/// The format with the largest blocks that an origin does not cut, each within one of `format`.
Format uncut_blocks(const Format& format, const Origin& origin);

/// Its global scale as `[..., rows, 1]`, if it has one.
std::optional<TensorView> global_scale_by_row(const Argument& argument, const QuantizedView& view);

// Each of these checks all that can be said of one argument and its device, but for null pointers.
void check_quantized(const Argument& argument, const QuantizedView& view, Device device);
void check_packed(const Argument& argument, const PackedWeights& weights, Device device);

void check_has_data(const Argument& argument, const QuantizedView& view);
void check_has_data(const Argument& argument, const PackedWeights& weights);
void check_writable_scales(const Argument& argument, const QuantizedView& view);
void check_writable(const Argument& argument, const QuantizedView& view);
void check_apart(const Argument& argument, const TensorView& output, const Argument& other, const QuantizedView& input);
void check_apart(const Argument& argument, const QuantizedView& output, const Argument& other, const TensorView& input);

/// `kWholeExtent` for `Format::kAll`.
int block_extent(int32_t extent);

/// One scale serves several matrices.
bool shares_scales(const QuantizedView& view);

/// Of a packing that is not weight-only. Its scales are float32 and row-major, in `uncut_blocks`.
ScaledMatrix as_matrix(const PackedWeights& weights);

/// The whole buffer, as one row of bytes.
TensorView as_bytes(const PackedWeights& weights);

}  // namespace octad::ops

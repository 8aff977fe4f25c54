#include "octad/quantize.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <string>

#include "ops/dispatch.h"
#include "ops/norm.h"
#include "ops/quantize_weights.h"
#include "ops/quantized.h"
#include "ops/workspace.h"

namespace octad {
namespace {

using namespace ops;

// One call of `quantize`, checked but for its memory.
class Request {
 public:
  Request(const TensorView& x, const QuantizedView& out, const QuantizeVariant& options)
      : x_(x),
        out_(out),
        options_(options),
        norm_(std::get_if<RmsNorm>(&options.producer)),
        is_silu_(std::holds_alternative<SiluMul>(options.producer)),
        operation_(is_silu_           ? "silu_mul_quantize"
                   : norm_ != nullptr ? "rms_norm_quantize"
                                      : "quantize"),
        first_(x) {
    check_8_bit_format(argument("format"), out.format);
    check_floats(argument("x"), x, x.device);
    if (is_silu_) split_gate_and_up();
    if (norm_ != nullptr) {
      check_norm(operation_, x, *norm_);
      second_ = norm_->residual;
    }
    check_quantized(argument("out"), out, x.device);
    check_whole_blocks(argument("out"), out);
    check_shape(argument("out").codes(), shape_of(out.codes), shape_of(first_));
    check_rule();
    check_quirks();
    if (options.scale) read_given(Given::kScale, *options.scale);
    if (options.scale_floor) read_given(Given::kScaleFloor, *options.scale_floor);
    if (options.amax_caps) read_given(Given::kAmaxCap, *options.amax_caps);
    if (options.row_counts) check_row_counts(*options.row_counts);
  }

  void check_memory() const {
    const Argument out = argument("out");
    check_has_data(out, out_);
    check_writable(out, out_);
    check_input(argument("x"), x_);
    if (norm_ != nullptr) {
      check_norm_memory(operation_, x_, *norm_);
      check_apart(out.codes(), out_.codes, *norm_);
      check_apart(out.scales(), out_.scales, *norm_);
      if (norm_->residual) check_apart(argument("residual"), *norm_->residual, out, out_);
    }
    if (options_.row_counts) check_input(argument("row_counts"), *options_.row_counts);
    if (given_ && !is_own_scales(*given_)) check_input(given_argument(), *given_);
  }

  // All stacks have one shape, and so need the same.
  [[nodiscard]] size_t workspace_bytes() const {
    size_t bytes = 0;
    for_each([&](const Quantization& each) { bytes = ops::workspace_bytes(x_.device, each); }, 1);
    return bytes;
  }

  void run(const Context& context, const WorkspaceSource& source) const {
    const Context aligned = with_workspace(context, workspace_bytes(), source);
    for_each([&](const Quantization& each) { ops::run(x_.device, each, aligned); });
  }

 private:
  [[nodiscard]] Argument argument(std::string_view name) const { return {operation_, name}; }
  [[nodiscard]] Argument given_argument() const {
    return argument(options_.scale ? "scale" : options_.amax_caps ? "amax_caps" : "scale_floor");
  }

  // Each block then reads only the scale that it writes.
  [[nodiscard]] bool is_own_scales(const TensorView& given) const {
    return !options_.amax_caps && out_.scale_layout == ScaleLayout::kStrided && is_same_memory(given, out_.scales);
  }

  void check_input(const Argument& input, const TensorView& view) const {
    check_has_data(input, view);
    check_apart(argument("out"), out_, input, view);
    if (norm_ != nullptr && norm_->residual) check_apart(argument("residual"), *norm_->residual, input, view);
  }

  void split_gate_and_up() {
    const int last = x_.rank - 1;
    if (x_.shape[last] % 2 != 0) argument("x").refuse("an even last extent", "shape " + describe(shape_of(x_)));
    first_.shape[last] /= 2;
    second_ = first_;
    if (x_.data == nullptr) return;
    second_->data = advanced(x_.data, first_.shape[last] * x_.strides[last] * size_bytes(x_.dtype));
  }

  void check_rule() const {
    const float floor = options_.amax_floor;
    const float cap = options_.amax_cap;
    check_amax_range(operation_, options_);
    if (options_.truncates && out_.format.element != Element::kInt8) {
      argument("truncates").refuse("a format of integers", out_.format.str());
    }
    if (!options_.scale) return;
    const char* expected = "none beside a static scale";
    if (options_.scale_floor) argument("scale_floor").refuse(expected, "one");
    if (options_.uses_reciprocal) argument("uses_reciprocal").refuse(expected, "one");
    if (std::isfinite(cap)) argument("amax_cap").refuse(expected, describe(cap));
    if (floor != kSmallestAmax) argument("amax_floor").refuse(expected, describe(floor));
  }

  void check_quirks() const {
    const bool has_given = options_.scale || options_.scale_floor;
    if (options_.amax_caps && has_given) argument("amax_caps").refuse("none beside a scale or its floor", "some");
    if (!options_.multiplies) return;
    const bool is_plain = options_.producer.index() == 0 && !options_.uses_reciprocal && !options_.amax_caps;
    if (!options_.truncates || has_given || !is_plain || rule().scale_dtype != DType::kFloat32) {
      argument("multiplies").refuse("truncated codes of x itself under dynamic float32 scales", "other options");
    }
  }

  void read_given(Given meaning, const TensorView& given) {
    meaning_ = meaning;
    check_dtype(given_argument(), given.dtype, {DType::kFloat32});
    check_view(given_argument(), given, x_.device);
    Extents grid = scales_shape(shape_of(out_.codes), out_.format);
    if (shares_scales(out_)) std::ranges::fill(grid, 1);
    given_ = broadcast(given_argument(), given, grid.shape());
  }

  void check_row_counts(const TensorView& counts) const {
    check_integers(argument("row_counts"), counts, x_.device);
    if (x_.rank != 2 && x_.rank != 3) {
      argument("x").refuse("2 or 3 dimensions beside row_counts", "shape " + describe(shape_of(x_)));
    }
    check_shape(argument("row_counts"), shape_of(counts), std::array{x_.rank == 3 ? x_.shape[0] : 1});
  }

  [[nodiscard]] QuantizeRule rule() const {
    return {out_.codes.dtype,         out_.format.scale == ScaleType::kE8M0 ? DType::kUInt8 : out_.scales.dtype,
            options_.truncates,       options_.skips_non_finite,
            options_.amax_floor,      options_.amax_cap,
            options_.uses_reciprocal, options_.multiplies};
  }

  template <class Visit>
  void for_each(const Visit& visit, int64_t most_stacks = INT64_MAX) const {
    if (count_elements(shape_of(out_.scales)) == 0) return;
    const Stacks stacks(
        shape_of(first_),
        {&first_, second_ ? &*second_ : nullptr, &out_.codes, &out_.scales, given_ ? &*given_ : nullptr},
        !options_.row_counts && can_join_rows(out_));
    if (stacks.count() > 1 && shares_scales(out_)) {
      argument("out").scales().refuse("a scale for each matrix, since the matrices are not evenly spaced", "one");
    }
    for (int64_t i = 0; i < std::min(stacks.count(), most_stacks); ++i) {
      Quantization each{{stacks.floats(first_, i)}, stacks.quantized(out_, i), rule()};
      if (norm_ != nullptr) each.source = norm_source(stacks, i, x_, *norm_);
      if (is_silu_ && second_) each.source = {each.source.x, Producer::kSiluMul, stacks.floats(*second_, i)};
      if (given_) {
        each.given = meaning_;
        each.given_scales = stacks.quantized({out_.codes, *given_, out_.format}, i).scales;
      }
      if (options_.row_counts) each.row_counts = as_integers(*options_.row_counts);
      visit(each);
    }
  }

  const TensorView& x_;
  const QuantizedView& out_;
  const QuantizeVariant& options_;
  const RmsNorm* norm_;
  bool is_silu_;
  std::string_view operation_;
  // `x` or its gate; the up values or the residual.
  TensorView first_;
  std::optional<TensorView> second_;
  std::optional<TensorView> given_;
  Given meaning_ = Given::kNothing;
};

QuantizeVariant variant_of(const QuantizeOptions& options) {
  return {.producer = options.producer,
          .scale = options.scale,
          .amax_cap = options.amax_cap,
          .row_counts = options.row_counts,
          .clips = options.clips};
}

}  // namespace

size_t ops::quantize_workspace_bytes(const TensorView& x, const QuantizedView& out, const QuantizeVariant& options) {
  if (!needs_weight_quantizer(out.format, options))
    return with_room_to_align(Request(x, out, options).workspace_bytes());
  check_weight_quantization(x, out, options);
  return 0;
}

void ops::quantize(const TensorView& x, const QuantizedView& out, const QuantizeVariant& options,
                   const Context& context, const WorkspaceSource& source) {
  if (needs_weight_quantizer(out.format, options)) return quantize_weights(x, out, options, context);
  const Request request(x, out, options);
  request.check_memory();
  request.run(context, source);
}

void ops::quantize(const TensorView& x, const QuantizedView& out, const Context& context,
                   const QuantizeVariant& options) {
  quantize(x, out, options, context, [&](size_t bytes) { return provided_workspace("quantize", context, bytes); });
}

size_t quantize_workspace_bytes(const TensorView& x, const QuantizedView& out, const QuantizeOptions& options) {
  return ops::quantize_workspace_bytes(x, out, variant_of(options));
}

void quantize(const TensorView& x, const QuantizedView& out, const Context& context, const QuantizeOptions& options) {
  ops::quantize(x, out, context, variant_of(options));
}

}  // namespace octad

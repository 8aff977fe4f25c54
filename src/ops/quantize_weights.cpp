// The quantizer of weight formats and of clipping, and the search for values that a format does not have.
#include "ops/quantize_weights.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <utility>

#include "cpu/backend.h"
#include "cuda/backend.h"
#include "ops/dispatch.h"
#include "ops/quantized.h"
#include "ops/stacks.h"
#include "reference/reference.h"

namespace octad {
namespace {

using namespace ops;

constexpr Argument kX{"quantize", "x"};
constexpr Argument kOut{"quantize", "out"};

bool has_own_rounding(const QuantizeVariant& options) {
  return options.fills_range || options.divides || options.rounds_ties_down;
}

void check_options(const QuantizedView& out, const QuantizeVariant& options) {
  const bool is_e2m1 = out.format.element == Element::kE2M1;
  const bool holds_integers = !is_e2m1 && !WeightRule{out.format.element}.has_float8_codes();
  const std::array<std::pair<std::string_view, bool>, 14> unfit{
      {{"producer", options.producer.index() != 0},
       {"scale", options.scale.has_value()},
       {"scale_floor", options.scale_floor.has_value()},
       {"amax_caps", options.amax_caps.has_value()},
       {"amax_floor", options.amax_floor != kSmallestAmax && options.clips},
       {"amax_cap", options.amax_cap != INFINITY && options.clips},
       {"truncates", options.truncates},
       {"skips_non_finite", options.skips_non_finite},
       {"uses_reciprocal", options.uses_reciprocal},
       {"multiplies", options.multiplies},
       {"row_counts", options.row_counts.has_value()},
       {"fills_range", options.fills_range && (options.clips || !holds_integers)},
       {"divides", options.divides && (options.clips || !holds_integers)},
       {"rounds_ties_down", options.rounds_ties_down && (options.clips || !is_e2m1 || out.global_scale)}}};
  const std::string expected = options.clips ? "none beside clipping" : "none for " + out.format.str();
  for (const auto& [option, is_unfit] : unfit) {
    if (is_unfit) Argument{kX.operation, option}.refuse(expected, "one");
  }
  check_amax_range(kX.operation, options);
  if (out.scale_layout == ScaleLayout::kPerExpert) kOut.refuse("another scale layout for weights", "expert");
}

// The quantizer finds one for each matrix.
void check_global_scale(const TensorView& scale, const TensorView& codes) {
  const int64_t matrices = count_elements(shape_of(codes).first(std::max(codes.rank - 2, 0)));
  if (count_elements(shape_of(scale)) != matrices || (scale.rank > 1 && scale.shape[scale.rank - 2] != 1)) {
    kOut.global_scale().refuse("one element for each matrix", "shape " + describe(shape_of(scale)));
  }
}

}  // namespace

void ops::check_amax_range(std::string_view operation, const QuantizeVariant& options) {
  if (!std::isfinite(options.amax_floor) || options.amax_floor < 0) {
    Argument{operation, "amax_floor"}.refuse("a finite number that is not negative", describe(options.amax_floor));
  }
  check_amax_cap({operation, "amax_cap"}, options.amax_cap, options.amax_floor);
}

bool ops::needs_weight_quantizer(const Format& format, const QuantizeVariant& options) {
  return options.clips || has_own_rounding(options) || !has_8_bit_kernels(format);
}

void ops::check_weight_quantization(const TensorView& x, const QuantizedView& out, const QuantizeVariant& options) {
  check_format({kX.operation, "format"}, out.format);
  check_options(out, options);
  check_floats(kX, x, x.device);
  check_quantized(kOut, out, x.device);
  check_whole_blocks(kOut, out);
  check_shape(kOut.codes(), shape_of(out.codes), shape_of(x));
  if (out.global_scale) check_global_scale(*out.global_scale, x);
}

void ops::quantize_weights(const TensorView& x, const QuantizedView& out, const QuantizeVariant& options,
                           const Context& context) {
  check_weight_quantization(x, out, options);
  check_has_data(kX, x);
  check_has_data(kOut, out);
  check_writable(kOut, out);
  check_apart(kOut, out, kX, x);
  const TensorView& last_to_be_empty = out.global_scale ? *out.global_scale : out.scales;
  if (count_elements(shape_of(last_to_be_empty)) == 0) return;

  const Stacks stacks(out, &x, can_join_rows(out));
  if (stacks.count() > 1 && shares_scales(out)) {
    kOut.scales().refuse("a scale for each matrix, since the matrices are not evenly spaced", "one");
  }
  const WeightRule rule{.element = out.format.element,
                        .scale_dtype = out.format.scale == ScaleType::kE8M0 ? DType::kUInt8 : out.scales.dtype,
                        .searches = options.clips,
                        .fills_range = options.fills_range,
                        .divides = options.divides,
                        .rounds_ties_down = options.rounds_ties_down,
                        .amax_floor = options.amax_floor,
                        .amax_cap = std::min(options.amax_cap, FLT_MAX),
                        .working_dtype = options.divides ? x.dtype : DType::kFloat32};
  for (int64_t i = 0; i < stacks.count(); ++i) {
    const WeightQuantization each{stacks.floats(x, i), stacks.quantized(out, i), rule, out.global_scale.has_value()};
    dispatch(
        x.device, [&](int gpu) { cuda::quantize(gpu, each, context); }, [&](cpu::Isa isa) { cpu::quantize(isa, each); },
        [&] { reference::quantize(each); });
  }
}

void find_out_of_range(const QuantizedView& q, const TensorView& findings, const Context& context) {
  constexpr Argument kQ{"find_out_of_range", "q"};
  constexpr Argument kFindings{"find_out_of_range", "findings"};
  const Device device = q.codes.device;
  check_quantized(kQ, q, device);
  check_dtype(kFindings, findings.dtype, {DType::kInt64});
  check_view(kFindings, findings, device);
  check_shape(kFindings, shape_of(findings), std::array<int64_t, 1>{RangeCheck::kParts});
  check_contiguous_tail(kFindings, findings, 1);
  check_has_data(kQ, q);
  check_has_data(kFindings, findings);
  check_apart(kFindings, findings, kQ, q);
  if (has_index_per_matrix(q)) kQ.group_index().refuse("one for all matrices, or a call for each", "one for each");
  const Stacks stacks(q, nullptr, false);
  if (stacks.count() != 1) kQ.refuse("evenly spaced matrices", describe_layout(q.codes));

  const RangeCheck check{stacks.quantized(q, 0), static_cast<int64_t*>(findings.data)};
  dispatch(
      device, [&](int gpu) { cuda::check_ranges(gpu, check, context); },
      [&](cpu::Isa isa) { cpu::check_ranges(isa, check); }, [&] { reference::check_ranges(check); });
}

}  // namespace octad

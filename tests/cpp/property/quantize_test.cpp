// The quantizers with their producers and options, against the scalar reference.
#include <algorithm>
#include <cmath>
#include <string>

#include "ops/quantized.h"
#include "ops/quirks.h"
#include "property/norm.h"
#include "property/operands.h"
#include "property/property.h"

namespace octad::test::property {
namespace {

void draw_amax_range(Trial& trial, ops::QuantizeVariant& options) {
  if (trial.one_in(5)) options.amax_floor = static_cast<float>(trial.random.below(2));
  if (trial.one_in(5)) options.amax_cap = 3;
  trial.note("amax", ops::describe(options.amax_floor) + " to " + ops::describe(options.amax_cap));
}

struct QuantizeCall {
  TensorView x;
  QuantizedView out;
  ops::QuantizeVariant options;

  void run(Trial& trial) const {
    ops::QuantizeVariant placed = options;
    if (const auto* norm = std::get_if<RmsNorm>(&options.producer)) placed.producer = place(trial, *norm);
    for (auto* part : {&placed.scale, &placed.scale_floor, &placed.amax_caps, &placed.row_counts})
      *part = trial.place(*part);
    const TensorView from = trial.place(x);
    const QuantizedView to = trial.place(out);
    const Context ready = trial.with_workspace({}, quantize_workspace_bytes(from, to, placed));
    trial.run([&] { quantize(from, to, ready, placed); });
    as_reference([&] { quantize(x, out, {}, options); });
  }

  [[nodiscard]] int64_t live_rows(int64_t batch) const {
    const int64_t rows = out.codes.shape[out.codes.rank - 2];
    if (!options.row_counts) return rows;
    const TensorView& counts = *options.row_counts;
    return Integers{counts.data, counts.strides[0], counts.dtype == DType::kInt64}.clamped(batch, rows);
  }
};

// Broadcast along any dimension. Or the very scales of the result, as a running maximum.
TensorView draw_given_scales(Trial& trial, const QuantizedView& out, std::string_view name) {
  const bool is_plain = out.scale_layout == ScaleLayout::kStrided && out.scales.dtype == DType::kFloat32;
  if (name == "scale_floor" && is_plain && trial.one_in(2)) {
    trial.note("scale_floor", "out.scales");
    return fill_quantized(trial, out, {-7, 4, true}).scales;
  }
  const ops::Extents extents = ops::scales_shape(shape_of(out.codes), out.format);
  Shape grid(extents.shape().begin(), extents.shape().end());
  for (int64_t& extent : grid) extent = trial.one_in(3) || ops::shares_scales(out) ? 1 : extent;
  return draw_scales(trial, name, grid, trial.random.below(16) - 14);
}

QuantizeCall draw_quantize(Trial& trial, const TensorView& x, const Shape& shape) {
  const Format format = draw_format(trial, trial.one_in(2) ? Element::kE4M3 : trial.random.pick(kCodeElements));
  const bool has_counts = trial.one_in(5);
  // The padding of a block none of whose rows count is as unspecified as its scale.
  const Allows allows{.expert_layout = true, .byte_layouts = !has_counts || format.block_rows == 1};
  QuantizeCall call{x, draw_quantized(trial, "out", shape, format, allows), {}};
  ops::QuantizeVariant& options = call.options;
  if (has_counts) {
    const int64_t matrices = shape.size() == 3 ? shape[0] : 1;
    options.row_counts =
        draw_integers(trial, "row_counts", {matrices}, draw_counts(trial, matrices, shape[shape.size() - 2]));
  }
  if (trial.one_in(3)) return call;
  options.skips_non_finite = trial.flag("skips_non_finite", 3);
  options.truncates = format.element == Element::kInt8 && trial.flag("truncates", 3);
  if (trial.one_in(4)) {
    options.scale = draw_given_scales(trial, call.out, "scale");
    return call;
  }
  if (trial.one_in(4)) options.scale_floor = draw_given_scales(trial, call.out, "scale_floor");
  if (!options.scale_floor && trial.one_in(6)) options.amax_caps = draw_given_scales(trial, call.out, "amax_caps");
  options.uses_reciprocal = trial.flag("uses_reciprocal", 4);
  draw_amax_range(trial, options);
  return call;
}

// Accepts the scales of which `is_right(got, expected)` holds, and what row counts leave unspecified.
template <class IsRight>
void accept_scales(Trial& trial, const QuantizeCall& call, const IsRight& is_right) {
  const QuantizedStack expected = stack_of(call.out);
  ScaleGrid got = expected.scales;
  got.data = trial.result(call.out.scales).data;
  const int bytes = size_bytes(got.dtype);
  int64_t most_rows = 0;
  for (int64_t batch = 0; batch < expected.codes.batches; ++batch)
    most_rows = std::max(most_rows, call.live_rows(batch));
  for_each_scale(expected, [&](int64_t batch, int64_t row, int64_t col) {
    if (!got.has_row(row)) return;
    const int64_t live_rows = expected.shares_scales() ? most_rows : call.live_rows(batch);
    const bool is_dead = call.options.row_counts && row * expected.block_rows >= live_rows;
    if (is_dead ? expected.block_rows > 1
                : is_right(got.load(batch, row, col), expected.scales.load(batch, row, col))) {
      trial.accept(static_cast<char*>(expected.scales.data) + got.offset(batch, row, col) * bytes, bytes);
    }
  });
  if (got.layout != ScaleLayout::kSwizzled || !call.options.row_counts) return;
  // The spare rows of a tile may be filled although the last row before them is dead.
  QuantizedStack tiles = expected;
  tiles.scales.rows = round_up(got.rows, ScaleGrid::kTileRows);
  tiles.scales.cols = round_up(got.cols, ScaleGrid::kWordCols);
  for_each_scale(tiles, [&](int64_t batch, int64_t row, int64_t col) {
    if (row < got.rows || got.load(batch, row, col) != 1) return;
    trial.accept(static_cast<char*>(expected.scales.data) + got.offset(batch, row, col), 1);
  });
}

// A scale inherits the error of its block's largest value, and is rounded. Under the scale that the back end has found,
// each code is then within a step of that of the exact value, and nearly all are that code.
void accept_produced(Trial& trial, const QuantizeCall& call, const Table& produced) {
  const ops::QuantizeVariant& options = call.options;
  const bool is_e8m0 = call.out.format.scale == ScaleType::kE8M0;
  const double tolerance = std::max(4 * rounding_error(call.x.dtype, 1), 0x1p-16);
  accept_scales(trial, call, [&](double got, double expected) {
    if (is_e8m0) return got == 2 * expected || got == expected / 2;
    return std::abs(got - expected) <= tolerance * expected + 2 * rounding_error(call.out.scales.dtype, expected);
  });

  const QuantizedStack out = stack_of(call.out);
  const Stack got = stack_of(trial.result(call.out.codes));
  const QuantizeRule rule{out.codes.dtype, DType::kFloat32, options.truncates, options.skips_non_finite};
  const auto step_of = [&](uint8_t code) {
    return got.dtype == DType::kInt8 ? static_cast<int8_t>(code) : code < 0x80 ? code : 0x80 - code;
  };
  size_t differing = 0;
  for_each_element(got, [&](int64_t batch, int64_t row, int64_t col) {
    if (row >= call.live_rows(batch) || !out.scales.has_row(row)) return;
    const auto value = static_cast<float>(produced[batch * got.rows + row][col]);
    const float scale = out.scales.load(batch, out.block_row(row), out.block_col(col));
    const uint8_t code = rule.code(value * QuantizeRule::inverse(scale));
    *out.codes[batch].at<uint8_t>(row, col) = code;
    const int steps = std::abs(step_of(*got[batch].at<uint8_t>(row, col)) - step_of(code));
    // A scale too small for float16 is 0, under which all codes mean the same.
    if (steps <= 1 || scale == 0) trial.accept(out.codes[batch].at<uint8_t>(row, col), 1);
    differing += steps != 0 && scale != 0 ? 1 : 0;
  });
  // Truncation puts each block's largest value right on the edge between two codes.
  if (!options.truncates && differing > produced.values.size() / 100 + 2) {
    fail(differing, " of ", produced.values.size(), " codes differ");
  }
}

TEST_P(Property, Quantize) {
  check([](Trial& trial) {
    const Shape shape = draw_shape(trial);
    QuantizeCall call = draw_quantize(trial, draw_input(trial, shape, kAnyMagnitudes), shape);
    const ops::QuantizeVariant& options = call.options;
    const bool is_plain = !options.scale && !options.scale_floor && !options.uses_reciprocal && !options.amax_caps;
    const bool has_float32_scales =
        call.out.format.scale == ScaleType::kFloat && call.out.scales.dtype == DType::kFloat32;
    call.options.multiplies = options.truncates && is_plain && has_float32_scales && trial.flag("multiplies", 2);
    call.run(trial);
    accept_scales(trial, call, [](float /*got*/, float /*expected*/) { return false; });
  });
}

TEST_P(Property, SiluMulQuantize) {
  check([](Trial& trial) {
    const Shape shape = draw_shape(trial);
    Shape doubled = shape;
    doubled.back() *= 2;
    QuantizeCall call = draw_quantize(trial, draw_input(trial, doubled, {0, 12}), shape);
    call.options.producer = SiluMul{};
    // Without a floor, a block's scale would show how a SiLU of 1e-38 underflows.
    call.options.amax_floor = std::max(call.options.amax_floor, kSmallestAmax);
    const Table x = table_of(call.x);
    Table produced(x.rows, shape.back());
    for (int64_t row = 0; row < x.rows; ++row) {
      for (int64_t col = 0; col < produced.cols; ++col) {
        const double silu = rounded(call.x.dtype, x[row][col] / (1 + std::exp(-x[row][col])));
        produced[row][col] = rounded(call.x.dtype, silu * x[row][produced.cols + col]);
      }
    }
    call.run(trial);
    accept_produced(trial, call, produced);
  });
}

TEST_P(Property, RmsNormQuantize) {
  check([](Trial& trial) {
    const Shape shape = draw_shape(trial);
    QuantizeCall call = draw_quantize(trial, draw_input(trial, shape, kFactorMagnitudes), shape);
    Table produced = ExactNorm(call.x, call.options.producer.emplace<RmsNorm>(draw_norm(trial, call.x))).values;
    for (double& value : produced.values) value = rounded(call.x.dtype, value);
    call.run(trial);
    accept_produced(trial, call, produced);
  });
}

TEST_P(Property, QuantizeWeights) {
  check([](Trial& trial) {
    Shape shape = draw_shape(trial);
    const bool clips = trial.flag("clips", 4);
    // The search tries 16 ranges.
    if (clips) shape.back() = ceil_div(shape.back(), 8);
    const TensorView x = draw_input(trial, shape, kAnyMagnitudes);
    const Format format = draw_weight_format(trial);
    QuantizeCall call{x, draw_quantized(trial, "out", shape, format, {.global_scale_by_row = false}), {.clips = clips}};
    if (!clips) {
      const bool has_integers = name(format.element).find("int") != std::string_view::npos;
      call.options.fills_range = has_integers && trial.flag("fills_range", 4);
      call.options.divides = has_integers && trial.flag("divides", 4);
      call.options.rounds_ties_down =
          format.element == Element::kE2M1 && !call.out.global_scale && trial.flag("rounds_ties_down", 2);
      draw_amax_range(trial, call.options);
    }
    call.run(trial);
  });
}

}  // namespace
}  // namespace octad::test::property

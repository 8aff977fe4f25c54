#include "support/quantizing.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "support/settings.h"

namespace octad::test {
namespace {

// An element's place among all values of its type, with one place for every NaN.
int64_t ordinal(const Batch& batch, uint32_t bits, int64_t index) {
  if (batch.dtype == DType::kInt8) return static_cast<int8_t>(bits);
  if (batch.dtype == DType::kUInt8) return bits;
  if (std::isnan(batch.load(index / batch.cols, index % batch.cols))) return int64_t{1} << 40;
  const uint32_t sign = 1U << (8 * batch.element_bytes() - 1);
  return (bits & sign) != 0 ? -int64_t{bits ^ sign} : bits;
}

testing::AssertionResult differ_at(int64_t index, int64_t cols, uint32_t got, uint32_t expected) {
  return testing::AssertionFailure() << "row " << index / cols << ", column " << index % cols << " has the bits " << got
                                     << ", not " << expected;
}

testing::AssertionResult kept_gaps(const Batch& batch) {
  if (batch.layout == Layout::kFarRows || batch.gaps_are_unwritten()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "a gap was written";
}

// A scale inherits the error of its block's largest value: one step of a 16-bit type at each of two roundings, or a
// few of float32. This counts it in steps of the scale's own type.
int64_t most_scale_steps(DType values, DType scales) {
  const auto precision = [](DType dtype) { return dtype == DType::kFloat32 ? 24 : dtype == DType::kFloat16 ? 11 : 8; };
  if (scales == DType::kUInt8 || precision(scales) < precision(values)) return 1;
  return int64_t{values == DType::kFloat32 ? 8 : 4} << (precision(scales) - precision(values));
}

DType code_dtype(const Format& format) {
  if (format.element == Element::kInt8) return DType::kInt8;
  return format.element == Element::kE4M3 ? DType::kE4M3 : DType::kE4M3Fnuz;
}

Extents grid_of(const Form& form, Extents extents) {
  const Format format = Format::parse(form.format);
  return {format.row_blocks(extents.rows), format.col_blocks(extents.cols), form.shares_scales ? 1 : extents.batches,
          extents.gap_rows};
}

// Packed words lie in a tensor of float32.
Batch make_scales(const Form& form, Extents extents) {
  Extents grid = grid_of(form, extents);
  if (form.scale_layout == ScaleLayout::kStrided) return {form.scale_dtype, grid, form.scales_order};
  if (form.scale_layout == ScaleLayout::kPerExpert) return {form.scale_dtype, grid};
  grid.cols = ceil_div(grid.cols, ScaleGrid::kWordCols);
  if (form.scale_layout == ScaleLayout::kPacked) return {DType::kFloat32, grid, form.scales_order};
  grid.rows = ceil_div(grid.rows, ScaleGrid::kTileRows);
  grid.cols *= ScaleGrid::kTileBytes;
  return {DType::kUInt8, grid};
}

template <class T>
TensorView view_of(const std::vector<T>& values) {
  return TensorView::contiguous(values.data(), sizeof(T) == 4 ? DType::kInt32 : DType::kInt64, {std::ssize(values)});
}

void choose_experts(Random& random, int rows, Form& form) {
  form.scale_layout = ScaleLayout::kPerExpert;
  form.expert_offsets.resize(2 + random.below(4));
  for (int32_t& offset : form.expert_offsets) offset = random.below(rows + 1);
  std::ranges::sort(form.expert_offsets);
  if (random.below(2) == 0) return;
  for (size_t i = 1; i < form.expert_offsets.size(); ++i) {
    form.expert_rows.push_back(random.below(form.expert_offsets[i] - form.expert_offsets[i - 1] + 1));
  }
}

// Scales that broadcast along any dimension.
Batch random_given_scales(Random& random, Extents grid) {
  for (int64_t* extent : {&grid.rows, &grid.cols, &grid.batches}) *extent = random.below(3) == 0 ? 1 : *extent;
  Batch scales(DType::kFloat32, grid, random.pick(kLayouts));
  for (int64_t row = 0; row < scales.rows; ++row) {
    for (int64_t col = 0; col < scales.cols; ++col) scales.store(row, col, random.value() / 64);
  }
  return scales;
}

}  // namespace

Batch::Batch(DType type, Extents size, Layout order)
    : Tensor(type, size.batches == 1 ? size.rows : size.batches * (size.rows + size.gap_rows), size.cols, order),
      extents(size),
      layout(order) {}

Batch::Batch(Random& random, DType type, Extents size, Layout order) : Batch(type, size, order) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; ++col) store(row, col, random.value());
  }
}

TensorView Batch::view() const {
  if (extents.batches == 1) return Tensor::view();
  return {data,
          dtype,
          {},
          3,
          {extents.batches, extents.rows, cols},
          {(extents.rows + extents.gap_rows) * row_stride, row_stride, col_stride}};
}

Batch Batch::clone() const {
  Batch copy(dtype, extents, layout);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; ++col) {
      const int64_t offset = (row * row_stride + col * col_stride) * element_bytes();
      memcpy(copy.buffer.data() + offset, buffer.data() + offset, element_bytes());
    }
  }
  return copy;
}

testing::AssertionResult are_same(const Batch& got, const Batch& expected) {
  const std::vector<uint32_t> a = got.bits();
  const std::vector<uint32_t> b = expected.bits();
  // Which of two NaNs an operation passes on is up to the compiler. Unwritten elements are no such NaN.
  const auto is_nan = [](uint32_t bits) { return (bits & kFloatMagnitudeMask) == kFloatNanBits; };
  for (int64_t i = 0; i < std::ssize(a); ++i) {
    if (a[i] != b[i] && !(is_nan(a[i]) && is_nan(b[i]))) return differ_at(i, got.cols, a[i], b[i]);
  }
  return kept_gaps(got);
}

testing::AssertionResult are_close(const Batch& got, const Batch& expected, int64_t most_steps,
                                   double most_share_that_differs) {
  const std::vector<uint32_t> a = got.bits();
  const std::vector<uint32_t> b = expected.bits();
  double differing = 0;
  for (int64_t i = 0; i < std::ssize(a); ++i) {
    if (a[i] == b[i]) continue;
    if (std::abs(ordinal(got, a[i], i) - ordinal(expected, b[i], i)) > most_steps) {
      return differ_at(i, got.cols, a[i], b[i]);
    }
    ++differing;
  }
  if (differing <= most_share_that_differs * static_cast<double>(a.size())) return kept_gaps(got);
  return testing::AssertionFailure() << differing << " of " << a.size() << " elements differ";
}

Form random_form(Random& random, const std::string& format, Extents extents) {
  const Format parsed = Format::parse(format);
  Form form{.format = format, .scale_dtype = random.pick(kFloatDTypes), .scales_order = random.pick(kLayouts)};
  if (random.below(2) == 0) form.codes_order = random.pick(kLayouts);
  form.shares_scales = parsed.block_rows == Format::kAll && random.below(2) == 0;
  if (parsed.scale == ScaleType::kE8M0) {
    form.scale_dtype = random.below(3) == 0 ? DType::kFloat32 : DType::kUInt8;
    constexpr ScaleLayout kChoices[] = {ScaleLayout::kStrided, ScaleLayout::kPacked, ScaleLayout::kSwizzled};
    form.scale_layout = random.pick(kChoices);
  }
  if (parsed.block_rows == 1 && extents.batches == 1 && random.below(4) == 0) {
    choose_experts(random, static_cast<int>(extents.rows), form);
  }
  return form;
}

std::string random_format(Random& random) {
  constexpr const char* kElements[] = {"e4m3:", "e4m3fnuz:", "int8:"};
  constexpr int kExtents[] = {1, 2, 3, 8, 16, 20, 32, 64, 100, 128, 129, 1000, 9000};
  std::string format = random.pick(kElements);
  const int kind = random.below(6);
  if (kind < 2) {
    format += kind == 0 ? "tensor" : "row";
  } else {
    format += std::to_string(kind < 4 ? 1 : random.pick(kExtents)) + "x";
    format += std::to_string(random.pick(kExtents));
  }
  return random.below(3) == 0 ? format + ":e8m0" : format;
}

Extents random_extents(Random& random) {
  constexpr Extents kLargest[] = {{5, 70}, {40, 300}, {280, 40}, {150, 150}, {3, 3000}};
  const Extents largest = random.pick(kLargest);
  return {random.below(static_cast<int>(largest.rows)), random.below(static_cast<int>(largest.cols)),
          random.below(3) == 0 ? random.below(4) : 1, random.below(2)};
}

Coded::Coded(Form its_form, Extents extents)
    : form(std::move(its_form)),
      codes(code_dtype(Format::parse(form.format)), extents, form.codes_order),
      scales(make_scales(form, extents)) {}

QuantizedView Coded::view() const {
  QuantizedView view{codes.view(), scales.view(), Format::parse(form.format), form.scale_layout};
  TensorView& grid = view.scales;
  if (grid.rank < view.codes.rank)
    grid = {grid.data, grid.dtype, {}, 3, {1, 1, grid.shape[1]}, {0, 0, grid.strides[1]}};
  if (form.scale_layout == ScaleLayout::kPacked) grid.dtype = DType::kInt32;
  if (form.scale_layout == ScaleLayout::kSwizzled) {
    grid.shape[grid.rank - 1] /= grid.shape[grid.rank] = grid.strides[grid.rank - 1] = ScaleGrid::kTileBytes;
    grid.strides[grid.rank++] = 1;
  }
  if (!form.expert_offsets.empty()) view.expert_offsets = view_of(form.expert_offsets);
  if (!form.expert_rows.empty()) view.expert_rows = view_of(form.expert_rows);
  return view;
}

std::string Coded::describe() const {
  const Extents& extents = codes.extents;
  return (testing::Message() << extents.batches << "x" << extents.rows << "x" << extents.cols << " " << form.format
                             << ", " << name(form.codes_order) << "; scales " << name(scales.dtype) << ", layout "
                             << static_cast<int>(form.scale_layout) << ", " << name(scales.layout))
      .GetString();
}

testing::AssertionResult are_same(const Coded& got, const Coded& expected) {
  testing::AssertionResult result = are_same(got.scales, expected.scales);
  if (!result) return result << " in the scales of " << got.describe();
  result = are_same(got.codes, expected.codes);
  return result << " in the codes of " << got.describe();
}

Quantizing::Result Quantizing::run() const {
  Extents extents = x.extents;
  if (producer == Producer::kSiluMul) extents.cols /= 2;
  Result result{{form, extents}, residual ? std::optional(residual->clone()) : std::nullopt};
  ops::QuantizeVariant all = options;
  if (producer == Producer::kSiluMul) all.producer = SiluMul{};
  if (weight) {
    all.producer = RmsNorm{.weight = weight->vector_view(),
                           .residual = result.residual ? std::optional(result.residual->view()) : std::nullopt};
  }
  if (scale) all.scale = scale->view();
  if (scale_floor) all.scale_floor = scale_floor->view();
  if (!row_counts.empty()) all.row_counts = view_of(row_counts);
  const GuardedBuffer workspace(quantize_workspace_bytes(x.view(), result.out.view(), all));
  quantize(x.view(), result.out.view(), {.workspace = workspace.data(), .workspace_bytes = workspace.size()}, all);
  return result;
}

testing::AssertionResult Quantizing::matches_reference() const {
  const Result got = run();
  const ScopedIsa reference("scalar");
  const Result expected = run();
  if (producer == Producer::kNone) return are_same(got.out, expected.out) << ", from " << name(x.dtype);
  testing::AssertionResult result =
      are_close(got.out.scales, expected.out.scales, most_scale_steps(x.dtype, got.out.scales.dtype), 1);
  if (result) result = are_close(got.out.codes, expected.out.codes, 1, 0.01);
  if (result && got.residual && expected.residual) result = are_same(*got.residual, *expected.residual);
  return result << " for " << got.out.describe() << ", from " << name(x.dtype);
}

Quantizing random_quantizing(Random& random, const Batch& x, Producer producer) {
  Extents extents = x.extents;
  if (producer == Producer::kSiluMul) extents.cols /= 2;
  Quantizing call{.x = x, .form = random_form(random, random_format(random), extents), .producer = producer};
  if (producer == Producer::kRmsNorm) {
    const DType dtype = random.pick(kFloatDTypes);
    call.weight = Batch(random, dtype, {1, extents.cols}, random.pick(kLayouts));
    if (random.below(2) == 0) call.residual = Batch(random, x.dtype, extents, random.pick(kLayouts));
  }
  const int given = random.below(5);
  if (given < 2)
    (given == 0 ? call.scale : call.scale_floor) = random_given_scales(random, grid_of(call.form, extents));
  if (given != 0 && random.below(4) == 0) call.options.amax_floor = 2 * static_cast<float>(random.below(2));
  if (given != 0 && random.below(4) == 0) call.options.amax_cap = 3;
  // Behind a producer, truncation would put each block's largest value right on the edge between two codes.
  call.options.truncates = call.form.format.starts_with("int8") && producer == Producer::kNone && random.below(2) == 0;
  call.options.skips_non_finite = random.below(3) == 0;
  if (random.below(4) == 0) {
    call.row_counts.resize(extents.batches);
    for (int64_t& count : call.row_counts) count = random.below(static_cast<int>(extents.rows) + 3) - 1;
  }
  return call;
}

}  // namespace octad::test

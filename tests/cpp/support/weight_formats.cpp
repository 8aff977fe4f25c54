#include "support/weight_formats.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "cpu/backend.h"
#include "cuda/backend.h"
#include "ops/dispatch.h"
#include "reference/reference.h"
#include "support/random.h"

namespace octad::test {
namespace {

constexpr int kAll = Format::kAll;
constexpr Element kElements[] = {Element::kE4M3,  Element::kE4M3Fnuz, Element::kE2M1, Element::kInt2,
                                 Element::kInt3,  Element::kInt4,     Element::kInt8, Element::kUInt2,
                                 Element::kUInt3, Element::kUInt4,    Element::kUInt8};

bool is_unsigned(Element element) { return name(element).starts_with("uint"); }
bool is_signed(Element element) { return name(element).starts_with("int"); }

DType dtype_of(Element element) {
  if (element == Element::kE4M3) return DType::kE4M3;
  return element == Element::kE4M3Fnuz ? DType::kE4M3Fnuz : is_signed(element) ? DType::kInt8 : DType::kUInt8;
}

struct Integral {
  explicit Integral(Element element)
      : count(1 << Format{element}.bits()), least(is_signed(element) ? -count / 2 : 0), most(least + count - 1) {}

  int count;
  int least;
  int most;
};

float value_of(Element element, uint8_t code) {
  constexpr float kE2M1[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
  if (element == Element::kE2M1) return code < 8 ? kE2M1[code] : -kE2M1[code - 8];
  return is_unsigned(element) ? static_cast<float>(code) : Matrix::code_value(dtype_of(element), code);
}

uint8_t code_of(Element element, float scaled, int zero) {
  if (element == Element::kE4M3) return e4m3_from_float(scaled);
  if (element == Element::kE4M3Fnuz) return fnuz_from_e4m3(e4m3_from_float(2 * scaled));
  if (std::isnan(scaled)) return 0;
  if (element != Element::kE2M1) {
    const Integral range(element);
    return static_cast<uint8_t>(
        static_cast<int>(std::clamp<double>(std::nearbyint(scaled) + zero, range.least, range.most)));
  }
  uint8_t code = 0;
  for (; code < 7; ++code) {
    const float middle = (value_of(element, code) + value_of(element, code + 1)) / 2;
    if (std::abs(scaled) < middle || (std::abs(scaled) == middle && code % 2 == 0)) break;
  }
  return std::signbit(scaled) ? code + 8 : code;
}

float rounded(DType dtype, float value) {
  if (dtype == DType::kUInt8) return e8m0_to_float(e8m0_at_least(value));
  uint32_t memory = 0;
  const Matrix cell{&memory, dtype};
  cell.store(0, 0, value);
  return cell.load(0, 0);
}

bool is_same(float a, float b) { return float_bits(a) == float_bits(b) || (std::isnan(a) && std::isnan(b)); }

struct Form {
  Format format;
  DType scale_dtype = DType::kFloat32;
  int64_t batches = 1;
  int64_t rows = 1;
  int64_t cols = 1;
  bool shares_scales = false;
  int origin_row = 0;
  int origin_col = 0;

  [[nodiscard]] bool has_global_scales() const { return scale_dtype == DType::kE4M3; }

  [[nodiscard]] std::string str() const {
    return format.str() + " in " + std::string(name(scale_dtype)) + ", " + std::to_string(batches) + " of " +
           std::to_string(rows) + " by " + std::to_string(cols);
  }
};

// Now and then a matrix is so wide or tall that a block takes several tiles, or a whole block of GPU threads.
Form draw_form(Random& random, int round) {
  constexpr DType kScaleDTypes[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kUInt8};
  Form form{random.format(kElements[round % std::size(kElements)]), random.pick(kScaleDTypes), 1 + random.below(3),
            1 + random.below(12), 1 + random.below(300)};
  if (round % 7 == 6) {
    form.format = Format::parse("nvfp4");
    form.scale_dtype = DType::kE4M3;
  }
  if (round % 10 == 9) {
    const bool is_wide = random.below(2) == 0;
    form.batches = 1;
    form.rows = is_wide ? 2 : 130 + random.below(20);
    form.cols = is_wide ? 16400 + random.below(99) : 260 + random.below(20);
  }
  form.shares_scales = form.format.block_rows == kAll && random.below(2) == 0;
  return form;
}

// The tensors of a quantized stack, whose matrices lie one below the other.
struct Weights {
  Weights(const Form& given, Random& random)
      : form(given),
        grids(form.shares_scales ? 1 : form.batches),
        grid_rows(form.format.row_blocks(form.rows + form.origin_row)),
        codes(dtype_of(form.format.element), form.batches * form.rows, form.cols, random.pick(kLayouts)),
        scales(form.scale_dtype, grids * grid_rows, form.format.col_blocks(form.cols + form.origin_col),
               random.pick(kLayouts)),
        zeros(DType::kUInt8, scales.rows, scales.cols, random.pick(kLayouts)),
        global_scales(DType::kFloat32, codes.rows, 1) {}

  QuantizedStack on(Site& site) const {
    const auto grid_of = [&](const Tensor& tensor) {
      Stack stack = site.stack(tensor, grids);
      if (form.shares_scales) stack.batch_stride = 0;
      stack.batches = form.batches;
      return stack;
    };
    const auto extent = [](int block) { return block == kAll ? kWholeExtent : block; };
    const Stack grid = grid_of(scales);
    QuantizedStack q{site.stack(codes, form.batches), ScaleGrid::of(grid), extent(form.format.block_rows),
                     extent(form.format.block_cols), form.format.element};
    q.scales.batch_stride = grid.batch_stride;
    q.origin_row = form.origin_row;
    q.origin_col = form.origin_col;
    if (is_unsigned(form.format.element)) q.zeros = grid_of(zeros);
    if (form.has_global_scales()) q.global_scales = site.stack(global_scales, form.batches);
    return q;
  }

  // These count rows through all matrices.
  [[nodiscard]] int64_t down(int64_t row) const {
    const int block = form.format.block_rows;
    return (form.shares_scales ? 0 : row / form.rows * grid_rows) +
           (block == kAll ? 0 : (row % form.rows + form.origin_row) / block);
  }

  [[nodiscard]] int64_t across(int64_t col) const {
    return form.format.block_cols == kAll ? 0 : (col + form.origin_col) / form.format.block_cols;
  }

  [[nodiscard]] float scale(int64_t row, int64_t col) const { return ScaleGrid::of(scales).load(0, row, col); }

  [[nodiscard]] int zero(int64_t row, int64_t col) const {
    return is_unsigned(form.format.element) ? *zeros.at<uint8_t>(row, col) : 0;
  }

  void fill(Random& random) const {
    const Integral range(form.format.element);
    for_each(codes,
             [&](int64_t row, int64_t col) { *codes.at<uint8_t>(row, col) = range.least + random.below(range.count); });
    for_each(scales, [&](int64_t row, int64_t col) {
      ScaleGrid::of(scales).store(0, row, col, rounded(scales.dtype, random.value()));
      *zeros.at<uint8_t>(row, col) = random.below(range.count);
    });
    for_each(global_scales,
             [&](int64_t row, int64_t col) { global_scales.store(row, col, std::abs(random.value()) / 999); });
  }

  template <class Visit>
  static void for_each(const Matrix& matrix, const Visit& visit) {
    for (int64_t row = 0; row < matrix.rows; ++row) {
      for (int64_t col = 0; col < matrix.cols; ++col) visit(row, col);
    }
  }

  Form form;
  int64_t grids;
  int64_t grid_rows;
  Tensor codes;
  Tensor scales;
  Tensor zeros;
  Tensor global_scales;
};

WeightQuantization quantization_on(Site& site, const Tensor& x, const Weights& out, bool searches, bool finds) {
  WeightQuantization q{
      site.stack(x, out.form.batches), out.on(site), {out.form.format.element, out.form.scale_dtype, searches}, finds};
  if (finds) q.out.global_scales.row_stride = 0;
  return q;
}

void quantize(Site& site, const Tensor& x, const Weights& out, bool searches = false, bool finds = false) {
  const WeightQuantization q = quantization_on(site, x, out, searches, finds);
  ops::dispatch(
      site.device(), [&](int gpu) { cuda::quantize(gpu, q, {}); }, [&](cpu::Isa isa) { cpu::quantize(isa, q); },
      [&] { reference::quantize(q); });
  site.fetch();
}

void dequantize(Site& site, const QuantizedStack& q, const Tensor& out) {
  const Stack to = site.stack(out, q.codes.batches);
  ops::dispatch(
      site.device(), [&](int gpu) { cuda::dequantize(gpu, q, to, {}); },
      [&](cpu::Isa isa) { cpu::dequantize(isa, q, to); }, [&] { reference::dequantize(q, to); });
  site.fetch();
}

// Rows of zeros, of one sign, of tiny or huge values and of ties, and a few values that are not finite.
Tensor draw_values(Random& random, const Form& form) {
  const Tensor x = random.floats(random.pick(kFloatDTypes), form.batches * form.rows, form.cols, random.pick(kLayouts));
  for (int64_t row = 0; row < x.rows; ++row) {
    const int kind = random.below(x.rows > 99 ? 6 : 12);
    for (int64_t col = 0; col < x.cols && kind < 7; ++col) {
      const float value = x.load(row, col);
      const float changed[] = {0,
                               std::abs(value) + 1,
                               -std::abs(value) - 1,
                               value / 1e7f,
                               std::round(value * 4) / 4,
                               value * value * value,
                               value * (x.dtype == DType::kFloat16 ? 8e3f : 4e37f)};
      x.store(row, col, changed[kind]);
    }
  }
  constexpr float kNotFinite[] = {NAN, -NAN, INFINITY, -INFINITY};
  if (random.below(3) == 0) {
    x.store(random.below(static_cast<int>(x.rows)), random.below(static_cast<int>(x.cols)), random.pick(kNotFinite));
  }
  return x;
}

struct Block {
  std::vector<float> values;
  std::vector<uint8_t> codes;
  float global = 1;
};

struct Outcome {
  float scale = NAN;
  int zero = 0;
  std::vector<uint8_t> codes;
  double error = 0;
};

Outcome define(const Form& form, const Block& block, float shrinkage) {
  const Element element = form.format.element;
  Outcome outcome;
  if (std::ranges::all_of(block.values, [](float value) { return std::isfinite(value); })) {
    const float low = std::min(std::ranges::min(block.values), 0.0f) * shrinkage;
    const float high = std::max(std::ranges::max(block.values), 0.0f) * shrinkage;
    const float largest = element == Element::kE4M3       ? 448
                          : element == Element::kE4M3Fnuz ? 224
                          : element == Element::kE2M1     ? 6
                                                          : static_cast<float>(Integral(element).most);
    const float extent = std::clamp(is_unsigned(element) ? high - low : std::max(high, -low), 1e-10f, FLT_MAX);
    const float exact = extent / (largest * block.global);
    outcome.scale = rounded(form.scale_dtype, form.has_global_scales() ? std::max(exact, 0x1p-9f) : exact);
    if (is_unsigned(element) && low != 0) outcome.zero = code_of(element, -low / outcome.scale, 0);
  }
  const float inverse = std::min(1 / (outcome.scale * block.global), FLT_MAX);
  for (const float value : block.values) {
    outcome.codes.push_back(code_of(element, value * inverse, outcome.zero));
    const float level = value_of(element, outcome.codes.back()) - static_cast<float>(outcome.zero);
    outcome.error += std::pow(double{level * outcome.scale * block.global} - value, 2);
  }
  return outcome;
}

void expect_block(const Weights& got, int64_t down, int64_t across, const Block& block, bool searches) {
  std::vector<Outcome> outcomes;
  for (int i = 0; i < (searches ? 16 : 1); ++i) {
    outcomes.push_back(define(got.form, block, 1 - static_cast<float>(i * (i + 7)) / 512));
  }
  const auto chosen = std::ranges::find_if(outcomes, [&](const Outcome& outcome) {
    return is_same(outcome.scale, got.scale(down, across)) && outcome.zero == got.zero(down, across);
  });
  ASSERT_NE(chosen, outcomes.end()) << "block " << down << ", " << across << ": " << got.scale(down, across);
  ASSERT_EQ(block.codes, chosen->codes) << "block " << down << ", " << across;
  if (!std::isfinite(outcomes[0].error)) return;
  ASSERT_LE(chosen->error, outcomes[0].error);
  // The search's sums lose less than a unit for each value, and clipping pays as much again.
  const double amax = std::max({-std::ranges::min(block.values), std::ranges::max(block.values), 1e-10f});
  const double slack = static_cast<double>(2 * block.values.size() + 1) * amax * amax * 0x1p-30;
  for (const Outcome& other : outcomes) ASSERT_FALSE(chosen->error > other.error * (1 + 1e-5) + slack);
}

void expect_defined(const Tensor& x, const Weights& got, bool searches, bool finds) {
  const Form& form = got.form;
  std::vector<float> amax(form.batches, 1e-10f);
  std::vector<Block> blocks(got.scales.rows * got.scales.cols);
  Weights::for_each(x, [&](int64_t row, int64_t col) {
    const float value = x.load(row, col);
    if (std::isfinite(value)) amax[row / form.rows] = std::max(amax[row / form.rows], std::abs(value));
    Block& block = blocks[got.down(row) * got.scales.cols + got.across(col)];
    block.values.push_back(value);
    block.codes.push_back(*got.codes.at<uint8_t>(row, col));
    if (form.has_global_scales()) block.global = got.global_scales.load(finds ? row - row % form.rows : row, 0);
  });
  for (int64_t batch = 0; batch < form.batches && finds; ++batch) {
    ASSERT_EQ(got.global_scales.load(batch * form.rows, 0), amax[batch] / 2688);
  }
  for (int64_t i = 0; i < std::ssize(blocks) && !testing::Test::HasFailure(); ++i) {
    expect_block(got, i / got.scales.cols, i % got.scales.cols, blocks[i], searches);
  }
  EXPECT_TRUE(got.codes.gaps_are_unwritten() && got.scales.gaps_are_unwritten() && got.zeros.gaps_are_unwritten());
}

Tensor row_of(std::initializer_list<float> values) {
  const Tensor x(DType::kFloat32, 1, std::ssize(values));
  std::ranges::copy(values, x.at<float>(0, 0));
  return x;
}

}  // namespace

void check_weight_quantizer(Site& site, int rounds, bool searches) {
  Random random(searches ? 2 : 1);
  for (int round = 0; round < rounds && !testing::Test::HasFailure(); ++round) {
    const Form form = draw_form(random, round);
    SCOPED_TRACE(form.str());
    const Tensor x = draw_values(random, form);
    const bool finds = form.has_global_scales() && round % 2 == 0;
    const Weights got(form, random);
    got.fill(random);
    quantize(site, x, got, searches, finds);
    expect_defined(x, got, searches, finds);
    if (!searches) continue;

    // Of candidates that are nearly as good, every back end picks the reference's.
    Weights expected(form, random);
    expected.global_scales = got.global_scales;
    Site host;
    reference::quantize(quantization_on(host, x, expected, true, finds));
    ASSERT_TRUE(got.codes.bits() == expected.codes.bits() && got.scales.bits() == expected.scales.bits());
  }
}

void check_weight_examples(Site& site) {
  Random random;
  const auto round_trip = [&](const char* format, DType scale_dtype, const Tensor& x, bool searches = false) {
    const Weights q({Format::parse(format), scale_dtype, 1, 1, x.cols}, random);
    quantize(site, x, q, searches, q.form.has_global_scales());
    const Tensor decoded(DType::kFloat32, 1, x.cols);
    dequantize(site, q.on(site), decoded);
    return std::vector(decoded.at<float>(0, 0), decoded.at<float>(0, x.cols));
  };
  using Values = std::vector<float>;
  EXPECT_EQ(round_trip("uint2:1x2", DType::kFloat32, row_of({1, 3, -6, -2})), (Values{1, 3, -6, -2}));
  EXPECT_EQ(round_trip("int4:row", DType::kFloat32, row_of({7, 0.5f, 1.5f, -2.5f})), (Values{7, 0, 2, -2}));
  EXPECT_EQ(round_trip("mxfp4", DType::kUInt8, row_of({7, 5, 2.5f, -0.6f})), (Values{8, 4, 2, -1}));
  EXPECT_EQ(round_trip("nvfp4", DType::kE4M3, row_of({5376, 2240, -448})), (Values{5376, 1792, -448}));
  for (const char* format : {"int2:row", "uint4:row", "uint8:row", "e2m1:row"}) {
    EXPECT_EQ(round_trip(format, DType::kFloat16, row_of({0, 0, 0})), Values(3, 0)) << format;
  }
  EXPECT_EQ(round_trip("nvfp4", DType::kE4M3, row_of({0, 0, 0}), true), Values(3, 0));
  // The best range ends at the mean, 9, and the candidate nearest to that is 1 - 228 / 512 of the whole.
  EXPECT_EQ(round_trip("int2:row", DType::kFloat32, row_of({16, 8, 8, 8, 8, 8, 8, 8}), true), Values(8, 8.875f));

  const Weights empty({Format::parse("uint4:row"), DType::kFloat32, 1, 2, 0}, random);
  quantize(site, Tensor(DType::kFloat32, 2, 0), empty);
  EXPECT_EQ(empty.scale(1, 0), 1e-10f / 15);
  EXPECT_EQ(empty.zero(1, 0), 0);
}

void check_weight_dequantizer(Site& site, int rounds) {
  Random random(3);
  for (int round = 0; round < rounds && !testing::Test::HasFailure(); ++round) {
    Form form = draw_form(random, round);
    const bool has_group_index = round % 3 == 1;
    if (round % 2 == 0) {
      form.origin_row = random.below(std::max(form.format.block_rows, 1));
      form.origin_col = random.below(std::max(form.format.block_cols, 1));
    }
    SCOPED_TRACE(form.str());
    const Weights w(form, random);
    w.fill(random);
    const Tensor groups(DType::kInt32, 1, form.cols, Layout::kSpacedColumns);
    for (int64_t col = 0; col < form.cols; ++col) {
      *groups.at<int32_t>(0, col) =
          has_group_index ? random.below(static_cast<int>(w.scales.cols)) : static_cast<int>(w.across(col));
    }
    QuantizedStack q = w.on(site);
    if (has_group_index) q.group_index = {site.place(groups), groups.col_stride};
    const Tensor out(random.pick(kFloatDTypes), w.codes.rows, form.cols, random.pick(kLayouts));
    dequantize(site, q, out);
    int64_t wrong = 0;
    Weights::for_each(out, [&](int64_t row, int64_t col) {
      const int64_t group = *groups.at<int32_t>(0, col);
      const float level = value_of(form.format.element, *w.codes.at<uint8_t>(row, col));
      float value = (level - static_cast<float>(w.zero(w.down(row), group))) * w.scale(w.down(row), group);
      if (form.has_global_scales()) value *= w.global_scales.load(row, 0);
      wrong += is_same(out.load(row, col), rounded(out.dtype, value)) ? 0 : 1;
    });
    EXPECT_EQ(wrong, 0);
    EXPECT_TRUE(out.gaps_are_unwritten());
  }
}

void check_conversion_of_shards(Site& site) {
  Random random(4);
  const Weights from({Format::parse("e4m3:128x128"), DType::kFloat32, 2, 70, 200, false, 65, 96}, random);
  from.fill(random);
  for (const Form& form : {Form{Format::parse("e4m3:1x32"), DType::kFloat32, 2, 70, 200},
                           Form{Format::parse("e4m3:64x64"), DType::kFloat32, 2, 70, 200, false, 1, 32}, from.form}) {
    const Weights to(form, random);
    ops::run(site.device(), Conversion{from.on(site), to.on(site)}, {});
    site.fetch();
    int64_t wrong = 0;
    Weights::for_each(to.codes, [&](int64_t row, int64_t col) {
      wrong += to.scale(to.down(row), to.across(col)) == from.scale(from.down(row), from.across(col)) ? 0 : 1;
    });
    EXPECT_EQ(wrong, 0) << form.str();
    EXPECT_TRUE(to.codes.bits() == from.codes.bits());
  }
}

void check_range_findings(Site& site, int rounds) {
  Random random(5);
  for (int round = 0; round < rounds && !testing::Test::HasFailure(); ++round) {
    Form form = draw_form(random, round);
    form.shares_scales = false;
    SCOPED_TRACE(form.str());
    const Weights w(form, random);
    w.fill(random);
    const Tensor groups(DType::kInt32, 1, form.cols);
    for (int64_t col = 0; col < form.cols; ++col) *groups.at<int32_t>(0, col) = static_cast<int>(w.across(col));

    // Up to two faults in each part, just outside the range.
    const Integral range(form.format.element);
    std::array<int64_t, 3> expected{-1, -1, -1};
    const auto spoil = [&]<class T>(int part, const Tensor& tensor, T below, T above) {
      for (int faults = random.below(3); faults > 0; --faults) {
        const int64_t index = random.below(static_cast<int>(tensor.rows * tensor.cols));
        *tensor.at<T>(index / tensor.cols, index % tensor.cols) = random.below(2) == 0 ? below : above;
        expected.at(part) = expected.at(part) < 0 ? index : std::min(expected.at(part), index);
      }
    };
    const auto below = static_cast<uint8_t>(range.least - 1);
    const auto above = static_cast<uint8_t>(range.most + 1);
    if (range.count < 256) spoil(RangeCheck::kCodes, w.codes, below, above);
    if (range.count < 256 && is_unsigned(form.format.element)) spoil(RangeCheck::kZeros, w.zeros, below, above);
    if (round % 4 != 0) spoil(RangeCheck::kGroupIndex, groups, -1, static_cast<int32_t>(w.scales.cols));

    const Tensor findings(DType::kInt32, 1, 2 * std::ssize(expected));
    memset(findings.data, 0, sizeof expected);
    RangeCheck check{w.on(site), static_cast<int64_t*>(site.place(findings))};
    if (round % 4 != 0) check.q.group_index = {site.place(groups)};
    ops::dispatch(
        site.device(), [&](int gpu) { cuda::check_ranges(gpu, check, {}); },
        [&](cpu::Isa isa) { cpu::check_ranges(isa, check); }, [&] { reference::check_ranges(check); });
    site.fetch();
    std::array<int64_t, 3> got{};
    memcpy(got.data(), findings.data, sizeof got);
    EXPECT_EQ(got, expected);
  }
}

}  // namespace octad::test

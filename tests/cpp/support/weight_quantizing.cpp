#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "support/weight_stack.h"

namespace octad::test {
namespace {

using namespace weights;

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

WeightQuantization quantization_on(Site& site, const Tensor& x, const WeightStack& out, bool searches, bool finds) {
  WeightQuantization q{
      site.stack(x, out.form.batches), out.on(site), {out.form.format.element, out.form.scale_dtype, searches}, finds};
  if (finds) q.out.global_scales.row_stride = 0;
  return q;
}

void quantize(Site& site, const Tensor& x, const WeightStack& out, bool searches = false, bool finds = false) {
  const WeightQuantization q = quantization_on(site, x, out, searches, finds);
  ops::dispatch(
      site.device(), [&](int gpu) { cuda::quantize(gpu, q, {}); }, [&](cpu::Isa isa) { cpu::quantize(isa, q); },
      [&] { reference::quantize(q); });
  site.fetch();
}

// Rows of zeros, of one sign, of tiny or huge values and of ties, and a few values that are not finite.
Tensor draw_values(Random& random, const WeightForm& form) {
  Tensor x = random.floats(random.pick(kFloatDTypes), form.batches * form.rows, form.cols, random.pick(kLayouts));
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

Outcome define(const WeightForm& form, const Block& block, float shrinkage) {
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

void expect_block(const WeightStack& got, int64_t down, int64_t across, const Block& block, bool searches) {
  std::vector<Outcome> outcomes(searches ? 16 : 1);
  for (size_t i = 0; i < outcomes.size(); ++i) {
    outcomes[i] = define(got.form, block, 1 - static_cast<float>(i * (i + 7)) / 512);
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

void expect_defined(const Tensor& x, const WeightStack& got, bool searches, bool finds) {
  const WeightForm& form = got.form;
  std::vector<float> amax(form.batches, 1e-10f);
  std::vector<Block> blocks(got.scales.rows * got.scales.cols);
  WeightStack::for_each(x, [&](int64_t row, int64_t col) {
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
  Tensor x(DType::kFloat32, 1, std::ssize(values));
  std::ranges::copy(values, x.at<float>(0, 0));
  return x;
}

}  // namespace

void check_weight_quantizer(Site& site, int rounds, bool searches) {
  Random random(searches ? 2 : 1);
  for (int round = 0; round < rounds && !testing::Test::HasFailure(); ++round) {
    const WeightForm form = draw_form(random, round);
    SCOPED_TRACE(form.str());
    const Tensor x = draw_values(random, form);
    const bool finds = form.has_global_scales() && round % 2 == 0;
    const WeightStack got(form, random);
    got.fill(random);
    quantize(site, x, got, searches, finds);
    expect_defined(x, got, searches, finds);
    if (!searches) continue;

    // Of candidates that are nearly as good, every back end picks the reference's.
    WeightStack expected(form, random);
    expected.global_scales = got.global_scales;
    Site host;
    reference::quantize(quantization_on(host, x, expected, true, finds));
    ASSERT_TRUE(got.codes.bits() == expected.codes.bits() && got.scales.bits() == expected.scales.bits());
  }
}

void check_weight_examples(Site& site) {
  Random random;
  const auto round_trip = [&](const char* format, DType scale_dtype, const Tensor& x, bool searches = false) {
    const WeightStack q({Format::parse(format), scale_dtype, 1, 1, x.cols}, random);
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

  const WeightStack empty({Format::parse("uint4:row"), DType::kFloat32, 1, 2, 0}, random);
  quantize(site, Tensor(DType::kFloat32, 2, 0), empty);
  EXPECT_EQ(empty.scale(1, 0), 1e-10f / 15);
  EXPECT_EQ(empty.zero(1, 0), 0);
}

}  // namespace octad::test

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "support/weight_stack.h"

namespace octad::test {

using namespace weights;

void check_weight_dequantizer(Site& site, int rounds) {
  Random random(3);
  for (int round = 0; round < rounds && !testing::Test::HasFailure(); ++round) {
    WeightForm form = draw_form(random, round);
    const bool has_group_index = round % 3 == 1;
    if (round % 2 == 0) {
      form.origin_row = random.below(std::max(form.format.block_rows, 1));
      form.origin_col = random.below(std::max(form.format.block_cols, 1));
    }
    SCOPED_TRACE(form.str());
    const WeightStack w(form, random);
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
    WeightStack::for_each(out, [&](int64_t row, int64_t col) {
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
  const WeightStack from({Format::parse("e4m3:128x128"), DType::kFloat32, 2, 70, 200, false, 65, 96}, random);
  from.fill(random);
  for (const WeightForm& form :
       {WeightForm{Format::parse("e4m3:1x32"), DType::kFloat32, 2, 70, 200},
        WeightForm{Format::parse("e4m3:64x64"), DType::kFloat32, 2, 70, 200, false, 1, 32}, from.form}) {
    const WeightStack to(form, random);
    ops::run(site.device(), Conversion{from.on(site), to.on(site)}, {});
    site.fetch();
    int64_t wrong = 0;
    WeightStack::for_each(to.codes, [&](int64_t row, int64_t col) {
      wrong += to.scale(to.down(row), to.across(col)) == from.scale(from.down(row), from.across(col)) ? 0 : 1;
    });
    EXPECT_EQ(wrong, 0) << form.str();
    EXPECT_TRUE(to.codes.bits() == from.codes.bits());
  }
}

void check_range_findings(Site& site, int rounds) {
  Random random(5);
  for (int round = 0; round < rounds && !testing::Test::HasFailure(); ++round) {
    WeightForm form = draw_form(random, round);
    form.shares_scales = false;
    SCOPED_TRACE(form.str());
    const WeightStack w(form, random);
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

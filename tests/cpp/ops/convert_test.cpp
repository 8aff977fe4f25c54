// The argument checks of `convert`.
#include <gtest/gtest.h>

#include "support/checked_call.h"
#include "support/random.h"

namespace octad::test {
namespace {

struct ConvertCall {
  static constexpr const char* kOperation = "convert";

  void run() const { convert(q, out); }
  [[nodiscard]] auto outputs() const { return std::tuple(to.codes.bits(), to.scales.bits(), from.codes.bits()); }

  Quantized from = Random(1).quantized(1, 2, 200);
  Quantized to = Random(2).quantized(1, 2, 200);
  QuantizedView q = from.view();
  QuantizedView out = to.view();
};

using ConvertChecks = CheckedCall<ConvertCall>;

TEST_F(ConvertChecks, EachArgument) {
  EXPECT_NO_THROW(call.run());
  expect_format_is_checked("q", call.q.format);
  expect_format_is_checked("out", call.out.format);
  expect_parts_are_checked("q", call.q);
  expect_parts_are_checked("out", call.out);
  call.out.codes.shape[1] = 199;
  EXPECT_TRUE(is_refused("out.codes", "shape [2, 200]", "[2, 199]"));
}

TEST_F(ConvertChecks, NothingMayRound) {
  call.out.format.block_cols = 100;
  EXPECT_TRUE(is_refused("format", "blocks that divide those of e4m3:1x128", "e4m3:1x100"));
  call.out.format.scale = ScaleType::kE8M0;
  EXPECT_TRUE(is_refused("format", "a scale type that holds every value", "e4m3:1x128:e8m0"));
  call.out.scales.dtype = DType::kFloat16;
  EXPECT_TRUE(is_refused("out.scales", "dtype float32", "float16"));
  call.q.format.element = Element::kE4M3Fnuz;
  call.q.codes.dtype = DType::kE4M3Fnuz;
  EXPECT_TRUE(is_refused("format", "an element that holds every value of e4m3fnuz:1x128", "e4m3:1x128"));

  const Format tensor = Format::parse("e4m3:tensor");
  call.q = {TensorView::contiguous(call.from.codes.data, DType::kE4M3, {2, 1, 200}),
            TensorView::contiguous(call.from.scales.data, DType::kFloat32, {2, 1, 1}), tensor};
  call.out = {call.q.codes, TensorView::contiguous(call.to.scales.data, DType::kFloat32, {1, 1, 1}), tensor};
  EXPECT_TRUE(is_refused("out.scales", "a scale for each matrix", "[1, 1, 1]"));
}

TEST_F(ConvertChecks, OnlyTheCodesMayStayWhereTheyAre) {
  expect_output_is_checked("out.codes", call.out.codes);
  expect_output_is_checked("out.scales", call.out.scales);
  call.out.scales = call.q.scales;
  EXPECT_TRUE(is_refused("out.scales", "memory of its own", "overlaps q.scales"));
  call.out.codes = call.q.codes;
  call.out.codes.strides = {1, 2};
  EXPECT_TRUE(is_refused("out.codes", "memory of its own", "overlaps q.codes"));

  const double before = call.from.value(1, 199);
  call.from.codes.dtype = DType::kE4M3Fnuz;
  call.to.codes = call.from.codes;
  call.to.format.element = Element::kE4M3Fnuz;
  convert(call.q, call.to.view());
  EXPECT_EQ(call.to.value(1, 199), before);
}

}  // namespace
}  // namespace octad::test

// The argument checks of `quantize` and `dequantize`.
#include <gtest/gtest.h>

#include <array>
#include <cmath>

#include "ops/quirks.h"
#include "support/checked_call.h"
#include "support/random.h"

namespace octad::test {
namespace {

struct Operands {
  [[nodiscard]] auto outputs() const {
    return std::tuple(tensor.bits(), quantized.codes.bits(), quantized.scales.bits());
  }

  Tensor tensor = Random().floats(DType::kBFloat16, 2, 200);
  Quantized quantized = Random().quantized(1, 2, 200);
  TensorView floats = tensor.view();
  QuantizedView q = quantized.view();
};

struct QuantizeCall : Operands {
  static constexpr const char* kOperation = "quantize";
  void run() const { quantize(floats, q, {}, options); }

  Tensor given = Random().floats(DType::kFloat32, 2, 2);
  Tensor counts{DType::kInt32, 1, 3};
  ops::QuantizeVariant options;
};

struct DequantizeCall : Operands {
  static constexpr const char* kOperation = "dequantize";
  void run() const { dequantize(q, floats); }
};

using QuantizeChecks = CheckedCall<QuantizeCall>;
using DequantizeChecks = CheckedCall<DequantizeCall>;

TEST_F(QuantizeChecks, EachArgument) {
  EXPECT_NO_THROW(call.run());
  expect_format_is_checked("format", call.q.format);
  expect_view_is_checked("x", call.floats);
  expect_parts_are_checked("out", call.q);
  expect_device_is_checked("out.codes", call.q.codes);
  call.q.codes.shape[1] = 199;
  EXPECT_TRUE(is_refused("out.codes", "shape [2, 200]", "[2, 199]"));
}

TEST_F(QuantizeChecks, OutputsNeedMemoryOfTheirOwn) {
  expect_output_is_checked("out.codes", call.q.codes);
  expect_output_is_checked("out.scales", call.q.scales);
  call.q.codes.data = call.floats.data;
  EXPECT_TRUE(is_refused("out.codes", "memory of its own", "overlaps x"));
  call.q.scales.data = call.floats.data;
  EXPECT_TRUE(is_refused("out.scales", "memory of its own", "overlaps x"));
  call.q.scales.data = call.q.codes.data;
  EXPECT_TRUE(is_refused("out.scales", "memory of its own", "overlaps out.codes"));
}

TEST_F(QuantizeChecks, EmptyTensorsNeedNoData) {
  call.floats = TensorView::contiguous(nullptr, DType::kBFloat16, {0, 256});
  call.q.codes = TensorView::contiguous(nullptr, DType::kE4M3, {0, 256});
  call.q.scales = TensorView::contiguous(nullptr, DType::kFloat32, {0, 2});
  EXPECT_NO_THROW(call.run());
}

TEST_F(QuantizeChecks, LimitsOfTheLargestMagnitude) {
  for (const float floor : {-1.0f, INFINITY, NAN}) {
    call.options.amax_floor = floor;
    EXPECT_TRUE(is_refused("amax_floor", "a finite number that is not negative", ""));
  }
  for (const float cap : {0.0f, 1e-11f, NAN}) {
    call.options.amax_cap = cap;
    EXPECT_TRUE(is_refused("amax_cap", "a positive number of at least 1e-10", ""));
  }
}

TEST_F(QuantizeChecks, NoOptionIsIgnored) {
  call.options = {.truncates = true};
  EXPECT_TRUE(is_refused("truncates", "a format of integers", "e4m3:1x128"));
  call.options = {.scale = call.given.view(), .scale_floor = call.given.view()};
  EXPECT_TRUE(is_refused("scale_floor", "none beside a static scale", "one"));
  call.options = {.scale = call.given.view(), .amax_floor = 1};
  EXPECT_TRUE(is_refused("amax_floor", "none beside a static scale", "1"));
  call.options = {.scale = call.given.view(), .amax_cap = 2};
  EXPECT_TRUE(is_refused("amax_cap", "none beside a static scale", "2"));
  call.q.expert_rows = call.counts.vector_view();
  EXPECT_TRUE(is_refused("out.expert_rows", "none, without the scale layout expert", "a tensor"));
}

TEST_F(QuantizeChecks, GivenScalesBroadcastAndMayBeThoseOfTheOutput) {
  call.options.scale = TensorView::contiguous(call.given.data, DType::kFloat32, {4});
  EXPECT_TRUE(is_refused("scale", "broadcasts to [2, 2]", "[4]"));
  call.options.scale_floor = TensorView::contiguous(call.given.data, DType::kFloat32, {2, 1, 2});
  EXPECT_TRUE(is_refused("scale_floor", "broadcasts to [2, 2]", "[2, 1, 2]"));
  call.options.scale = TensorView::contiguous(call.given.data, DType::kFloat16, {1});
  EXPECT_TRUE(is_refused("scale", "dtype float32", "float16"));
  call.options.scale_floor = call.quantized.scales.vector_view();
  EXPECT_TRUE(is_refused("out.scales", "memory of its own", "overlaps scale_floor"));
  call.options.scale_floor = call.q.scales;
  EXPECT_NO_THROW(call.run());
}

TEST_F(QuantizeChecks, RowCounts) {
  call.options.row_counts = call.given.vector_view();
  EXPECT_TRUE(is_refused("row_counts", "dtype int32 or int64", "float32"));
  call.options.row_counts = call.counts.vector_view();
  EXPECT_TRUE(is_refused("row_counts", "shape [1]", "[3]"));
  call.options.row_counts = call.counts.vector_view();
  call.floats = call.tensor.vector_view();
  call.q = {call.quantized.codes.vector_view(), call.quantized.scales.vector_view(), call.q.format};
  EXPECT_TRUE(is_refused("x", "2 or 3 dimensions beside row_counts", "[200]"));
}

TEST_F(QuantizeChecks, LayoutsOfE8M0Scales) {
  const auto lay_out = [&](ScaleLayout layout, DType dtype) {
    call.q.format.scale = ScaleType::kE8M0;
    call.q.scale_layout = layout;
    call.q.scales.dtype = dtype;
  };
  call.q.scale_layout = ScaleLayout::kPacked;
  EXPECT_TRUE(is_refused("out", "e8m0 scales for the scale layout packed", "e4m3:1x128"));
  call.q.scale_layout = static_cast<ScaleLayout>(9);
  EXPECT_TRUE(is_refused("out", "a scale layout", "an unknown layout"));
  lay_out(ScaleLayout::kStrided, DType::kFloat16);
  EXPECT_TRUE(is_refused("out.scales", "dtype uint8 or float32", "float16"));
  lay_out(ScaleLayout::kPacked, DType::kUInt8);
  EXPECT_TRUE(is_refused("out.scales", "dtype int32", "uint8"));
  lay_out(ScaleLayout::kPacked, DType::kInt32);
  EXPECT_TRUE(is_refused("out.scales", "shape [2, 1]", "[2, 2]"));
  lay_out(ScaleLayout::kSwizzled, DType::kUInt8);
  EXPECT_TRUE(is_refused("out.scales", "shape [1, 1, 512]", "[2, 2]"));
  lay_out(ScaleLayout::kSwizzled, DType::kUInt8);
  call.q.scales = {call.q.scales.data, DType::kUInt8, {}, 3, {1, 1, 512}, {1024, 1024, 2}};
  EXPECT_TRUE(is_refused("out.scales", "no gaps", "strides [1024, 1024, 2]"));
}

TEST_F(QuantizeChecks, TheLayoutPerExpert) {
  const auto lay_out = [&](int64_t entries) {
    call.q.scale_layout = ScaleLayout::kPerExpert;
    call.q.expert_offsets = TensorView::contiguous(call.counts.data, DType::kInt32, {entries});
  };
  call.q.scale_layout = ScaleLayout::kPerExpert;
  EXPECT_TRUE(is_refused("out.expert_offsets", "a tensor, for the scale layout expert", "none"));
  lay_out(1);
  EXPECT_TRUE(is_refused("out.expert_offsets", "at least 2 entries", "1"));
  lay_out(2);
  call.q.expert_rows = call.counts.vector_view();
  EXPECT_TRUE(is_refused("out.expert_rows", "as many as the 2 offsets or one less", "3"));
  lay_out(2);
  call.q.format.block_rows = 2;
  EXPECT_TRUE(is_refused("out", "blocks of one row", "e4m3:2x128"));
  lay_out(2);
  call.q.scales.strides = {1, 2};
  EXPECT_TRUE(is_refused("out.scales", "no gaps", "strides [1, 2]"));
  lay_out(2);
  call.options.scale_floor = call.q.scales;
  EXPECT_TRUE(is_refused("out.scales", "memory of its own", "overlaps scale_floor"));
}

TEST(SiluMulChecks, TheInputIsTwiceAsWide) {
  Operands operands;
  const auto run = [&] { quantize(operands.floats, operands.q, {}, {.producer = SiluMul{}}); };
  EXPECT_TRUE(refuses(run, "silu_mul_quantize: out.codes", "shape [2, 100]", "[2, 200]"));
  operands.floats.shape[1] = 199;
  EXPECT_TRUE(refuses(run, "silu_mul_quantize: x", "an even last extent", "[2, 199]"));
}

// The other tests call the private form, which has more options.
TEST(QuantizeOptions, EachReachesTheKernel) {
  std::array<float, 4> x{32, 127, 64, -254};
  std::array<int8_t, 4> codes{};
  std::array<float, 2> scales{};
  const auto result = [&](const QuantizeOptions& options, int64_t cols = 2) {
    codes = {};
    quantize(TensorView::contiguous(x.data(), DType::kFloat32, {2, 2}),
             {TensorView::contiguous(codes.data(), DType::kInt8, {2, cols}),
              TensorView::contiguous(scales.data(), DType::kFloat32, {2, 1}), Format::parse("int8:row")},
             {}, options);
    return codes;
  };
  using Codes = decltype(codes);
  float half = 0.5f;
  int32_t one = 1;
  EXPECT_EQ(result({}), (Codes{32, 127, 32, -127}));
  EXPECT_EQ(result({.scale = TensorView::contiguous(&half, DType::kFloat32, {1})}), (Codes{64, 127, 127, -128}));
  EXPECT_EQ(result({.amax_cap = 127}), (Codes{32, 127, 64, -128}));
  EXPECT_EQ(result({.row_counts = TensorView::contiguous(&one, DType::kInt32, {1})}), (Codes{32, 127, 0, 0}));
  EXPECT_EQ(result({.producer = SiluMul{}}, 1), (Codes{127, -127, 0, 0}));
  EXPECT_THROW(result({.producer = SiluMul{}, .clips = true}, 1), ArgumentError);
}

TEST_F(DequantizeChecks, EachArgument) {
  EXPECT_NO_THROW(call.run());
  expect_format_is_checked("q", call.q.format);
  expect_parts_are_checked("q", call.q);
  expect_view_is_checked("out", call.floats);
  expect_device_is_checked("out", call.floats);
  call.floats.shape[0] = 1;
  EXPECT_TRUE(is_refused("out", "shape [2, 200]", "[1, 200]"));
}

TEST_F(DequantizeChecks, OutputNeedsMemoryOfItsOwn) {
  expect_output_is_checked("out", call.floats);
  call.q.codes.data = call.floats.data;
  EXPECT_TRUE(is_refused("out", "memory of its own", "overlaps q.codes"));
  call.q.scales.data = call.floats.data;
  EXPECT_TRUE(is_refused("out", "memory of its own", "overlaps q.scales"));
}

}  // namespace
}  // namespace octad::test

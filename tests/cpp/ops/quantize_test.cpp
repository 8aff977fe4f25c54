// The argument checks of `quantize` and `dequantize`.
#include <gtest/gtest.h>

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
  void run() const { quantize(floats, q); }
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

// Tensors whose matrices are not evenly spaced, which take several calls of a back end.
#include <gtest/gtest.h>

#include <array>
#include <tuple>
#include <utility>

#include "support/random.h"
#include "support/refusal.h"

namespace octad::test {
namespace {

// 6 matrices of `rows` rows each, as `[2, 3, rows, cols]`; or `[3, 2, rows, cols]`, with those two dimensions swapped.
TensorView batch_of(const Tensor& tensor, bool swaps) {
  TensorView view = TensorView::contiguous(tensor.data, tensor.dtype, {2, 3, tensor.rows / 6, tensor.cols});
  if (swaps) {
    std::swap(view.shape[0], view.shape[1]);
    std::swap(view.strides[0], view.strides[1]);
  }
  return view;
}

struct Batch {
  Batch(const char* spelling, ScaleLayout scale_layout, Tensor stored)
      : format(Format::parse(spelling)), layout(scale_layout), scales(std::move(stored)) {}

  [[nodiscard]] QuantizedView view(bool swaps) const {
    QuantizedView q{batch_of(codes, swaps), batch_of(scales, swaps), format, layout};
    if (layout != ScaleLayout::kSwizzled) return q;
    q.scales.rank = 5;
    q.scales.shape[3] = 1;
    q.scales.shape[4] = q.scales.strides[3] = 512;
    q.scales.strides[4] = 1;
    return q;
  }

  Format format;
  ScaleLayout layout;
  Tensor scales;
  Tensor codes{DType::kE4M3, 30, 100};
};

// What quantizing and dequantizing write.
auto round_trip(const Batch& batch, bool swaps) {
  const Tensor x = Random().floats(DType::kBFloat16, 30, 100);
  const Tensor back(DType::kFloat32, 30, 100);
  const QuantizedView q = batch.view(swaps);
  const GuardedBuffer workspace(quantize_workspace_bytes(batch_of(x, swaps), q));
  quantize(batch_of(x, swaps), q, {.workspace = workspace.data(), .workspace_bytes = workspace.size()});
  dequantize(q, batch_of(back, swaps));
  return std::tuple(batch.codes.bits(), batch.scales.buffer.bytes(), back.bits());
}

TEST(Stacks, TheOrderOfTheMatricesDoesNotMatter) {
  const auto batches = [] {
    return std::array{Batch("e4m3:row", ScaleLayout::kStrided, {DType::kFloat32, 30, 1}),
                      Batch("e4m3:tensor", ScaleLayout::kStrided, {DType::kFloat32, 6, 1}),
                      Batch("e4m3:2x64", ScaleLayout::kStrided, {DType::kFloat16, 18, 2}),
                      Batch("e4m3:1x16:e8m0", ScaleLayout::kPacked, {DType::kInt32, 30, 2}),
                      Batch("mxfp8", ScaleLayout::kSwizzled, {DType::kUInt8, 6, 512})};
  };
  const auto even = batches();
  const auto swapped = batches();
  for (size_t i = 0; i < even.size(); ++i) {
    EXPECT_EQ(round_trip(swapped.at(i), true), round_trip(even.at(i), false)) << even.at(i).format.str();
  }
}

TEST(Stacks, OneScaleNeedsEvenlySpacedMatrices) {
  const Batch batch("e4m3:tensor", ScaleLayout::kStrided, {DType::kFloat32, 6, 1});
  const Tensor x = Random().floats(DType::kBFloat16, 30, 100);
  QuantizedView q = batch.view(true);
  q.scales.shape = {1, 1, 1, 1};
  EXPECT_TRUE(refuses([&] { quantize(batch_of(x, true), q); }, "quantize: out.scales", "not evenly spaced", "one"));
}

TEST(Stacks, AnEmptyBatchHasNoStridesToMind) {
  const Quantized w = Random().quantized(1, 8, 100);
  const QuantizedView a{TensorView::contiguous(nullptr, DType::kE4M3, {3, 0, 5, 100}),
                        TensorView::contiguous(nullptr, DType::kFloat32, {3, 0, 1, 1}), Format::parse("e4m3:tensor")};
  EXPECT_NO_THROW(
      matmul({.a = a, .w = w.view(), .out = TensorView::contiguous(nullptr, DType::kFloat32, {3, 0, 5, 8})}));
}

}  // namespace
}  // namespace octad::test

// A fixture for argument checks: each case spoils one part of a call that is otherwise right.
#pragma once

#include <gtest/gtest.h>

#include <string>

#include "support/refusal.h"

namespace octad::test {

constexpr Device kGpu{DeviceKind::kCuda, 0};

/// `Call` makes right arguments; it has `run()`, the operation's name in `kOperation`, and `outputs()`, which gives the
/// bytes that the operation would write to.
template <class Call>
class CheckedCall : public testing::Test {
 protected:
  /// Whether the call is refused with that message, and writes nothing. Makes the arguments right again.
  testing::AssertionResult is_refused(const std::string& argument, const std::string& expected,
                                      const std::string& got) {
    const auto before = call.outputs();
    testing::AssertionResult result =
        refuses([&] { call.run(); }, std::string(Call::kOperation) + ": " + argument, expected, got);
    if (call.outputs() != before) result = testing::AssertionFailure() << "an output was written";
    call = Call();
    return result;
  }

  /// What holds for any tensor but the one whose device the others must share. `view` lies in `call`.
  void expect_device_is_checked(const std::string& argument, TensorView& view) {
    view.device = kGpu;
    EXPECT_TRUE(is_refused(argument, "device cpu", "cuda:0"));
  }

  /// What holds for any tensor. `view` lies in `call`.
  void expect_view_is_checked(const std::string& argument, TensorView& view) {
    SCOPED_TRACE(argument);
    const bool holds_codes = view.dtype == DType::kE4M3;
    view.dtype = holds_codes ? DType::kFloat16 : DType::kE4M3;
    EXPECT_TRUE(is_refused(argument, holds_codes ? "dtype float8_e4m3fn" : "dtype float32",
                           holds_codes ? "float16" : "float8_e4m3fn"));
    for (const int rank : {0, 9}) {
      view.rank = rank;
      EXPECT_TRUE(is_refused(argument, "1 to 8 dimensions", std::to_string(rank)));
    }
    for (const int64_t extent : {int64_t{-1}, int64_t{1} << 31}) {
      view.shape[0] = extent;
      EXPECT_TRUE(is_refused(argument, "extents from 0 to 2147479552", "shape [" + std::to_string(extent)));
    }
    view.rank = 2;
    view.shape = {1 << 30, 1 << 30};
    EXPECT_TRUE(is_refused(argument, "at most 2^56 elements", "[1073741824, 1073741824]"));
    for (const int64_t stride : {int64_t{-1}, int64_t{1} << 60}) {
      view.strides[0] = stride;
      EXPECT_TRUE(is_refused(argument, "strides that are not negative", "strides [" + std::to_string(stride)));
    }
    view.data = nullptr;
    EXPECT_TRUE(is_refused(argument, "data", "a null pointer"));
    if (holds_codes) return;
    view.data = static_cast<char*>(view.data) + 1;
    EXPECT_TRUE(is_refused(argument, "an address aligned for", "one that is not"));
  }

  /// What holds for any quantized matrix of 2 by 2 blocks.
  void expect_parts_are_checked(const std::string& argument, QuantizedView& view) {
    expect_view_is_checked(argument + ".codes", view.codes);
    expect_view_is_checked(argument + ".scales", view.scales);
    expect_device_is_checked(argument + ".scales", view.scales);
    view.scales.shape[1] = 1;
    EXPECT_TRUE(is_refused(argument + ".scales", "shape [2, 2]", "[2, 1]"));
    view.scales.rank = 1;
    EXPECT_TRUE(is_refused(argument + ".scales", "shape [2, 2]", "[2]"));
  }

  void expect_format_is_checked(const std::string& argument, Format& format) {
    format.scale = ScaleType::kE4M3;
    EXPECT_TRUE(is_refused(argument, "nvfp4, or a format with float or e8m0 scales", "x128:e4m3"));
    for (const int block_rows : {0, Format::kAll, Format::kMaxBlockExtent + 1}) {
      format.block_rows = block_rows;
      EXPECT_TRUE(is_refused(argument, "the block tensor, row or RxC", std::to_string(block_rows) + "x128"));
    }
  }

  void expect_packed_is_checked(const std::string& argument, PackedWeights& weights) {
    expect_format_is_checked(argument, weights.format);
    weights.rows = -1;
    EXPECT_TRUE(is_refused(argument, "extents from 0", "shape [-1, "));
    weights.data = static_cast<char*>(weights.data) + 32;
    EXPECT_TRUE(is_refused(argument, "aligned to 64 bytes", "one that is not"));
    weights.data = nullptr;
    EXPECT_TRUE(is_refused(argument, "data", "a null pointer"));
  }

  void expect_output_is_checked(const std::string& argument, TensorView& view) {
    for (const int64_t stride : {0, 1}) {
      view.strides[0] = stride;
      EXPECT_TRUE(is_refused(argument, "do not share memory", "strides [" + std::to_string(stride) + ", 1]"));
    }
  }

  Call call;
};

}  // namespace octad::test

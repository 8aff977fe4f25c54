// The argument checks of `rotary` and `fill_rotary_table`.
#include <gtest/gtest.h>

#include <array>
#include <cmath>

#include "support/checked_call.h"
#include "support/random.h"

namespace octad::test {
namespace {

constexpr std::array<int32_t, 2> kPositions{1, 2};

// Each token's row of `projection` holds 2 heads of queries and 1 of keys.
struct RotaryCall {
  static constexpr const char* kOperation = "rotary";

  void run() const { rotary(args); }
  [[nodiscard]] auto outputs() const { return projection.bits(); }

  [[nodiscard]] TensorView heads(int64_t first, int64_t count) const {
    return {projection.at<float>(0, first * 8), DType::kFloat32, {}, 3, {2, count, 8}, {24, 8, 1}};
  }

  Tensor projection = Random().floats(DType::kFloat32, 2, 24);
  Tensor table = Random().floats(DType::kFloat32, 5, 6);
  RotaryArgs args{.positions = TensorView::contiguous(kPositions.data(), DType::kInt32, {2}),
                  .query = heads(0, 2),
                  .key = heads(2, 1),
                  .table = table.view()};
};

using RotaryChecks = CheckedCall<RotaryCall>;

TEST_F(RotaryChecks, EachArgument) {
  EXPECT_NO_THROW(call.run());
  expect_view_is_checked("query", call.args.query);
  expect_view_is_checked("table", call.args.table);
  expect_device_is_checked("table", call.args.table);
  expect_device_is_checked("positions", call.args.positions);
  call.args.positions.dtype = DType::kUInt8;
  EXPECT_TRUE(is_refused("positions", "dtype int32 or int64", "uint8"));
  call.args.offsets = TensorView::contiguous(kPositions.data(), DType::kInt32, {1});
  EXPECT_TRUE(is_refused("offsets", "shape [2]", "[1]"));
  call.args.table.shape[1] = 5;
  EXPECT_TRUE(is_refused("table", "an even d", "[5, 5]"));
  call.args.query.shape[2] = 4;
  EXPECT_TRUE(is_refused("query", "shape [2, heads, at least 6]", "[2, 2, 4]"));
  call.args.key = call.projection.view();
  EXPECT_TRUE(is_refused("key", "shape [2, heads, at least 6]", "[2, 24]"));
  call.args.query.dtype = DType::kFloat16;
  EXPECT_TRUE(is_refused("key", "dtype float16", "float32"));
}

TEST_F(RotaryChecks, NoHeadMayTurnTwice) {
  call.args.key = call.heads(1, 2);
  EXPECT_TRUE(is_refused("key", "memory of its own", "overlaps query"));
  call.args.query.strides[1] = 4;
  EXPECT_TRUE(is_refused("query", "do not share memory", "strides [24, 4, 1]"));
  call.args.table.data = call.projection.data;
  EXPECT_TRUE(is_refused("query", "memory of its own", "overlaps table"));
}

TEST(RotaryTableChecks, EachArgument) {
  const Tensor table(DType::kFloat32, 5, 6);
  const auto filling = [&](const Yarn& yarn, Device device = {}) {
    return [=] { fill_rotary_table(yarn, TensorView::contiguous(table.data, table.dtype, {5, 6}, device)); };
  };
  EXPECT_TRUE(refuses(filling({.base = 1}), "rotary_table: base", "above 1", "1"));
  EXPECT_TRUE(refuses(filling({.original_positions = 0}), "rotary_table: original_positions", "above 0", "0"));
  EXPECT_TRUE(refuses(filling({.factor = -2}), "rotary_table: factor", "above 0", "-2"));
  EXPECT_TRUE(refuses(filling({.beta_slow = 0}), "rotary_table: beta_slow", "above 0", "0"));
  EXPECT_TRUE(refuses(filling({.mscale = INFINITY}), "rotary_table: mscale", "a finite number", "inf"));
  EXPECT_TRUE(refuses(filling({}, kGpu), "rotary_table: out", "device cpu", "cuda:0"));
}

}  // namespace
}  // namespace octad::test

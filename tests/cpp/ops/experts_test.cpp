// The argument checks and workspace of grouped products and expert layers. Python tests their results.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

#include "octad/octad.h"
#include "support/checked_call.h"

namespace octad::test {
namespace {

constexpr uint8_t kE4M3One = 0x38;

// Owns the memory of contiguous views.
class Tensors {
 public:
  template <class T>
  TensorView make(T value, DType dtype, std::initializer_list<int64_t> shape) {
    size_t count = 1;
    for (const int64_t extent : shape) count *= extent;
    return TensorView::contiguous(std::fill_n(room<T>(count), count, value) - count, dtype, shape);
  }

  TensorView floats(float value, std::initializer_list<int64_t> shape) { return make(value, DType::kFloat32, shape); }

  // Every value is `scale`.
  QuantizedView stack(int64_t experts, int64_t rows, int64_t cols, float scale) {
    return {make(kE4M3One, DType::kE4M3, {experts, rows, cols}), floats(scale, {experts, rows, 1}),
            Format::parse("e4m3:row")};
  }

  PackedStack packed(const QuantizedView& w, bool is_weight_only) {
    PackedStack stack{{.rows = w.codes.shape[1], .cols = w.codes.shape[2], .format = w.format}, w.codes.shape[0]};
    stack.first.is_weight_only = is_weight_only;
    stack.first.data = room<char>(stack.experts * stack.stride_bytes());
    const QuantizedView matrix{
        TensorView::contiguous(w.codes.data, w.codes.dtype, {stack.first.rows, stack.first.cols}),
        TensorView::contiguous(w.scales.data, DType::kFloat32, {stack.first.rows, 1}), w.format};
    for (int64_t expert = 0; expert < stack.experts; ++expert) pack_weights(matrix, stack[expert]);
    return stack;
  }

  Context context(size_t bytes) { return {.workspace = room<char>(bytes + 1) + 1, .workspace_bytes = bytes}; }

 private:
  struct alignas(PackedWeights::kAlignmentBytes) Line {
    std::array<char, PackedWeights::kAlignmentBytes> bytes;
  };

  template <class T>
  T* room(size_t count) {
    return reinterpret_cast<T*>(buffers_.emplace_back(count * sizeof(T) / sizeof(Line) + 1).data());
  }

  std::vector<std::vector<Line>> buffers_;
};

std::vector<float> values_of(const TensorView& matrix) {
  const auto* first = static_cast<const float*>(matrix.data);
  return {first, first + matrix.shape[0] * matrix.shape[1]};
}

// Three rows, of which the first is the first expert's and the last nobody's.
struct GroupedCall {
  static constexpr const char* kOperation = "grouped_matmul";

  GroupedCall() {
    args.offsets = tensors.make(int32_t{2}, DType::kInt32, {2});
    *static_cast<int32_t*>(args.offsets->data) = 1;
  }

  void run() { grouped_matmul(args, tensors.context(grouped_matmul_workspace_bytes(args))); }
  [[nodiscard]] std::vector<float> outputs() const { return values_of(out); }
  QuantizedView& w() { return std::get<QuantizedView>(args.w.weights); }

  Tensors tensors;
  TensorView out = tensors.floats(-1, {3, 2});
  GroupedMatmulArgs args{
      .a = tensors.floats(1, {3, 4}), .w = {tensors.stack(2, 2, 4, 0.5f), tensors.floats(10, {2, 2})}, .out = out};
};

using GroupedMatmul = CheckedCall<GroupedCall>;

TEST_F(GroupedMatmul, TakesPlainAndPackedWeights) {
  for (const int packing : {0, 1, 2}) {
    call = GroupedCall();
    if (packing != 0) call.args.w.weights = call.tensors.packed(call.w(), packing == 2);
    call.run();
    EXPECT_EQ(call.outputs(), (std::vector<float>{12, 12, 12, 12, -1, -1}));
    EXPECT_NE(explain_grouped_matmul(call.args).find(": "), std::string::npos);
  }
}

TEST_F(GroupedMatmul, ChecksTensorsAndGroups) {
  expect_view_is_checked("a", std::get<TensorView>(call.args.a));
  call.args.out.shape[1] = 1;
  EXPECT_TRUE(is_refused("out", "shape [3, 2]", "[3, 1]"));
  call.args.out.strides[0] = 1;
  EXPECT_TRUE(is_refused("out", "do not share memory", "strides [1, 1]"));
  call.args.w.biases = call.out;
  EXPECT_TRUE(is_refused("w.biases", "shape [2, 2]", "[3, 2]"));
  call.args.w.biases = TensorView::contiguous(call.out.data, DType::kFloat32, {2, 2});
  EXPECT_TRUE(is_refused("out", "memory of its own", "w.biases"));
  call.args.offsets = TensorView::contiguous(nullptr, DType::kInt32, {3});
  EXPECT_TRUE(is_refused("offsets", "data", "a null pointer"));
  call.args.offsets = TensorView::contiguous(nullptr, DType::kInt32, {3}, kGpu);
  EXPECT_TRUE(is_refused("offsets", "device cpu", "cuda:0"));
  call.args.expert_ids = call.args.offsets;
  EXPECT_TRUE(is_refused("offsets", "exactly one", "2"));
  call.args.expected_rows = -1;
  EXPECT_TRUE(is_refused("expected_rows", "not negative", "-1"));
}

TEST_F(GroupedMatmul, ChecksWeights) {
  call.w().scales.shape[0] = 1;
  EXPECT_TRUE(is_refused("w.scales", "shape [2, 2, 1]", "[1, 2, 1]"));
  call.args.w.weights = call.tensors.stack(4097, 1, 1, 1);
  EXPECT_TRUE(is_refused("w", "at most 4096 experts", "4097"));
  call.args.w.group_tables = call.args.offsets;
  EXPECT_TRUE(is_refused("w.group_tables", "none", "some"));
  call.w().format = Format::parse("e4m3:1x4");
  call.w().group_index = call.tensors.make(int32_t{0}, DType::kInt32, {2, 4});
  EXPECT_TRUE(is_refused("w.group_tables", "a tensor", "none"));
  PackedStack packed = call.tensors.packed(call.w(), false);
  EXPECT_TRUE(refuses([&] { static_cast<void>(packed[2]); }, "PackedStack: expert", "one of 2", "2"));
  packed.first.data = nullptr;
  call.args.w.weights = packed;
  EXPECT_TRUE(is_refused("w", "data", "a null pointer"));
  packed.experts = -1;
  call.args.w.weights = packed;
  EXPECT_TRUE(is_refused("w", "extents from 0", "[-1, 2, 4]"));
}

TEST_F(GroupedMatmul, NeedsRoomOnlyForScalesInAnotherForm) {
  const auto bytes_with = [&](const TensorView& scales) {
    const GroupedMatmulArgs args{.a = QuantizedView{TensorView::contiguous(nullptr, DType::kE4M3, {2, 64, 256}), scales,
                                                    Format::parse("e4m3:1x128")},
                                 .w = {call.tensors.stack(2, 2, 256, 1)},
                                 .out = TensorView::contiguous(nullptr, DType::kFloat32, {2, 64, 2}),
                                 .row_counts = call.args.offsets};
    return grouped_matmul_workspace_bytes(args);
  };
  TensorView scales = TensorView::contiguous(nullptr, DType::kFloat32, {2, 64, 2});
  const size_t least = bytes_with(scales);
  scales.strides = {1000, 1, 68};
  EXPECT_EQ(bytes_with(scales), least);
  scales.dtype = DType::kBFloat16;
  EXPECT_GE(bytes_with(scales), least + sizeof(float) * 2 * 64 * 2);
}

// Gates and up values are 32, which SiLU leaves as they are.
struct ExpertsCall {
  static constexpr const char* kOperation = "experts";

  void run() { experts(args, tensors.context(experts_workspace_bytes(args))); }
  [[nodiscard]] std::vector<float> outputs() const { return values_of(out); }

  Tensors tensors;
  TensorView out = tensors.floats(-1, {3, 4});
  ExpertsArgs args{.x = tensors.floats(1, {3, 4}),
                   .expert_ids = tensors.make(int64_t{1}, DType::kInt64, {3, 2}),
                   .expert_weights = tensors.floats(0.25f, {3, 2}),
                   .gate_up = {tensors.stack(2, 6, 4, 8)},
                   .down = {tensors.stack(2, 4, 3, 1)},
                   .out = out};
};

using Experts = CheckedCall<ExpertsCall>;

TEST_F(Experts, MayOverwriteItsInput) {
  call.args.out = call.args.x;
  call.run();
  EXPECT_EQ(values_of(call.args.x), std::vector<float>(12, 32 * 32 * 3 * 0.5f));
}

TEST_F(Experts, ChecksTensors) {
  expect_device_is_checked("x", call.args.x);
  expect_device_is_checked("expert_ids", call.args.expert_ids);
  expect_view_is_checked("expert_weights", call.args.expert_weights);
  expect_output_is_checked("out", call.args.out);
  call.args.out.dtype = DType::kFloat16;
  EXPECT_TRUE(is_refused("out", "dtype float32", "float16"));
  call.args.x.data = static_cast<float*>(call.out.data) + 1;
  EXPECT_TRUE(is_refused("out", "memory of its own", "x"));
  call.args.expert_ids.shape[1] = 65537;
  EXPECT_TRUE(is_refused("expert_ids", "at most 65536 choices", "65537"));
  call.args.gate_up.weights = call.tensors.stack(2, 5, 4, 1);
  EXPECT_TRUE(is_refused("gate_up", "shape [E, 2I, H]", "[2, 5, 4]"));
  call.args.down = call.args.gate_up;
  EXPECT_TRUE(is_refused("down", "shape [2, 4, 3]", "[2, 6, 4]"));
}

TEST_F(Experts, ChecksOptions) {
  call.args.limit = NAN;
  EXPECT_TRUE(is_refused("limit", "a positive number", "nan"));
  call.args.up_offset = INFINITY;
  EXPECT_TRUE(is_refused("up_offset", "a finite number", "inf"));
  call.args.first_expert = -1;
  EXPECT_TRUE(is_refused("first_expert", "from 0", "-1"));
  call.args.total_experts = 1;
  EXPECT_TRUE(is_refused("total_experts", "from the layer's 2", "1"));
  call.args.activations = Format::parse("e4m3:tensor");
  call.args.down_input_scale = call.args.expert_weights;
  EXPECT_TRUE(is_refused("down_input_scale", "one element", "[3, 2]"));
  call.args.activations = Format::parse("e4m3:row");
  call.args.down.weights = call.tensors.packed(std::get<QuantizedView>(call.args.down.weights), true);
  EXPECT_TRUE(is_refused("activations", "none for a weight-only product", "e4m3:row"));
  call.args.activations = Format::parse("e4m3:row");
  call.args.down.weights = call.tensors.make(uint16_t{0}, DType::kFloat16, {2, 4, 3});
  EXPECT_TRUE(is_refused("activations", "none for float weights", "e4m3:row"));
}

TEST_F(Experts, RefusesTooSmallAWorkspace) {
  std::get<QuantizedView>(call.args.down.weights).scales.dtype = DType::kBFloat16;
  const size_t bytes = experts_workspace_bytes(call.args);
  EXPECT_TRUE(refuses([&] { experts(call.args, call.tensors.context(bytes - 1)); }, "experts: workspace",
                      std::to_string(bytes) + " bytes", std::to_string(bytes - 1)));
}

// DeepSeek-V3's layer, without its memory.
size_t workspace_of(int64_t tokens, int64_t experts) {
  const Format format = Format::parse("e4m3:128x128");
  const TensorView x = TensorView::contiguous(nullptr, DType::kBFloat16, {tokens, 7168});
  return experts_workspace_bytes({.x = x,
                                  .expert_ids = TensorView::contiguous(nullptr, DType::kInt32, {tokens, 8}),
                                  .expert_weights = TensorView::contiguous(nullptr, DType::kFloat32, {tokens, 8}),
                                  .gate_up = {PackedStack{{.rows = 4096, .cols = 7168, .format = format}, experts}},
                                  .down = {PackedStack{{.rows = 7168, .cols = 2048, .format = format}, experts}},
                                  .out = x});
}

TEST(ExpertsWorkspace, GrowsWithChoicesUpToACap) {
  EXPECT_LE(workspace_of(256, 256), 2 * workspace_of(256, 8));
  for (const int64_t tokens : {1000, 8193, 1'000'000}) EXPECT_LE(workspace_of(tokens, 256), size_t{1} << 29);
}

}  // namespace
}  // namespace octad::test

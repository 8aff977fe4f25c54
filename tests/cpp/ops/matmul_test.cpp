// The argument checks of `matmul`, and its workspace.
#include <gtest/gtest.h>

#include "support/checked_call.h"
#include "support/product.h"
#include "support/random.h"
#include "support/settings.h"

namespace octad::test {
namespace {

struct MatmulCall {
  static constexpr const char* kOperation = "matmul";
  static constexpr size_t kWorkspaceBytes = 1 << 14;

  void run() const { matmul(args, context); }
  [[nodiscard]] auto outputs() const { return std::pair(out.buffer.bytes(), workspace.bytes()); }

  TensorView& floats() { return std::get<TensorView>(args.a); }
  QuantizedView& w() { return std::get<QuantizedView>(args.w); }

  Tensor x = Random().floats(DType::kBFloat16, 2, 200);
  Quantized quantized_x = Random().quantized(1, 2, 200);
  Quantized weights = Random().quantized(kBlockSize, 130, 200);
  Packed packed{weights};
  Tensor bias = Random().floats(DType::kFloat32, 1, 130);
  Tensor out{DType::kFloat32, 2, 130};
  GuardedBuffer workspace{kWorkspaceBytes};
  MatmulArgs args{.a = x.view(), .w = weights.view(), .out = out.view(), .bias = bias.vector_view()};
  Context context{.workspace = workspace.data(), .workspace_bytes = kWorkspaceBytes};
};

struct QuantizedAndPackedCall : MatmulCall {
  QuantizedAndPackedCall() {
    args.a = quantized_x.view();
    args.w = packed.weights;
  }

  QuantizedView& a() { return std::get<QuantizedView>(args.a); }
};

using MatmulChecks = CheckedCall<MatmulCall>;
using QuantizedAndPackedChecks = CheckedCall<QuantizedAndPackedCall>;

TEST_F(MatmulChecks, EachTensor) {
  EXPECT_NO_THROW(call.run());
  expect_format_is_checked("w", call.w().format);
  expect_parts_are_checked("w", call.w());
  for (const auto& [argument, view] :
       {std::pair("a", &call.floats()), {"bias", &*call.args.bias}, {"out", &call.args.out}}) {
    expect_view_is_checked(argument, *view);
    expect_device_is_checked(argument, *view);
  }
}

TEST_F(MatmulChecks, ShapesMustAgree) {
  call.floats().shape[1] = 199;
  EXPECT_TRUE(is_refused("a", "200] to match w [130, 200]", "[2, 199]"));
  call.args.bias->shape[0] = 129;
  EXPECT_TRUE(is_refused("bias", "shape [130]", "[129]"));
  call.args.bias = call.bias.view();
  EXPECT_TRUE(is_refused("bias", "shape [130]", "[1, 130]"));
  call.args.out.shape[0] = 1;
  EXPECT_TRUE(is_refused("out", "shape [2, 130]", "[1, 130]"));
  call.w().codes = call.weights.codes.vector_view();
  call.w().scales = call.weights.scales.vector_view();
  EXPECT_TRUE(is_refused("w", "shape [N, K]", "[200]"));
}

TEST_F(MatmulChecks, RowsMustFormOneMatrix) {
  call.floats() = {call.x.data, DType::kBFloat16, {}, 3, {2, 2, 200}, {0, 200, 1}};
  EXPECT_TRUE(is_refused("a", "evenly spaced rows", "strides [0, 200, 1]"));
  call.floats() = {call.x.data, DType::kBFloat16, {}, 3, {2, 2, 200}, {0, 0, 1}};
  call.args.out = {call.out.data, DType::kFloat32, {}, 3, {2, 2, 130}, {130, 260, 1}};
  EXPECT_TRUE(is_refused("out", "evenly spaced rows", "strides [130, 260, 1]"));
  call.floats() = {call.x.data, DType::kBFloat16, {}, 3, {1 << 16, 1 << 16, 200}, {0, 0, 1}};
  EXPECT_TRUE(is_refused("a", "at most 2147479552 rows", "4294967296"));
}

TEST_F(MatmulChecks, ActivationFormat) {
  call.args.activations = Format::parse("int4:row");
  EXPECT_TRUE(is_refused("activations", "e4m3, e4m3fnuz or int8", "int4:row"));
  call.args.activations = Format::parse("int8:row");
  EXPECT_TRUE(is_refused("activations", "e4m3, as the weights have", "int8:row"));
}

TEST_F(MatmulChecks, NoOptionOfTheActivationsIsIgnored) {
  const float scale = 1;
  const auto make_static = [&](const char* format) {
    call.args.input_scale = TensorView::contiguous(&scale, DType::kFloat32, {1});
    if (format != nullptr) call.args.activations = Format::parse(format);
  };
  make_static(nullptr);
  EXPECT_TRUE(is_refused("input_scale", "none without a format", "one"));
  make_static("e4m3:row");
  EXPECT_TRUE(is_refused("activations", "the block tensor beside input_scale", "e4m3:row"));
  make_static("e4m3:tensor");
  call.args.amax_cap = 2;
  EXPECT_TRUE(is_refused("amax_cap", "none beside input_scale", "2"));
  make_static("e4m3:tensor");
  call.args.input_scale = call.bias.vector_view();
  EXPECT_TRUE(is_refused("input_scale", "one element", "[130]"));
  make_static("e4m3:tensor");
  call.args.input_scale = TensorView::contiguous(call.out.data, DType::kFloat32, {1});
  EXPECT_TRUE(is_refused("out", "memory of its own", "overlaps input_scale"));
  call.args.amax_cap = 2;
  EXPECT_TRUE(is_refused("amax_cap", "none without a format", "2"));
  call.args.activations = Format::parse("e4m3:row");
  call.args.amax_cap = 0;
  EXPECT_TRUE(is_refused("amax_cap", "a positive number", "0"));
}

TEST_F(MatmulChecks, OutputNeedsMemoryOfItsOwn) {
  expect_output_is_checked("out", call.args.out);
  for (const auto& [argument, view] : {std::pair("a", &call.floats()),
                                       {"w.codes", &call.w().codes},
                                       {"w.scales", &call.w().scales},
                                       {"bias", &*call.args.bias}}) {
    view->data = call.out.at<float>(1, 129);
    EXPECT_TRUE(is_refused("out", "memory of its own", std::string("overlaps ") + argument));
  }
}

TEST_F(MatmulChecks, OtherColumnsOfTheInputsBufferMayTakeTheOutput) {
  const Tensor both = Random().floats(DType::kFloat32, 2, 330);
  const auto place_output_at = [&](int col) {
    call.floats() = {both.data, DType::kFloat32, {}, 2, {2, 200}, {330, 1}};
    call.args.out = {both.at<float>(0, col), DType::kFloat32, {}, 2, {2, 130}, {330, 1}};
  };
  place_output_at(200);
  EXPECT_NO_THROW(call.run());
  place_output_at(199);
  EXPECT_TRUE(is_refused("out", "memory of its own", "overlaps a"));
}

TEST_F(MatmulChecks, WorkspaceMustBeLargeEnough) {
  const size_t bytes = matmul_workspace_bytes(call.args);
  if (bytes == 0) GTEST_SKIP() << "the scalar reference needs no workspace";
  call.context.workspace_bytes = bytes - 1;
  EXPECT_TRUE(is_refused("workspace", std::to_string(bytes) + " bytes", std::to_string(bytes - 1)));
  call.context.workspace = nullptr;
  EXPECT_TRUE(is_refused("workspace", std::to_string(bytes) + " bytes", "0"));
}

TEST_F(MatmulChecks, WorkspaceMayHaveAnyAlignment) {
  const Problem problem{.a = call.x, .w = call.weights, .packs = false, .bias = call.bias};
  for (const int offset : {0, 1, 64, 127}) {
    call.context.workspace = call.workspace.data() + offset;
    call.context.workspace_bytes = matmul_workspace_bytes(call.args);
    call.run();
    EXPECT_TRUE(problem.is_solved_by(call.out));
    EXPECT_EQ(call.workspace.data()[offset + call.context.workspace_bytes], GuardedBuffer::kUnwritten);
  }
}

TEST_F(MatmulChecks, UnknownInstructionSetWritesNothing) {
  const ScopedIsa isa("sse9");
  const auto before = call.outputs();
  EXPECT_TRUE(refuses([&] { call.run(); }, "OCTAD_CPU_ISA", "scalar", "sse9"));
  EXPECT_EQ(call.outputs(), before);
}

TEST_F(MatmulChecks, ExplainingNeedsNoData) {
  call.floats().data = call.w().codes.data = call.w().scales.data = call.args.out.data = nullptr;
  EXPECT_TRUE(explain_matmul(call.args).starts_with(kernel_family({}) + " "));
  call.floats().shape[0] = call.args.out.shape[0] = 0;
  EXPECT_TRUE(explain_matmul(call.args).starts_with("none: "));
  EXPECT_EQ(matmul_workspace_bytes(call.args), 0U);
}

TEST_F(QuantizedAndPackedChecks, EachArgument) {
  EXPECT_NO_THROW(call.run());
  expect_format_is_checked("a", call.a().format);
  expect_parts_are_checked("a", call.a());
  expect_device_is_checked("a.codes", call.a().codes);
  expect_packed_is_checked("w", std::get<PackedWeights>(call.args.w));
  call.args.activations = Format::parse("e4m3:1x128");
  EXPECT_TRUE(is_refused("activations", "none, since a is quantized", "e4m3:1x128"));
  call.args.out.data = call.packed.weights.data;
  EXPECT_TRUE(is_refused("out", "memory of its own", "overlaps w"));
}

TEST_F(QuantizedAndPackedChecks, BothSidesHaveOneElement) {
  call.a().format.element = Element::kE4M3Fnuz;
  call.a().codes.dtype = DType::kE4M3Fnuz;
  EXPECT_TRUE(is_refused("a", "e4m3, as the weights have", "e4m3fnuz:1x128"));
}

TEST_F(QuantizedAndPackedChecks, EachMatrixOfABatchHasItsOwnBlocks) {
  call.a() = {TensorView::contiguous(call.quantized_x.codes.data, DType::kE4M3, {2, 1, 200}),
              TensorView::contiguous(call.quantized_x.scales.data, DType::kFloat32, {2, 1, 2}),
              Format::parse("e4m3:128x128")};
  call.args.out = TensorView::contiguous(call.out.data, DType::kFloat32, {2, 1, 130});
  call.run();
  EXPECT_TRUE((Problem{.a = call.quantized_x, .w = call.weights, .bias = call.bias}.is_solved_by(call.out)));
}

}  // namespace
}  // namespace octad::test

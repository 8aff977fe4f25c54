// The GPU's quantizer against the reference, through the public API.
#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include "ops/quirks.h"
#include "support/random.h"
#include "support/twin.h"

namespace octad::test {
namespace {

using enum DType;
using GpuQuantize = OnGpu;

enum class Before : uint8_t { kNothing, kSiluMul, kNorm, kNormWithResidual };
constexpr Before kEverythingBefore[] = {Before::kNothing, Before::kSiluMul, Before::kNorm, Before::kNormWithResidual};

enum class Scales : uint8_t { kDynamic, kStatic, kOneStatic, kFloors, kRunningMaximum };

// One for each way of dividing the work, in matrices of some hundred rows and columns.
constexpr const char* kBlocks[] = {"e4m3:1x128",   "int8:1x128", "mxfp8",        "e4m3fnuz:1x16",
                                   "int8:1x7",     "e4m3:1x96",  "e4m3:row",     "int8:tensor",
                                   "e4m3:128x128", "int8:3x20",  "e4m3:256x256", "e4m3fnuz:1x256"};

struct Case {
  Extents shape;
  QuantizedTwin::Form form;
  DType input = kBFloat16;
  Spacing spacing = Spacing::kDense;
  Before before = Before::kNothing;
  Scales scales = Scales::kDynamic;
  std::vector<int> row_counts{};
  ops::QuantizeVariant rule{};
  /// Random, unless it is set.
  std::function<float(int64_t)> value{};
};

class Call {
 public:
  explicit Call(const Case& c) : out(c.shape, c.form), case_(c) {
    Extents shape = c.shape;
    if (c.before == Before::kSiluMul) shape.back() *= 2;
    Random random;
    // Magnitudes change along the matrix, so that blocks have different scales.
    const auto value = [&](int64_t i) { return random.value() * (0.25f + static_cast<float>(i / 37 % 29) / 16); };
    x = Twin(c.input, shape, c.spacing).fill(c.value ? c.value : value);
    if (c.before == Before::kNormWithResidual) residual_ = Twin(c.input, shape, c.spacing).fill(value);
    if (c.before >= Before::kNorm) {
      weight_ = Twin(c.spacing == Spacing::kAlignedGaps ? kFloat32 : c.input, {shape.back()}, c.spacing).fill(value);
    }
    const auto scale = [&](int64_t /*index*/) { return (std::abs(random.value()) + 0.1f) / 40; };
    if (c.scales == Scales::kRunningMaximum) {
      given_ = out.scales.fill(scale);
    } else if (c.scales != Scales::kDynamic) {
      given_ = Twin(kFloat32, c.scales == Scales::kOneStatic ? Extents{1} : out.grid, c.spacing).fill(scale);
    }
    if (!c.row_counts.empty()) counts_ = Twin::of_integers(c.input == kFloat16 ? kInt64 : kInt32, c.row_counts);
  }

  void run(Device device, void* stream = nullptr) {
    ops::QuantizeVariant options = case_.rule;
    if (case_.before == Before::kSiluMul) options.producer = SiluMul{};
    if (case_.before == Before::kNorm) options.producer = RmsNorm{weight_.on(device), 0};
    if (case_.before == Before::kNormWithResidual) {
      options.producer = RmsNorm{weight_.on(device), 0.5f, residual_.on(device)};
    }
    if (case_.scales != Scales::kDynamic) {
      (case_.scales <= Scales::kOneStatic ? options.scale : options.scale_floor) = given_.on(device);
    }
    if (!case_.row_counts.empty()) options.row_counts = counts_.on(device);
    const size_t bytes = quantize_workspace_bytes(x.on(device), out.on(device), options);
    if (bytes > workspace_bytes_) {
      workspace_ = Twin(kUInt8, {static_cast<int64_t>(bytes)});
      workspace_bytes_ = bytes;
    }
    quantize(x.on(device), out.on(device), {stream, workspace_.on(device).data, bytes}, options);
  }

  void expect_agreement() const {
    const bool is_exact = case_.before == Before::kNothing;
    // A block's largest value may be rounded the other way.
    const double tolerance = case_.input == kFloat32 ? 0x1p-18 : case_.input == kFloat16 ? 0x1p-9 : 0x1p-6;
    EXPECT_TRUE(is_exact ? out.codes.is_same() : out.codes.has_close_codes());
    EXPECT_TRUE(out.scales.is_close(is_exact ? 0 : tolerance));
    if (case_.before == Before::kNormWithResidual) {
      EXPECT_TRUE(residual_.is_same());
    }
  }

  Twin x;
  QuantizedTwin out;

 private:
  Case case_;
  Twin residual_;
  Twin weight_;
  Twin given_;
  Twin counts_;
  Twin workspace_;
  size_t workspace_bytes_ = 0;
};

void check(const Case& c) {
  SCOPED_TRACE(testing::Message() << c.form.format << " of " << name(c.input) << testing::PrintToString(c.shape)
                                  << ", spacing " << static_cast<int>(c.spacing) << ", layout "
                                  << static_cast<int>(c.form.layout) << ", producer " << static_cast<int>(c.before)
                                  << ", scales " << static_cast<int>(c.scales));
  Call call(c);
  on_both([&](Device device) { call.run(device); });
  call.expect_agreement();
}

// Small enough for racecheck.
TEST_F(GpuQuantize, EveryKernelOnce) {
  for (const Before before : {Before::kNothing, Before::kSiluMul, Before::kNormWithResidual}) {
    for (const char* format : {"e4m3:1x128", "int8:row", "mxfp8", "e4m3:tensor", "e4m3:128x128", "int8:1x1000"}) {
      check({.shape = {3, 2176}, .form = {format}, .before = before});
    }
    check({.shape = {3, 2176}, .form = {"mxfp8", ScaleLayout::kSwizzled}, .before = before, .row_counts = {3}});
    check({.shape = {17, 2176}, .form = {"e4m3:tensor"}, .input = kFloat32, .before = before});
    check({.shape = {1, 32776}, .form = {"e4m3:row"}, .before = before});
  }
}

TEST_F(GpuQuantize, EveryBlockTypeAndStride) {
  for (const char* format : kBlocks) {
    for (const DType input : kFloatDTypes) {
      for (const Spacing spacing : kSpacings) {
        const int64_t cols = spacing == Spacing::kDense ? 384 : spacing == Spacing::kTransposed ? 263 : 264;
        check({{spacing == Spacing::kDense ? 259 : 19, cols},
               {.format = format, .code_spacing = spacing, .scale_spacing = spacing},
               input,
               spacing});
      }
    }
    check({.shape = {9, 256}, .form = {.format = format, .code_spacing = Spacing::kOddGaps}});
    check({.shape = {9, 256}, .form = {.format = format, .scale_spacing = Spacing::kTransposed}});
  }
}

TEST_F(GpuQuantize, EveryWidthOfRow) {
  for (const int64_t cols : {1, 7, 8, 16, 24, 64, 129, 512, 520, 1024, 1032, 7168, 8200, 32768, 32769, 70000}) {
    for (const char* format : {"int8:row", "e4m3:tensor", "e4m3:1x128"}) {
      for (const Before before : kEverythingBefore) {
        check({.shape = {cols < 1000 ? 70 : 2, cols}, .form = {format}, .before = before});
      }
    }
  }
}

TEST_F(GpuQuantize, UnusualBlocks) {
  for (const char* format : {"e4m3:1x1", "e4m3:5x1", "int8:1x8", "e4m3:1x64", "e4m3:1x512", "e4m3:1x1000", "e4m3:2x8",
                             "int8:64x64", "e4m3:1000x8", "e4m3:7x1001", "e4m3:1048576x1048576"}) {
    for (const Before before : {Before::kNothing, Before::kNormWithResidual}) {
      check({.shape = {67, 1064}, .form = {format}, .before = before});
    }
  }
  for (const char* format : {"e4m3:1x40000", "int8:2x40001"}) check({{3, 81000}, {format}});
}

TEST_F(GpuQuantize, ProducersBeforeEveryBlock) {
  Random random;
  for (const char* format : kBlocks) {
    for (const Before before : {Before::kSiluMul, Before::kNorm, Before::kNormWithResidual}) {
      for (const DType input : kFloatDTypes) {
        check({{19, 1160}, {format}, input, Spacing::kDense, before});
        check({{19, 100 + 4 * random.below(50)}, {format}, input, random.pick(kSpacings), before});
      }
    }
  }
}

TEST_F(GpuQuantize, GivenScales) {
  for (const char* format : kBlocks) {
    for (const Scales scales : {Scales::kStatic, Scales::kOneStatic, Scales::kFloors, Scales::kRunningMaximum}) {
      check({.shape = {2, 131, 264}, .form = {format}, .scales = scales});
      check({{5, 300}, {format}, kFloat32, Spacing::kTransposed, Before::kNormWithResidual, scales});
    }
  }
  for (const Scales scales : {Scales::kStatic, Scales::kRunningMaximum}) {
    for (const char* format : {"e4m3:row", "e4m3:tensor"})
      check({.shape = {3, 33000}, .form = {format}, .scales = scales});
  }
}

TEST_F(GpuQuantize, ScaleTypesAndLayouts) {
  for (const Before before : {Before::kNothing, Before::kNorm}) {
    const auto check_form = [&](const Extents& shape, const QuantizedTwin::Form& form) {
      check({.shape = shape, .form = form, .before = before});
      check({.shape = shape, .form = form, .before = before, .scales = Scales::kStatic});
    };
    for (const char* format : {"mxfp8", "e4m3:1x128:e8m0", "int8:1x50:e8m0", "e4m3:32x32:e8m0"}) {
      check_form({2, 130, 288}, {format, ScaleLayout::kStrided, kUInt8});
      check_form({2, 130, 288},
                 {.format = format, .layout = ScaleLayout::kPacked, .scale_spacing = Spacing::kTransposed});
      check_form({2, 130, 288}, {format, ScaleLayout::kSwizzled});
      check_form({1, 288}, {format, ScaleLayout::kSwizzled});
    }
    check_form({300, 512}, {"e4m3:256x256:e8m0", ScaleLayout::kSwizzled});
    for (const char* format : {"e4m3:1x128", "int8:row", "e4m3:1x50"}) {
      check_form({41, 384}, {format, ScaleLayout::kPerExpert});
      for (const DType stored : {kFloat16, kBFloat16}) check_form({9, 384}, {format, ScaleLayout::kStrided, stored});
    }
  }
}

TEST_F(GpuQuantize, DeadRowsAreNeitherReadNorWritten) {
  constexpr int kRows = 150;
  constexpr int kCols = 256;
  const std::vector<int> counts{0, 1, 131, kRows + 9, -3};
  Random random;
  for (const Before before : kEverythingBefore) {
    const int64_t width = before == Before::kSiluMul ? 2 * kCols : kCols;
    const auto value = [&](int64_t i) { return i / width % kRows < counts[i / width / kRows] ? random.value() : NAN; };
    const auto check_form = [&](const QuantizedTwin::Form& form) {
      check({.shape = {5, kRows, kCols}, .form = form, .before = before, .row_counts = counts, .value = value});
    };
    for (const char* format : {"e4m3:1x128", "int8:1x7", "int8:row", "e4m3:tensor", "e4m3:128x128", "e4m3:140x256"}) {
      check_form({format});
    }
    check_form({.format = "e4m3:tensor", .shares_scale = true});
  }
  check({.shape = {2, 4, 64}, .form = {.format = "e4m3:tensor", .shares_scale = true}, .row_counts = {0, 0}});
  check({.shape = {3, 33000}, .form = {"e4m3:row"}, .input = kFloat16, .row_counts = {2}});
}

TEST_F(GpuQuantize, MatricesWithTheirOwnScalesOrOne) {
  for (const Spacing spacing : kSpacings) {
    for (const bool shares : {false, true}) {
      const QuantizedTwin::Form form{.format = "e4m3:tensor", .shares_scale = shares};
      check({{3, 70, 520}, form, kFloat16, spacing});
      check({{3, 1, 24}, form, kFloat16, spacing, Before::kNorm, Scales::kRunningMaximum});
    }
    check({{2, 3, 5, 256}, {"e4m3:1x128"}, kBFloat16, spacing});
  }
  // More blocks of threads than have a word each.
  check({{1100, 1032}, {"e4m3:tensor"}});
}

TEST_F(GpuQuantize, BlocksWithoutElementsCountAsZeros) {
  for (const Scales scales : {Scales::kDynamic, Scales::kStatic, Scales::kFloors}) {
    for (const Extents& shape : {Extents{0, 256}, {40, 0}, {0, 3, 8}, {2, 0, 8}}) {
      for (const char* format : {"e4m3:tensor", "int8:row", "e4m3:1x128"}) {
        check({.shape = shape, .form = {format}, .scales = scales});
      }
      check({.shape = shape, .form = {.format = "e4m3:tensor", .shares_scale = true}, .scales = scales});
    }
  }
  check({.shape = {2, 5, 0}, .form = {"e4m3:row"}, .row_counts = {2, 4}});
}

TEST_F(GpuQuantize, SpecialValuesUnderEveryRule) {
  Random random;
  // A kind of block to each row: zeros, subnormals, huge values, and one NaN or infinity among others.
  const auto value = [&](int64_t i) {
    const float kinds[] = {0, -0.0f, 1e-40f, 1e-37f, 1e-7f, 4e37f, 1};
    const float intruders[] = {NAN, -NAN, INFINITY, -INFINITY};
    const int64_t row = i / 256;
    if (row >= 7 && i % 256 == 17 * row) return intruders[row - 7];
    return kinds[std::min<int64_t>(row, 6)] * random.value();
  };
  for (const std::string element : {"e4m3", "e4m3fnuz", "int8"}) {
    for (const char* block : {":1x128", ":row", ":2x64", ":1x32:e8m0"}) {
      for (const DType input : kFloatDTypes) {
        const std::string format = element + block;
        for (const ops::QuantizeVariant& rule : {ops::QuantizeVariant{},
                                                 {.amax_floor = 0},
                                                 {.amax_floor = 0.5f, .amax_cap = 2},
                                                 {.truncates = element == "int8", .skips_non_finite = true}}) {
          check({.shape = {11, 256}, .form = {format.c_str()}, .input = input, .rule = rule, .value = value});
        }
      }
    }
  }
}

// Under a scale of 1, these hold every tie and the neighbours of each.
TEST_F(GpuQuantize, EveryFloat16GetsItsCode) {
  for (const std::string element : {"e4m3", "e4m3fnuz", "int8"}) {
    const std::string format = element + ":1x128";
    const float largest = element == "e4m3" ? 448 : element == "int8" ? 127 : 224;
    for (const bool truncates : {false, element == "int8"}) {
      check({.shape = {256, 256},
             .form = {format.c_str()},
             .input = kFloat16,
             .rule = {.amax_floor = largest, .amax_cap = largest, .truncates = truncates, .skips_non_finite = true},
             .value = [](int64_t i) { return float16_to_float(static_cast<uint16_t>(i)); }});
    }
  }
}

TEST_F(GpuQuantize, BitsOfARowDependOnNeitherOtherRowsNorStrides) {
  const auto value = [](int64_t i) { return std::sin(static_cast<float>(i)); };
  for (const int64_t cols : {128, 7168, 40000}) {
    for (const DType input : {kBFloat16, kFloat32}) {
      for (const Before before : {Before::kSiluMul, Before::kNorm}) {
        const auto first_row = [&](int64_t rows, Spacing spacing) {
          Case c{{rows, cols}, {"int8:1x128"}, input, spacing, before};
          c.value = value;
          Call call(c);
          call.run(kFirstGpu);
          std::vector<uint32_t> bits = call.out.codes.gpu_bits();
          const std::vector<uint32_t> scales = call.out.scales.gpu_bits();
          bits.resize(cols);
          bits.insert(bits.end(), scales.begin(), scales.begin() + ceil_div(cols, 128));
          return bits;
        };
        const std::vector<uint32_t> alone = first_row(1, Spacing::kDense);
        EXPECT_EQ(first_row(9, Spacing::kDense), alone);
        EXPECT_EQ(first_row(3, Spacing::kOddGaps), alone);
      }
    }
  }
}

TEST_F(GpuQuantize, ReplaysOfAGraphKeepNoState) {
  cudaStream_t stream = nullptr;
  cuda::check(cudaStreamCreate(&stream), "create a stream");
  for (const char* format : {"e4m3:tensor", "e4m3:256x256"}) {
    Call call({{300, 512}, {format}});
    call.run(kFirstGpu, stream);
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t runnable = nullptr;
    cuda::check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), "capture");
    call.run(kFirstGpu, stream);
    cuda::check(cudaStreamEndCapture(stream, &graph), "capture");
    cuda::check(cudaGraphInstantiate(&runnable, graph, 0), "instantiate");
    Random random;
    for (const float size : {100.0f, 0.01f}) {
      call.x.fill([&](int64_t /*index*/) { return size * random.value(); });
      on_both([&](Device device) {
        device == kHost ? call.run(device) : cuda::check(cudaGraphLaunch(runnable, stream), "replay");
      });
      call.expect_agreement();
    }
    cudaGraphExecDestroy(runnable);
    cudaGraphDestroy(graph);
  }
  cudaStreamDestroy(stream);
}

// Zeros but for the last rows, which must come out as they do alone.
TEST_F(GpuQuantize, BeyondTwoToThe31Elements) {
  constexpr int64_t kRows = 126'976;
  constexpr int64_t kCols = 17'408;
  constexpr int64_t kLastRows = 128;
  size_t available = 0;
  size_t total = 0;
  cuda::check(cudaMemGetInfo(&available, &total), "find the free memory");
  if (available < 6 * kRows * kCols) GTEST_SKIP() << "the GPU has too little memory";
  const auto x = allocate(4 * kRows * kCols);
  const auto codes = allocate(kRows * kCols);
  const auto scales = allocate(kRows * kCols / 32);
  const auto workspace = allocate(4096);
  for (const Before before : {Before::kNothing, Before::kSiluMul}) {
    const int64_t width = before == Before::kSiluMul ? 2 * kCols : kCols;
    Call alone({.shape = {kLastRows, kCols}, .form = {"e4m3:1x128"}, .before = before});
    const auto* last_codes = static_cast<uint8_t*>(codes.get()) + (kRows - kLastRows) * kCols;
    cuda::check(cudaMemset(x.get(), 0, 2 * kRows * width), "fill");
    cuda::check(cudaMemcpy(static_cast<uint16_t*>(x.get()) + (kRows - kLastRows) * width, alone.x.on(kFirstGpu).data,
                           2 * kLastRows * width, cudaMemcpyDeviceToDevice),
                "copy");
    for (const char* spelling : {"e4m3:1x128", "e4m3:row", "e4m3:tensor", "e4m3:128x128"}) {
      const Format format = Format::parse(spelling);
      const auto codes_of_last = [&](int64_t rows, const void* input, const void* output) {
        poison(codes.get(), kRows * kCols);
        quantize(TensorView::contiguous(input, kBFloat16, {rows, width}, kFirstGpu),
                 {TensorView::contiguous(output, kE4M3, {rows, kCols}, kFirstGpu),
                  TensorView::contiguous(scales.get(), kFloat32, {format.row_blocks(rows), format.col_blocks(kCols)},
                                         kFirstGpu),
                  format},
                 {nullptr, workspace.get(), 4096},
                 before == Before::kSiluMul ? ops::QuantizeVariant{SiluMul{}} : ops::QuantizeVariant{});
        std::vector<uint8_t> bytes(kLastRows * kCols);
        cuda::check(cudaMemcpy(bytes.data(), last_codes, bytes.size(), cudaMemcpyDeviceToHost), "download");
        return bytes;
      };
      EXPECT_TRUE(codes_of_last(kRows, x.get(), codes.get()) ==
                  codes_of_last(kLastRows, alone.x.on(kFirstGpu).data, last_codes))
          << spelling;
    }
  }
}

}  // namespace
}  // namespace octad::test

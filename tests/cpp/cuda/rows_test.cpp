// The GPU's dequantize, convert, rms_norm and rotary against the reference, through the public API.
#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "support/random.h"
#include "support/twin.h"

namespace octad::test {
namespace {

using enum DType;
using enum ScaleLayout;
using Form = QuantizedTwin::Form;

class GpuRows : public OnGpu {
 protected:
  Twin floats(DType dtype, const Extents& shape, Spacing spacing) {
    return Twin(dtype, shape, spacing).fill([&](int64_t /*index*/) { return random.value(); });
  }

  /// Every code, the NaNs too.
  QuantizedTwin quantized(const Extents& shape, const Form& form) {
    QuantizedTwin q(shape, form);
    q.codes.fill([&](int64_t /*index*/) { return static_cast<float>(random.below(256)); });
    const DType stored = q.scales.on(kHost).dtype;
    q.scales.fill([&](int64_t /*index*/) {
      if (stored == kInt32) return static_cast<float>(0x7c7d7e00 - 0x01020300 * random.below(8));
      return stored == kUInt8 ? static_cast<float>(120 + random.below(12)) : random.value();
    });
    return q;
  }

  Random random;
};

TEST_F(GpuRows, DequantizeEveryForm) {
  for (Form form : {Form{"e4m3:1x128"},
                    {"e4m3fnuz:128x128"},
                    {"int8:row", kStrided, kFloat16},
                    {"int8:3x5", kStrided, kBFloat16},
                    {"e4m3:1x1"},
                    {"mxfp8", kStrided, kUInt8},
                    {"mxfp8", kPacked},
                    {"mxfp8", kSwizzled},
                    {"e4m3:1x64", kPerExpert},
                    {"e4m3:tensor"},
                    {.format = "int8:tensor", .shares_scale = true}}) {
    for (const Spacing spacing : kSpacings) {
      SCOPED_TRACE(testing::Message() << form.format << ", spacing " << static_cast<int>(spacing));
      form.code_spacing = spacing;
      if (form.layout <= kPacked) form.scale_spacing = spacing;
      Extents shape{131, spacing == Spacing::kTransposed ? 261 : 264};
      if (form.layout != kPerExpert) shape.insert(shape.begin(), 2);
      const QuantizedTwin q = quantized(shape, form);
      const Twin out(random.pick(kFloatDTypes), shape, spacing);
      on_both([&](Device device) { dequantize(q.on(device), out.on(device)); });
      EXPECT_TRUE(out.is_same());
    }
  }
}

TEST_F(GpuRows, ConvertBetweenForms) {
  const Form pairs[][2] = {
      {{"e4m3:128x128"}, {"e4m3:1x32"}},
      {{"e4m3:1x128"}, {"e4m3fnuz:1x128"}},
      {{"int8:tensor", kStrided, kFloat16}, {"int8:row"}},
      {{"mxfp8", kStrided, kUInt8}, {"mxfp8", kSwizzled}},
      {{"mxfp8", kSwizzled}, {"mxfp8", kPacked}},
      {{"mxfp8", kPacked}, {"e4m3fnuz:1x16"}},
      {{"e4m3:1x128"}, {"e4m3:1x128", kPerExpert}},
      {{"e4m3:1x128", kPerExpert}, {.format = "e4m3:1x128", .scale_spacing = Spacing::kTransposed}},
      {{.format = "e4m3:tensor", .shares_scale = true}, {"e4m3:tensor"}}};
  for (const auto& [from, to] : pairs) {
    for (const Spacing spacing : kSpacings) {
      SCOPED_TRACE(testing::Message() << from.format << " to " << to.format << ", spacing "
                                      << static_cast<int>(spacing));
      Extents shape{131, spacing == Spacing::kTransposed ? 261 : 264};
      if (from.layout != kPerExpert && to.layout != kPerExpert) shape.insert(shape.begin(), 2);
      const QuantizedTwin q = quantized(shape, from);
      Form spaced = to;
      spaced.code_spacing = spacing;
      const QuantizedTwin out(shape, spaced);
      const bool is_in_place = spacing == Spacing::kAlignedGaps;
      on_both([&](Device device) {
        QuantizedView view = out.on(device);
        if (is_in_place) {
          view.codes.data = q.codes.on(device).data;
          view.codes.strides = q.codes.on(device).strides;
        }
        convert(q.on(device), view);
      });
      EXPECT_TRUE(out.scales.is_same());
      EXPECT_TRUE(out.codes.is_same());
      EXPECT_TRUE(q.codes.is_same());
    }
  }
}

TEST_F(GpuRows, RmsNormAtEveryWidth) {
  for (const int64_t cols : {1, 8, 100, 128, 1032, 7168, 32768, 33001, 40000}) {
    for (const DType dtype : kFloatDTypes) {
      for (const Spacing spacing : {Spacing::kDense, random.pick(kSpacings)}) {
        SCOPED_TRACE(testing::Message() << cols << " of " << name(dtype) << ", spacing " << static_cast<int>(spacing));
        const Extents shape{2, cols < 1000 ? 35 : 1, cols};
        const Twin x = floats(dtype, shape, spacing);
        const Twin residual = floats(dtype, shape, spacing);
        const Twin weight = floats(spacing == Spacing::kDense ? dtype : random.pick(kFloatDTypes), {cols}, spacing);
        const Twin out = random.below(2) == 0 ? x : Twin(dtype, shape, spacing);
        const bool has_residual = random.below(2) == 0;
        on_both([&](Device device) {
          RmsNorm norm{weight.on(device), 0.25f};
          if (has_residual) norm.residual = residual.on(device);
          rms_norm(x.on(device), norm, out.on(device));
        });
        // One step of the 16-bit types.
        EXPECT_TRUE(out.is_close(dtype == kFloat32 ? 0x1p-20 : dtype == kFloat16 ? 0x1.01p-10 : 0x1.01p-7));
        EXPECT_TRUE(residual.is_same());
      }
    }
  }
}

TEST_F(GpuRows, RotaryInBothPairings) {
  const Twin positions = Twin::of_integers(kInt64, {0, 9, 3, 10, -1, 5});
  const Twin offsets = Twin::of_integers(kInt32, {1, 0, -2, -1, 0, 5});
  for (const Pairing pairing : {Pairing::kHalves, Pairing::kNeighbours}) {
    for (const int64_t turned : {2, 24, 64, 70, 128, 576}) {
      for (const Spacing spacing : kSpacings) {
        SCOPED_TRACE(testing::Message() << turned << " turned, spacing " << static_cast<int>(spacing));
        const DType dtype = random.pick(kFloatDTypes);
        const int64_t size = turned + 8 * random.below(2);
        const Twin query = floats(dtype, {6, 37, size}, spacing);
        const Twin key = floats(dtype, {6, 3, size}, spacing);
        const Twin table = floats(random.pick(kFloatDTypes), {10, turned}, spacing);
        const int extras = random.below(4);
        on_both([&](Device device) {
          RotaryArgs args{positions.on(device), query.on(device), {}, table.on(device), pairing};
          if (extras % 2 == 0) args.key = key.on(device);
          if (extras / 2 == 0) args.offsets = offsets.on(device);
          rotary(args);
        });
        EXPECT_TRUE(query.is_same());
        EXPECT_TRUE(key.is_same());
      }
    }
  }
}

}  // namespace
}  // namespace octad::test

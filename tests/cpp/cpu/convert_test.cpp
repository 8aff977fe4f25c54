// `dequantize` and `convert` give the reference's bits on every instruction set.
#include <gtest/gtest.h>

#include <cmath>

#include "support/quantizing.h"
#include "support/settings.h"

namespace octad::test {
namespace {

using Dequantize = EveryIsa;
OCTAD_TEST_EVERY_ISA(Dequantize);
using Convert = EveryIsa;
OCTAD_TEST_EVERY_ISA(Convert);

void fill_with_every_code(const Batch& codes) {
  for (int64_t row = 0; row < codes.rows; ++row) {
    for (int64_t col = 0; col < codes.cols; ++col) *codes.at<uint8_t>(row, col) = static_cast<uint8_t>(row * 7 + col);
  }
}

// Its scales differ from block to block.
Coded random_coded(Random& random, const Form& form, Extents extents) {
  Coded q = Quantizing{Batch(random, DType::kFloat32, extents), form}.run().out;
  fill_with_every_code(q.codes);
  return q;
}

testing::AssertionResult dequantizes_as_reference(const Coded& q, DType dtype, Layout layout = Layout::kContiguous) {
  const Batch got(dtype, q.codes.extents, layout);
  dequantize(q.view(), got.view());
  const ScopedIsa reference("scalar");
  const Batch expected(dtype, q.codes.extents);
  dequantize(q.view(), expected.view());
  return are_same(got, expected) << " from " << q.describe() << " to " << name(dtype) << ", " << name(layout);
}

testing::AssertionResult converts_as_reference(const Coded& q, const Form& form) {
  const Coded got(form, q.codes.extents);
  convert(q.view(), got.view());
  const ScopedIsa reference("scalar");
  const Coded expected(form, q.codes.extents);
  convert(q.view(), expected.view());
  return are_same(got, expected) << " from " << q.describe();
}

TEST_P(Dequantize, RandomForms) {
  for (uint32_t seed = 0; seed < 200; ++seed) {
    Random random(seed);
    const Extents extents = random_extents(random);
    const Coded q = random_coded(random, random_form(random, random_format(random), extents), extents);
    const DType dtype = random.pick(kFloatDTypes);
    EXPECT_TRUE(dequantizes_as_reference(q, dtype, random.pick(kLayouts))) << "seed " << seed;
  }
}

TEST_P(Dequantize, EveryCodeUnderEveryKindOfScale) {
  // Ties of both 16-bit types, their subnormals and their overflow.
  constexpr float kScales[] = {1,     0.75f,   -3,     0,      1 + 0x1p-8f, 1 + 0x3p-8f, 1 + 0x1p-11f, 1 + 0x3p-11f,
                               1e-6f, 146.25f, 1e-38f, 1e-42f, 1e36f,       INFINITY,    NAN};
  for (const char* format : {"e4m3:row", "e4m3fnuz:row", "int8:row"}) {
    const Coded q({format}, {std::size(kScales), 256});
    fill_with_every_code(q.codes);
    for (int row = 0; row < q.scales.rows; ++row) q.scales.store(row, 0, kScales[row]);
    for (const DType dtype : kFloatDTypes) EXPECT_TRUE(dequantizes_as_reference(q, dtype));
  }
}

TEST_P(Dequantize, WideRowsOnAnyNumberOfThreads) {
  Random random;
  int threads = 0;
  for (const char* format : {"e4m3:1x128", "int8:row", "e4m3:2x9000", "int8:1x100"}) {
    const ScopedThreads limit(++threads);
    EXPECT_TRUE(dequantizes_as_reference(random_coded(random, {format}, {3, 20'001}), DType::kBFloat16));
  }
}

TEST_P(Dequantize, OffsetsBeyond32Bits) {
  Random random;
  const Coded q = random_coded(random, {.format = "e4m3:1x128", .codes_order = Layout::kFarRows}, {5, 200});
  EXPECT_TRUE(dequantizes_as_reference(q, DType::kBFloat16, Layout::kFarRows));
}

TEST_P(Convert, RandomForms) {
  for (uint32_t seed = 0; seed < 150; ++seed) {
    Random random(seed);
    const Extents extents = random_extents(random);
    const Coded q = random_coded(random, random_form(random, random_format(random), extents), extents);
    Format format = q.view().format;
    if (format.element == Element::kE4M3 && random.below(3) != 0) format.element = Element::kE4M3Fnuz;
    if (random.below(2) == 0) format.block_rows = 1;
    if (format.block_rows == 1 && format.block_cols % 4 == 0) format.block_cols /= 4;
    if (random.below(3) == 0) format.scale = ScaleType::kFloat;
    Form form = random_form(random, format.str(), extents);
    if (format.scale == ScaleType::kFloat) form.scale_dtype = DType::kFloat32;
    form.shares_scales = form.shares_scales && q.form.shares_scales;
    EXPECT_TRUE(converts_as_reference(q, form)) << "seed " << seed;
  }
}

TEST_P(Convert, RecodesInPlaceOnSeveralThreads) {
  Random random;
  const ScopedThreads limit(3);
  const Coded q = random_coded(random, {"e4m3:1x128"}, {30, 9001});
  const Batch before(DType::kFloat32, q.codes.extents);
  dequantize(q.view(), before.view());
  const Coded fnuz({"e4m3fnuz:1x128"}, q.codes.extents);
  QuantizedView out = fnuz.view();
  out.codes.data = q.codes.data;
  convert(q.view(), out);
  const Batch after(DType::kFloat32, q.codes.extents);
  dequantize(out, after.view());
  EXPECT_TRUE(are_close(after, before, 0, 0.01));  // Only the negative zeros differ.
}

}  // namespace
}  // namespace octad::test

// The argument checks of `rms_norm`, alone and ahead of the quantizer.
#include <gtest/gtest.h>

#include <cmath>

#include "support/checked_call.h"
#include "support/random.h"

namespace octad::test {
namespace {

struct Operands {
  [[nodiscard]] auto outputs() const {
    return std::tuple(sums.bits(), result.bits(), quantized.codes.bits(), quantized.scales.bits());
  }

  Tensor input = Random(1).floats(DType::kFloat32, 2, 200);
  Tensor weight = Random(2).floats(DType::kFloat32, 1, 200);
  Tensor sums = Random(3).floats(DType::kFloat32, 2, 200);
  Tensor result{DType::kFloat32, 2, 200};
  Quantized quantized{1, 2, 200};
  TensorView x = input.view();
  RmsNorm norm{.weight = weight.vector_view(), .residual = sums.view()};
};

struct NormCall : Operands {
  static constexpr const char* kOperation = "rms_norm";
  void run() const { rms_norm(x, norm, out); }

  TensorView out = result.view();
};

struct FusedCall : Operands {
  static constexpr const char* kOperation = "rms_norm_quantize";
  void run() const { quantize(x, out, {}, {.producer = norm}); }

  QuantizedView out = quantized.view();
};

template <class Call>
class CheckedNorm : public CheckedCall<Call> {
 protected:
  void expect_norm_is_checked() {
    Call& operands = this->call;
    EXPECT_NO_THROW(operands.run());
    this->expect_view_is_checked("x", operands.x);
    for (const auto& [argument, view] :
         {std::pair("weight", &operands.norm.weight), {"residual", &*operands.norm.residual}}) {
      this->expect_view_is_checked(argument, *view);
      this->expect_device_is_checked(argument, *view);
    }
    this->expect_output_is_checked("residual", *operands.norm.residual);
    operands.norm.weight.shape[0] = 199;
    EXPECT_TRUE(this->is_refused("weight", "shape [200]", "[199]"));
    operands.norm.eps = NAN;
    EXPECT_TRUE(this->is_refused("eps", "a finite number that is not negative", "nan"));
    operands.norm.residual = operands.x;
    EXPECT_TRUE(this->is_refused("residual", "memory of its own", "overlaps x"));
    operands.norm.weight = operands.sums.vector_view();
    EXPECT_TRUE(this->is_refused("residual", "memory of its own", "overlaps weight"));
  }
};

using NormChecks = CheckedNorm<NormCall>;
using FusedNormChecks = CheckedNorm<FusedCall>;

TEST_F(NormChecks, EachArgument) {
  expect_norm_is_checked();
  expect_view_is_checked("out", call.out);
  expect_output_is_checked("out", call.out);
  call.out.dtype = DType::kFloat16;
  EXPECT_TRUE(is_refused("out", "dtype float32", "float16"));
}

TEST_F(NormChecks, TheOutputMayBeTheInputItselfAndNothingElse) {
  call.out = call.sums.view();
  EXPECT_TRUE(is_refused("out", "memory of its own", "overlaps residual"));
  call.out = call.x;
  call.out.strides = {1, 2};
  EXPECT_TRUE(is_refused("out", "memory of its own", "overlaps x"));
  call.out = call.x;
  EXPECT_NO_THROW(call.run());
}

TEST_F(FusedNormChecks, EachArgument) {
  expect_norm_is_checked();
  call.out.codes.data = call.sums.data;
  EXPECT_TRUE(is_refused("out.codes", "memory of its own", "overlaps residual"));
  call.out.scales.data = call.weight.data;
  EXPECT_TRUE(is_refused("out.scales", "memory of its own", "overlaps weight"));
}

}  // namespace
}  // namespace octad::test

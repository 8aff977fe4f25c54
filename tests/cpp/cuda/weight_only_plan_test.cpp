// Forces every legal plan of Hopper's weight-only kernels, and checks it against float64.
#include <gtest/gtest.h>

#include "cuda/sm90/matmul.h"
#include "support/dtypes.h"
#include "support/gpu_weight_only.h"
#include "support/hopper.h"

namespace octad::test {
namespace {

struct Case {
  WeightOnlyCase product;
  int sm_count = 0;
};

class EveryWeightOnlyPlan : public HopperTest<Case> {};

TEST_P(EveryWeightOnlyPlan, IsRightAndWithoutASplitGivesTheSameBits) {
  const GpuWeightOnly operands(GetParam().product);
  for (const bool batch_invariant : {false, true}) {
    check_every_plan(operands, cuda::sm90::problem_of(operands.product(), batch_invariant),
                     [&](const cuda::sm90::Plan& plan) { cuda::sm90::run(operands.product(), plan, {}); });
  }
}

using enum Coding;

// Every decoder with both types, and every type of scales; ragged in M, N and K.
const Case kCases[] = {{{1, 264, 4624, kBF16, kBF16, kUInt4, 128, kFP32, true}},
                       {{15, 131, 1168, kFP16, kFP32, kUInt4, 128, kFP16, false, true}},
                       {{33, 392, 1096, kBF16, kFP16, kUInt4, kWholeExtent, kFP32, true, true}},
                       {{300, 584, 528, kBF16, kBF16, kUInt4, 128, kBF16, true, true}, 2},
                       {{257, 264, 128, kFP16, kFP16, kUInt4, 128, kE8M0}, 2},
                       {{7, 200, 1040, kFP16, kFP16, kUInt4, 32, kFP16, true}},
                       {{130, 264, 584, kBF16, kBF16, kUInt4, 64, kE8M0, true}, 2},
                       {{3, 136, 1040, kBF16, kFP32, kUInt8, kWholeExtent, kFP32, true}},
                       {{40, 264, 528, kFP16, kFP32, kUInt8, 32, kE8M0, true, true}},
                       {{130, 264, 400, kBF16, kBF16, kUInt8, 128, kFP16}, 2},
                       {{16, 136, 1040, kBF16, kFP32, kE4M3, 32, kE8M0}},
                       {{20, 264, 528, kFP16, kFP32, kE4M3, kWholeExtent, kFP32, false, true}},
                       {{130, 264, 400, kBF16, kBF16, kE4M3, 128, kFP32}, 2},
                       {{5, 136, 1040, kBF16, kFP32, kE2M1, 32, kE8M0}},
                       {{130, 264, 400, kFP16, kFP32, kE2M1, 16, DType::kE4M3, false, true}},
                       {{9, 136, 400, kFP16, kFP32, kE4M3, 64, kFP32, false, false, 30}},
                       {{70, 264, 272, kFP16, kFP32, kUInt4, 128, kBF16, true, false, -30}},
                       {{24, 136, 656, kFP16, kFP16, kUInt4, 128, kBF16, true, true}, 1},
                       {{17, 264, 528, kBF16, kBF16, kUInt8, 128, kFP16, true}, 1},
                       {{31, 136, 400, kFP16, kFP32, kUInt8, 128, kFP32, true}},
                       {{2, 264, 1040, kBF16, kFP32, kE4M3, 128, kBF16}},
                       {{8, 136, 400, kFP16, kFP32, kUInt4, 128, kFP32, true, false, 30}},
                       {{4, 136, 400, kBF16, kFP32, kUInt4, 128, kE8M0, true}},
                       {{24, 8, 16, kBF16, kBF16, kE2M1, 16, DType::kE4M3}}};

// Few enough for a race detector.
const Case kSmallCases[] = {{{9, 8, 528, kBF16, kBF16, kUInt4, 128, kFP32, true}, 1},
                            {{130, 8, 528, kFP16, kFP16, kE2M1, 32, kE8M0}, 1}};

INSTANTIATE_TEST_SUITE_P(Formats, EveryWeightOnlyPlan, testing::ValuesIn(kCases), case_name<Case>);
INSTANTIATE_TEST_SUITE_P(Small, EveryWeightOnlyPlan, testing::ValuesIn(kSmallCases), case_name<Case>);

}  // namespace
}  // namespace octad::test

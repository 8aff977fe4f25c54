// Forces every legal Hopper plan, not only the chosen one, and checks it against float64.
#include <gtest/gtest.h>

#include <vector>

#include "cuda/device.h"
#include "cuda/sm90/matmul.h"
#include "cuda/staging.h"
#include "support/gpu_product.h"

namespace octad::test {
namespace {

namespace sm90 = cuda::sm90;

struct Case {
  ProductCase product;
  /// A smaller GPU makes small problems take several tiles a block.
  int sm_count = 0;
};

class EveryPlan : public testing::TestWithParam<Case> {
 protected:
  void SetUp() override {
    if (!has_gpu() || !cuda::uses_sm90(cuda::properties(0))) GTEST_SKIP() << "needs a Hopper GPU";
  }

  static std::vector<sm90::Plan> plans_for(const Product& product) {
    cuda::DeviceProperties device = cuda::properties(0);
    if (GetParam().sm_count != 0) {
      device.sm_count = GetParam().sm_count;
      for (int size = 1; size <= cuda::kMaxClusterBlocks; ++size)
        device.resident_clusters.at(size) = device.sm_count / size;
    }
    return sm90::legal_plans(sm90::problem_of(product, false), device);
  }
};

TEST_P(EveryPlan, IsRightAndWithoutASplitGivesTheSameBits) {
  const ProductCase& c = GetParam().product;
  const GpuProduct operands(c, c.formats.codes == DType::kInt8 ? 0x1p-14 : 0x1p-8);
  const Product& product = operands.product();
  const Mirror& out = operands.out();
  ASSERT_EQ(sm90::obstacle(product), "");
  const auto workspace = allocate(cuda::staging_bytes(product));

  std::vector<uint8_t> unsplit;
  const std::vector<sm90::Plan> plans = plans_for(product);
  ASSERT_FALSE(plans.empty());
  for (const sm90::Plan& plan : plans) {
    SCOPED_TRACE(sm90::describe(plan) + (plan.stages_input ? ", staged" : ""));
    out.poison();
    poison(workspace.get(), cuda::staging_bytes(product));
    sm90::run(product, plan, {.workspace = workspace.get()});
    ASSERT_TRUE(operands.is_solved());
    if (plan.splits > 1 && plan.summing != sm90::Summing::kInt8Throughout) continue;
    if (unsplit.empty()) unsplit = out.host.buffer.bytes();
    ASSERT_TRUE(unsplit == out.host.buffer.bytes());
  }
}

constexpr DType kCodes = DType::kE4M3;
constexpr DType kBF16 = DType::kBFloat16;
constexpr DType kFP16 = DType::kFloat16;
constexpr DType kFP32 = DType::kFloat32;

// Enough terms to go round the rings and through several chunks; ragged in M, N and K.
const Case kDecodeCases[] = {
    {{1, 264, 4624, kBF16, true, kBF16}},           {{7, 131, 2320, kCodes, false, kFP32, {}, true}},
    {{8, 272, 1096, kFP16, true, kFP16, {}, true}}, {{9, 8, 1168, kFP16, false, kBF16}},
    {{16, 392, 2304, kBF16, true, kBF16}},          {{17, 257, 1152, kFP16, true, kFP16, {}, true}},
    {{32, 264, 1040, kBF16, false, kBF16}},         {{3, 40, 8, kBF16, true, kFP32}}};
const Case kTiledCases[] = {{{33, 200, 2304, kBF16, true, kBF16}},
                            {{64, 392, 1040, kCodes, false, kFP16, {}, true}},
                            {{129, 264, 1168, kCodes, true, kBF16, {}, true}},
                            {{257, 203, 1040, kFP32, false, kFP32, {}, true}},
                            {{130, 200, 131, kCodes, true, kBF16, {}, false, Layout::kPaddedRows}},
                            {{65, 136, 260, kBF16, true, kFP16, {}, true, Layout::kTransposed}}};
const Case kPersistentCases[] = {{{600, 584, 528, kCodes, false, kBF16, {}, true}, 4},
                                 {{513, 392, 128, kBF16, true, kFP16}, 2},
                                 {{2400, 200, 512, kBF16, true, kBF16}, 6},
                                 {{1400, 392, 640, kFP16, true, kFP16, {}, true}, 4}};

// The product quantizes the later terms of its first tiles too.
const Case kRollingCases[] = {{{130, 136, 3072, kBF16, true, kBF16}},
                              {{1100, 136, 3200, kFP16, true, kFP16, {}, true}, 2}};

constexpr DType kInt8 = DType::kInt8;
const Case kFormatCases[] = {
    {{1, 264, 2320, kCodes, true, kBF16, {kCodes, kPerRow, kPerRow}, true}},
    {{13, 131, 1168, kBF16, false, kFP32, {kCodes, kPerTensor, kPerTensor}}},
    {{20, 136, 1040, kBF16, true, kFP16, {kCodes, kGroups, kPerRow}, true}},
    {{130, 200, 528, kCodes, false, kBF16, {kCodes, kPerRow, kPerRow}, true}},
    {{300, 392, 400, kCodes, true, kFP16, {kCodes, kPerTensor, kSquares}}, 2},
    {{300, 392, 400, kBF16, true, kBF16, {kCodes, kGroups, kPerRow}}, 2},
    {{7, 131, 2320, kCodes, false, kFP32, {kInt8, kPerRow, kPerRow}, true}},
    {{32, 264, 1040, kFP16, true, kFP16, {kInt8, kPerTensor, kPerRow}}},
    {{129, 203, 1040, kCodes, true, kFP32, {kInt8, kPerRow, kPerTensor}, true}},
    {{520, 392, 656, kBF16, true, kBF16, {kInt8, kPerRow, kPerRow}, true}, 4},
    {{260, 392, 128, kCodes, false, kBF16, {kInt8, kPerRow, kPerRow}}, 2},
    {{2, 24, 65600, kCodes, true, kFP32, {kInt8, kPerRow, kPerRow}}},
    {{16, 264, 1168, kBF16, true, kBF16, {kInt8, kGroups, kSquares}, true}},
    {{300, 392, 528, kCodes, false, kBF16, {kInt8, kGroups, kSquares}}, 4},
    {{3, 200, 1040, kBF16, true, kFP32, {kCodes, {1, 64}, {64, 64}}, true}},
    {{260, 264, 432, kCodes, false, kBF16, {kCodes, {1, 32}, {1, 32}}}, 2},
    {{70, 136, 784, kCodes, true, kFP16, {kCodes, {4, 256}, kGroups}, false, Layout::kTransposed}},
    {{260, 136, 528, kFP16, true, kFP16, {kInt8, {1, 64}, {64, 64}}, true}, 2},
    {{40, 131, 656, kCodes, false, kFP32, {kInt8, kPerRow, {16, 32}}}}};

// One of each main loop and of each way to share a tile, few enough for a race detector.
const Case kSmallCases[] = {{{9, 8, 528, kBF16, true, kBF16}, 1},
                            {{65, 8, 528, kBF16, true, kBF16}, 1},
                            {{9, 8, 528, kCodes, true, kBF16, {kInt8, kPerRow, kPerRow}}, 1},
                            {{130, 136, 256, kCodes, true, kBF16, {kCodes, {1, 64}, kPerRow}}, 2}};

std::string case_name(const testing::TestParamInfo<Case>& info) { return name(info.param.product); }

INSTANTIATE_TEST_SUITE_P(Decode, EveryPlan, testing::ValuesIn(kDecodeCases), case_name);
INSTANTIATE_TEST_SUITE_P(Tiled, EveryPlan, testing::ValuesIn(kTiledCases), case_name);
INSTANTIATE_TEST_SUITE_P(Persistent, EveryPlan, testing::ValuesIn(kPersistentCases), case_name);
INSTANTIATE_TEST_SUITE_P(Rolling, EveryPlan, testing::ValuesIn(kRollingCases), case_name);
INSTANTIATE_TEST_SUITE_P(Formats, EveryPlan, testing::ValuesIn(kFormatCases), case_name);
INSTANTIATE_TEST_SUITE_P(Small, EveryPlan, testing::ValuesIn(kSmallCases), case_name);

}  // namespace
}  // namespace octad::test

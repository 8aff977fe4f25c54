// Tests that force every legal Hopper plan, not only the chosen one.
#pragma once

#include <gtest/gtest.h>

#include <map>
#include <string>
#include <vector>

#include "cuda/device.h"
#include "cuda/sm90/plan.h"
#include "support/gpu_product.h"

namespace octad::test {

/// A `Case` has a `product` and an `sm_count`: that of a smaller GPU, on which small problems take several tiles a
/// block, or 0.
template <class Case>
class HopperTest : public testing::TestWithParam<Case> {
 protected:
  void SetUp() override {
    if (!has_gpu() || !cuda::uses_sm90(cuda::properties(0))) GTEST_SKIP() << "needs a Hopper GPU";
  }

  /// Each is right, and all that sum in one way and split no sum of floats give the same bits.
  template <class Run>
  void check_every_plan(const GpuResult& result, const cuda::sm90::Problem& problem, const Run& run) const {
    cuda::DeviceProperties device = cuda::properties(0);
    if (const int sm_count = this->GetParam().sm_count; sm_count != 0) {
      device.sm_count = sm_count;
      for (int size = 1; size <= cuda::kMaxClusterBlocks; ++size) device.resident_clusters.at(size) = sm_count / size;
    }
    const std::vector<cuda::sm90::Plan> plans = legal_plans(problem, device);
    ASSERT_FALSE(plans.empty());
    std::map<cuda::sm90::Summing, std::vector<uint8_t>> unsplit;
    for (const cuda::sm90::Plan& plan : plans) {
      SCOPED_TRACE(describe(plan) + (plan.stages_input ? ", staged" : ""));
      result.out().poison();
      run(plan);
      ASSERT_TRUE(result.is_solved());
      if (plan.splits > 1 && plan.summing != cuda::sm90::Summing::kInt8Throughout) continue;
      const std::vector<uint8_t> bytes = result.out().host.buffer.bytes();
      ASSERT_TRUE(unsplit.try_emplace(plan.summing, bytes).first->second == bytes);
    }
    EXPECT_TRUE(!problem.batch_invariant || unsplit.size() == 1);
  }
};

template <class Case>
std::string case_name(const testing::TestParamInfo<Case>& info) {
  return name(info.param.product);
}

}  // namespace octad::test

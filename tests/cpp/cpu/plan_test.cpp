// Plans are pure functions, so these tests cover every instruction set of the build on any processor.
#include "cpu/plan.h"

#include <gtest/gtest.h>

#include "cpu/backend.h"
#include "support/settings.h"

namespace octad::test {
namespace {

using namespace cpu;

class Plans : public testing::TestWithParam<Isa> {
 protected:
  void SetUp() override {
    if (kernels_of(GetParam()) == nullptr) GTEST_SKIP() << "this build has no such kernels";
  }

  static const Kernels& kernels() { return *kernels_of(GetParam()); }
};

INSTANTIATE_TEST_SUITE_P(, Plans, testing::Values(Isa::kAvx2, Isa::kAvx512), name_of_isa);

Product shaped(int64_t m, int64_t n, int64_t k, Packing packing = Packing::kCpuPanels) {
  Product product;
  product.out = {nullptr, DType::kFloat32, m, n, n};
  product.w.values = {nullptr, DType::kE4M3, n, k, k};
  product.w.packing = packing;
  return product;
}

TEST_P(Plans, FitTheKernelsAndTheWorkersTiles) {
  for (int m = 1; m < 3 * kMaxTaskTokens; ++m) {
    for (const int n : {1, 576, 100'000}) {
      for (const int threads : {1, 2, 96}) {
        const Plan plan = make_plan(kernels(), shaped(m, n, 576), threads, false);
        ASSERT_TRUE(plan.task_tokens >= 1 && plan.task_tokens <= kMaxTaskTokens) << m;
        ASSERT_EQ(plan.pass_tokens, tokens_per_pass(shaped(m, n, 576)));
        ASSERT_TRUE(plan.task_panels <= kMaxTilePanels && plan.task_panels % plan.tile_panels == 0) << m;
        ASSERT_EQ(plan.method, m <= kernels().streaming_tokens ? Method::kStreaming : Method::kBlocked);
      }
    }
  }
}

TEST_P(Plans, GiveManyThreadsATaskEach) {
  const Plan plan = make_plan(kernels(), shaped(512, 576, 576), 64, false);
  EXPECT_GE(ceil_div(576, plan.task_panels * kPanelRows) * ceil_div(plan.pass_tokens, plan.task_tokens), 64);
}

TEST_P(Plans, TakeDotProductsOnlyWhereBitsMayDependOnTheBatch) {
  const Product strided = shaped(1, 512, 512, Packing::kStrided);
  EXPECT_EQ(make_plan(kernels(), strided, 1, false).method, Method::kDot);
  EXPECT_EQ(make_plan(kernels(), strided, 1, true).method, Method::kStreaming);
}

TEST_P(Plans, NeedAWorkspaceThatIsBoundedAndDoesNotDependOnThreads) {
  const auto bytes = [](int64_t m, int threads) {
    const ScopedThreads limit(threads);
    return cpu::matmul_workspace_bytes(GetParam(), shaped(m, 4096, 4096), {});
  };
  EXPECT_EQ(bytes(100, 1), bytes(100, 64));
  EXPECT_LE(bytes(1'000'000, 1), bytes(kMaxTaskTokens, 1));
}

TEST_P(Plans, AreExplained) {
  const std::string isa(name(GetParam()));
  EXPECT_TRUE(cpu::explain_matmul(GetParam(), shaped(1, 64, 64), {}).starts_with(isa + " streaming: "));
  Product product = shaped(512, 64, 64, Packing::kStrided);
  product.quantize_a = true;
  const std::string text = cpu::explain_matmul(GetParam(), product, {});
  EXPECT_TRUE(text.starts_with(isa + " blocked: ")) << text;
  EXPECT_NE(text.find("packed on the way"), std::string::npos) << text;
  EXPECT_NE(text.find("stay unquantized"), std::string::npos) << text;
}

}  // namespace
}  // namespace octad::test

// Plans are pure functions, so these tests cover every instruction set of the build on any processor.
#include "cpu/plan.h"

#include <gtest/gtest.h>

#include "cpu/backend.h"
#include "cpu/segments.h"
#include "cpu/task_panels.h"
#include "support/settings.h"

namespace octad::test {
namespace {

using namespace cpu;

class Plans : public testing::TestWithParam<Isa> {
 protected:
  void SetUp() override {
    if (kernels_of(GetParam()) == nullptr) GTEST_SKIP() << "this build has no such kernels";
  }

  static Plan plan_of(const Product& product, int threads = 1, bool batch_invariant = false) {
    const Choices choices = choices_for(GetParam(), AnyProduct(product), {true, true});
    return share_out(product, make_plan(choices, product, product.m(), batch_invariant), threads);
  }
};

INSTANTIATE_TEST_SUITE_P(, Plans, testing::Values(Isa::kAvx2, Isa::kAvx512, Isa::kAmx, Isa::kNeon), name_of_isa);

Product shaped(int64_t m, int64_t n, int64_t k, Packing packing = Packing::kCpuPanels) {
  Product product;
  product.out = {nullptr, DType::kFloat32, m, n, n};
  product.a.values = {nullptr, DType::kFloat32, m, k, k};
  product.w.values = {nullptr, DType::kE4M3, n, k, k};
  product.w.packing = packing;
  return product;
}

Product typed(Product product, DType a, DType w) {
  product.a.values.dtype = a;
  product.w.values.dtype = w;
  return product;
}

Product integers(const Product& product) { return typed(product, DType::kInt8, DType::kInt8); }

TEST_P(Plans, AHugeKHasNoMoreSegmentsThanItsWorkspaceHolds) {
  constexpr int kDepth = (1 << 20) + 5;
  for (const auto& [a_cols, w_cols] : {std::pair{1, 1}, {3, 37}, {64, 128}, {129, 32}, {kWholeExtent, kWholeExtent}}) {
    for (const int m : {1, 40}) {
      for (Product product : {shaped(m, 8, kDepth), integers(shaped(m, 8, kDepth, Packing::kStrided))}) {
        product.a.block_cols = a_cols;
        product.w.block_cols = w_cols;
        const SegmentCount most = most_segments(product, plan_of(product));
        const SegmentCount exact = cut_segments(product, plan_of(product), nullptr);
        EXPECT_TRUE(most.segments >= exact.segments && most.words >= exact.words) << a_cols << " and " << w_cols;
      }
    }
  }
}

TEST_P(Plans, FitTheKernelsAndTheWorkersTiles) {
  for (int m = 1; m < 3 * kMaxTaskTokens; ++m) {
    for (const int n : {1, 576, 100'000}) {
      for (const int threads : {1, 2, 96}) {
        for (const Product& product : {shaped(m, n, 576), integers(shaped(m, n, 576))}) {
          const Plan plan = plan_of(product, threads);
          ASSERT_TRUE(plan.task_tokens >= 1 && plan.task_tokens <= kMaxTaskTokens) << m;
          ASSERT_EQ(plan.pass_tokens, plan_of(product).pass_tokens);
          ASSERT_TRUE(plan.task_panels <= kMaxTilePanels && plan.task_panels % plan.tile_panels == 0) << m;
          ASSERT_EQ(plan.method == Method::kStreaming, m <= plan.multiplier->streaming_tokens);
        }
      }
    }
  }
}

TEST_P(Plans, GiveManyThreadsATaskEach) {
  const Plan plan = plan_of(shaped(512, 576, 576), 64);
  EXPECT_GE(ceil_div(576, plan.task_panels * kPanelRows) * ceil_div(plan.pass_tokens, plan.task_tokens), 64);
}

TEST_P(Plans, TakeDotProductsOnlyWhereTheyChangeNoBitOrBitsMayDependOnTheBatch) {
  const Product strided = shaped(1, 512, 512, Packing::kStrided);
  EXPECT_EQ(plan_of(strided).method, Method::kDot);
  EXPECT_EQ(plan_of(strided, 1, true).method, Method::kStreaming);
  EXPECT_EQ(plan_of(integers(strided), 1, true).method, Method::kDot);
}

TEST_P(Plans, TakeMatrixRegistersOnlyOnAmxAndForOperandsThatTheyHoldExactly) {
  using enum DType;
  const Method many = GetParam() == Isa::kAmx ? Method::kMatrix : Method::kBlocked;
  const Product product = shaped(64, 512, 512);
  for (const DType w : {kE4M3, kE4M3Fnuz, kInt8, kBFloat16}) {
    for (const DType a : {kBFloat16, w}) EXPECT_EQ(plan_of(typed(product, a, w)).method, many);
    for (const DType a : {kFloat16, kFloat32}) EXPECT_EQ(plan_of(typed(product, a, w)).method, Method::kBlocked);
    EXPECT_EQ(plan_of(typed(product, kBFloat16, w), 1, true).method, Method::kBlocked);
  }
  EXPECT_EQ(plan_of(typed(product, kBFloat16, kFloat16)).method, Method::kBlocked);
  EXPECT_EQ(plan_of(integers(product), 1, true).method, many);
}

TEST_P(Plans, UseDotProductInstructionsOnlyWhereTheProcessorHasThem) {
  const auto instructions = [](bool has_them) {
    return std::string(choices_for(GetParam(), AnyProduct(integers(shaped(1, 1, 1))), {has_them, false}).vector->name);
  };
  const bool is_arm = GetParam() == Isa::kNeon;
  EXPECT_EQ(instructions(false), is_arm ? "smull" : "vpmaddubsw");
  EXPECT_EQ(instructions(true), is_arm ? "sdot" : GetParam() == Isa::kAvx2 ? "vpmaddubsw" : "vpdpbusd");
}

TEST_P(Plans, NeedAWorkspaceThatIsBoundedAndDoesNotDependOnThreads) {
  const auto bytes = [](int64_t m, int threads) {
    const ScopedThreads limit(threads);
    return cpu::matmul_workspace_bytes(GetParam(), shaped(m, 4096, 4096), {});
  };
  EXPECT_EQ(bytes(100, 1), bytes(100, 64));
  EXPECT_LE(bytes(1'000'000, 1), bytes(kMaxTaskTokens, 1));
}

TEST(TaskPanels, StreamsCoverTheirRangeOnceAndInOrder) {
  for (const int width : {1, 2, 4}) {
    for (int64_t all = 1; all < 24; ++all) {
      for (int64_t end = 1; end <= ceil_div(all, width); ++end) {
        for (int64_t begin = 0; begin < end; ++begin) {
          int64_t next = begin * width;
          for (int slot = 0; slot < kMaxTilePanels; ++slot) {
            for (int64_t task = begin; task < end; ++task) {
              const TaskPanels panels = TaskPanels::in_streams(task, begin, end, width, all);
              ASSERT_EQ(panels[slot], slot < panels.count ? next++ : panels[0]);
            }
          }
          ASSERT_EQ(next, std::min(end * width, all));
        }
      }
    }
  }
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

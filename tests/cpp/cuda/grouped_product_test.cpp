// Forces every grouped kernel. All experts have the same weights, so the result is that of a dense product, however
// the rows fall to them.
#include <gtest/gtest.h>

#include "cuda/experts/kernels.h"
#include "cuda/sm80/grouped.h"
#include "cuda/sm80/plan.h"
#include "cuda/sm90/grouped_plan.h"
#include "cuda/sm90/matmul.h"
#include "support/dtypes.h"
#include "support/gpu_weight_only.h"
#include "support/hopper.h"

namespace octad::test {
namespace {

namespace sm80 = cuda::sm80;
namespace sm90 = cuda::sm90;

// Around the heights of boxes, strips and tiles. The last expert gets the rest.
constexpr std::array kCounts{1, 0, 17, 64, 65, 3, 129, 256, 193};
constexpr int kExperts = kCounts.size() + 1;
constexpr int kRows = 1030;

ExpertWeights shared_by_experts(ExpertWeights w, Matrix bias) {
  w.experts = kExperts;
  w.biases = bias;
  w.biases.row_stride = 0;
  return w;
}

GroupedProduct grouped(const Product& p) { return {p.a, 0, shared_by_experts({.matrix = p.w}, p.bias), {}, p.out}; }

GroupedProduct grouped(const WeightOnlyProduct& p) {
  return {
      {p.a, {}}, 0, shared_by_experts({.grouped = p.w, .order = p.order, .is_weight_only = true}, p.bias), {}, p.out};
}

// Each kernel is right, and in batch-invariant mode the tiles of a family give the same bits.
void check_every_kernel(const GpuResult& result, GroupedProduct product) {
  const auto rows = static_cast<int>(product.out.rows);
  std::vector<int> offsets{0};
  for (const int count : kCounts) offsets.push_back(std::min(offsets.back() + count, rows));
  offsets.push_back(rows);
  const auto on_gpu = allocate(offsets.size() * sizeof(int));
  cuda::check(cudaMemcpy(on_gpu.get(), offsets.data(), offsets.size() * sizeof(int), cudaMemcpyHostToDevice), "upload");
  product.groups = {Grouping::kOffsets, {on_gpu.get()}, kExperts, rows};
  const cuda::Spread spread = cuda::Spread::of(product.groups);

  std::vector<uint8_t> first;
  const auto check = [&](int height, const auto& run) {
    const auto capacity = static_cast<int>(spread.most_bundles(height));
    const auto list = allocate(capacity * sizeof(cuda::Bundle));
    const auto count = allocate(sizeof(int));
    const cuda::Bundles bundles{static_cast<cuda::Bundle*>(list.get()), static_cast<int*>(count.get()), capacity,
                                height};
    result.out().poison();
    cuda::launch_list_bundles(product.groups, bundles, nullptr, {});
    run(bundles);
    ASSERT_TRUE(result.is_solved());
    if (first.empty()) first = result.out().host.buffer.bytes();
    ASSERT_TRUE(first == result.out().host.buffer.bytes());
  };

  // On so small a GPU, each block takes several tiles.
  cuda::DeviceProperties device = cuda::properties(0);
  device.sm_count = 1;
  device.resident_clusters = {0, 3, 2};
  if (cuda::uses_sm90(device)) {
    ASSERT_EQ(sm90::obstacle(product), "");
    const auto check_plan = [&](const sm90::Plan& plan) {
      SCOPED_TRACE(describe(plan));
      check(plan.tile().tokens,
            [&](const cuda::Bundles& bundles) { sm90::run(product, plan, bundles, false, nullptr); });
    };
    for (const sm90::Plan& plan : legal_grouped_plans(sm90::problem_of(product, true), spread, device))
      check_plan(plan);
    for (const sm90::Plan& plan : legal_grouped_plans(sm90::problem_of(product, false), spread, device)) {
      first.clear();
      if (scales_sums(plan.summing)) check_plan(plan);
    }
  }
  first.clear();
  ASSERT_EQ(sm80::obstacle(product), "");
  for (int instance = 0; instance < static_cast<int>(sm80::kGroupedTiles.size()); ++instance) {
    if (sm80::kGroupedTiles.at(instance).operands != sm80::operands_of(product)) continue;
    SCOPED_TRACE(describe(sm80::kGroupedTiles.at(instance)));
    check(sm80::bundle_height(instance),
          [&](const cuda::Bundles& bundles) { sm80::run(product, instance, bundles, device, {}); });
  }
}

template <class Case>
class GroupedKernels : public testing::TestWithParam<Case> {
 protected:
  void SetUp() override {
    if (!has_gpu()) GTEST_SKIP() << "needs a GPU";
  }
};

using GroupedCodes = GroupedKernels<ProductCase>;
using GroupedWeightOnly = GroupedKernels<WeightOnlyCase>;

TEST_P(GroupedCodes, EveryKernel) {
  const GpuProduct operands(GetParam(), GetParam().formats.codes == DType::kInt8 ? 0x1p-14 : 0x1p-8);
  check_every_kernel(operands, grouped(operands.product()));
}

TEST_P(GroupedWeightOnly, EveryKernel) {
  const GpuWeightOnly operands(GetParam());
  check_every_kernel(operands, grouped(operands.product()));
}

using enum Coding;

const ProductCase kCodeCases[] = {{kRows, 264, 656, kCodes, true, kBF16},
                                  {kRows, 136, 400, kCodes, false, kFP16, {}, true},
                                  {kRows, 264, 272, kCodes, true, kBF16, {kCodes, kPerRow, kPerRow}, true},
                                  {kRows, 136, 272, kCodes, false, kBF16, {kCodes, {1, 32}, {1, 32}}},
                                  {kRows, 264, 528, kCodes, false, kBF16, {kInt8, kPerRow, kPerRow}, true},
                                  {kRows, 136, 400, kCodes, true, kFP16, {kInt8, kGroups, kSquares}},
                                  {kRows, 136, 272, kCodes, true, kBF16, {kInt8, {1, 64}, {64, 64}}}};
const WeightOnlyCase kWeightOnlyCases[] = {{kRows, 264, 528, kBF16, kBF16, kUInt4, 128, kBF16, true, true},
                                           {kRows, 136, 272, kFP16, kFP16, kUInt4, 128, kFP32},
                                           {kRows, 136, 272, kBF16, kBF16, kUInt4, 32, kFP16, true},
                                           {kRows, 136, 272, kFP16, kFP16, kUInt4, 64, kFP16},
                                           {kRows, 136, 272, kBF16, kFP16, kUInt8, 64, kFP32, true},
                                           {kRows, 136, 272, kFP16, kBF16, kUInt8, kWholeExtent, kFP32, false, true},
                                           {kRows, 136, 272, kBF16, kBF16, kE4M3, 32, kE8M0},
                                           {kRows, 136, 272, kFP16, kFP16, kE4M3, 128, kFP32},
                                           {kRows, 136, 272, kBF16, kBF16, kUInt8, 128, kFP16, true},
                                           {kRows, 136, 272, kBF16, kBF16, kE4M3, kWholeExtent, kFP32},
                                           {kRows, 264, 272, kBF16, kBF16, kE2M1, 32, kE8M0, false, true},
                                           {kRows, 136, 272, kFP16, kFP16, kE2M1, 16, kCodes}};

// Few enough for a race detector.
const ProductCase kSmallCodeCases[] = {{90, 136, 272, kCodes, true, kBF16},
                                       {90, 8, 272, kCodes, false, kBF16, {kInt8, kPerRow, kPerRow}}};
const WeightOnlyCase kSmallWeightOnlyCases[] = {{90, 8, 272, kBF16, kBF16, kE2M1, 32, kE8M0},
                                                {90, 8, 272, kBF16, kBF16, kUInt4, 128, kFP32, true}};

const auto kName = [](const auto& each) { return name(each.param); };

INSTANTIATE_TEST_SUITE_P(Formats, GroupedCodes, testing::ValuesIn(kCodeCases), kName);
INSTANTIATE_TEST_SUITE_P(Formats, GroupedWeightOnly, testing::ValuesIn(kWeightOnlyCases), kName);
INSTANTIATE_TEST_SUITE_P(Small, GroupedCodes, testing::ValuesIn(kSmallCodeCases), kName);
INSTANTIATE_TEST_SUITE_P(Small, GroupedWeightOnly, testing::ValuesIn(kSmallWeightOnlyCases), kName);

}  // namespace
}  // namespace octad::test

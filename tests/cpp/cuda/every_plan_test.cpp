// Forces every legal Hopper plan, not only the chosen one, and checks it against float64.
#include <gtest/gtest.h>

#include <cmath>
#include <memory>
#include <vector>

#include "cuda/device.h"
#include "cuda/quantize/kernels.h"
#include "cuda/runtime.h"
#include "cuda/sm90/matmul.h"
#include "cuda/staging.h"
#include "formats/gpu_tiles.h"
#include "reference/reference.h"
#include "support/random.h"

namespace octad::test {
namespace {

namespace sm90 = cuda::sm90;

/// Exactly the bytes asked for, so that compute-sanitizer sees any access beyond them.
std::shared_ptr<void> allocate(size_t bytes) {
  void* data = nullptr;
  cuda::check(cudaMalloc(&data, bytes), "allocate");
  return {data, cudaFree};
}

/// A host tensor's copy on the GPU, with the same strides.
struct Mirror : Matrix {
  explicit Mirror(const Tensor& tensor) : Matrix(tensor), host(tensor), memory(allocate(tensor.buffer.size())) {
    data = memory.get();
    cuda::check(cudaMemcpy(data, host.data, host.buffer.size(), cudaMemcpyHostToDevice), "upload");
  }

  void poison() const { cuda::check(cudaMemset(data, GuardedBuffer::kUnwritten, host.buffer.size()), "fill"); }
  void download() const {
    cuda::check(cudaMemcpy(host.data, data, host.buffer.size(), cudaMemcpyDeviceToHost), "download");
  }

  Tensor host;
  std::shared_ptr<void> memory;
};

struct Case {
  int m;
  int n;
  int k;
  DType input;
  bool packs;
  DType output;
  bool has_bias = false;
  Layout layout = Layout::kContiguous;
  /// A smaller GPU makes small problems take several tiles a block.
  int sm_count = 0;
};

/// The float64 result, and how far an FP8 tensor core's may be from it.
class Expected {
 public:
  Expected(const Quantized& a, const Quantized& w, const Matrix& bias, DType output) {
    const double unit = output == DType::kFloat32 ? 0x1p-24 : output == DType::kFloat16 ? 0x1p-11 : 0x1p-8;
    const std::vector<double> left = dequantized(a);
    const std::vector<double> right = dequantized(w);
    const int64_t k = w.codes.cols;
    for (int64_t row = 0; row < a.codes.rows; ++row) {
      for (int64_t col = 0; col < w.codes.rows; ++col) {
        double sum = bias.rows == 0 ? 0 : bias.load(0, col);
        double squares = sum * sum;
        for (int64_t i = 0; i < k; ++i) {
          const double term = left[row * k + i] * right[col * k + i];
          sum += term;
          squares += term * term;
        }
        values_.emplace_back(sum, unit * std::abs(sum) + 0x1p-8 * (std::abs(sum) + std::sqrt(squares)));
      }
    }
  }

  [[nodiscard]] testing::AssertionResult matches(const Tensor& out) const {
    for (int64_t row = 0; row < out.rows; ++row) {
      for (int64_t col = 0; col < out.cols; ++col) {
        const auto [exact, bound] = values_[row * out.cols + col];
        if (std::abs(out.load(row, col) - exact) <= bound) continue;
        return testing::AssertionFailure()
               << "[" << row << ", " << col << "] is " << out.load(row, col) << ", not " << exact;
      }
    }
    return out.gaps_are_unwritten() ? testing::AssertionSuccess() : testing::AssertionFailure() << "wrote between rows";
  }

 private:
  static std::vector<double> dequantized(const Quantized& q) {
    std::vector<double> values;
    for (int64_t row = 0; row < q.codes.rows; ++row) {
      for (int64_t col = 0; col < q.codes.cols; ++col) values.push_back(q.value(row, col));
    }
    return values;
  }

  std::vector<std::pair<double, double>> values_;
};

class EveryPlan : public testing::TestWithParam<Case> {
 protected:
  void SetUp() override {
    int devices = 0;
    if (cudaGetDeviceCount(&devices) != cudaSuccess || devices == 0 || !cuda::uses_sm90(cuda::properties(0))) {
      GTEST_SKIP() << "needs a Hopper GPU";
    }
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
  const Case& c = GetParam();
  Random random;
  Quantized a = random.quantized(1, c.m, c.k, c.layout);
  const Tensor floats = c.input == DType::kE4M3 ? a.codes : random.floats(c.input, c.m, c.k, c.layout);
  if (c.input != DType::kE4M3) reference::quantize({{{floats}}, a.matrix().stack()});
  const Quantized w = random.quantized(kBlockSize, c.n, c.k);
  const Mirror values(floats), scales(a.scales), codes(w.codes), weight_scales(w.scales);
  const Mirror bias(random.floats(DType::kBFloat16, 1, c.n));
  const Mirror out(Tensor(c.output, c.m, c.n, c.layout));

  Product product{{values, scales}, {codes, weight_scales, kBlockSize}, {}, out, c.input != DType::kE4M3};
  if (c.has_bias) product.bias = bias;
  const auto packed = allocate(gpu_tiles::code_bytes(c.n, c.k));
  if (c.packs) {
    const ScaledMatrix plain = product.w;
    product.w.values.data = packed.get();
    product.w.packing = Packing::kGpuTiles;
    cuda::launch_copy_codes(plain, product.w, {});
    cuda::launch_fence({});
  }
  ASSERT_EQ(sm90::obstacle(product), "");
  const auto workspace = allocate(cuda::staging_bytes(product.a));
  const Expected expected(a, w, c.has_bias ? Matrix(bias.host) : Matrix{}, c.output);

  std::vector<uint8_t> unsplit;
  const std::vector<sm90::Plan> plans = plans_for(product);
  ASSERT_FALSE(plans.empty());
  for (const sm90::Plan& plan : plans) {
    SCOPED_TRACE(sm90::describe(plan) + (plan.stages_input ? ", staged" : ""));
    out.poison();
    cuda::check(cudaMemset(workspace.get(), GuardedBuffer::kUnwritten, cuda::staging_bytes(product.a)), "fill");
    sm90::run(product, plan, {.workspace = workspace.get()});
    ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
    out.download();
    ASSERT_TRUE(expected.matches(out.host));
    if (plan.splits > 1) continue;
    if (unsplit.empty()) unsplit = out.host.buffer.bytes();
    ASSERT_TRUE(unsplit == out.host.buffer.bytes());
  }
}

constexpr DType kCodes = DType::kE4M3;
constexpr DType kBF16 = DType::kBFloat16;
constexpr DType kFP16 = DType::kFloat16;
constexpr DType kFP32 = DType::kFloat32;

// Enough terms to go round the rings and through several chunks; ragged in M, N and K.
const Case kDecodeCases[] = {{1, 264, 4624, kBF16, true, kBF16},       {7, 131, 2320, kCodes, false, kFP32, true},
                             {8, 272, 1096, kFP16, true, kFP16, true}, {9, 8, 1168, kFP16, false, kBF16},
                             {16, 392, 2304, kBF16, true, kBF16},      {17, 257, 1152, kFP16, true, kFP16, true},
                             {32, 264, 1040, kBF16, false, kBF16},     {3, 40, 8, kBF16, true, kFP32}};
const Case kTiledCases[] = {{33, 200, 2304, kBF16, true, kBF16},
                            {64, 392, 1040, kCodes, false, kFP16, true},
                            {129, 264, 1168, kCodes, true, kBF16, true},
                            {257, 203, 1040, kFP32, false, kFP32, true},
                            {130, 200, 131, kCodes, true, kBF16, false, Layout::kPaddedRows},
                            {65, 136, 260, kBF16, true, kFP16, true, Layout::kTransposed}};
const Case kPersistentCases[] = {{600, 584, 528, kCodes, false, kBF16, true, Layout::kContiguous, 4},
                                 {513, 392, 128, kBF16, true, kFP16, false, Layout::kContiguous, 2},
                                 {2400, 200, 512, kBF16, true, kBF16, false, Layout::kContiguous, 6},
                                 {1400, 392, 640, kFP16, true, kFP16, true, Layout::kContiguous, 4}};

std::string case_name(const testing::TestParamInfo<Case>& info) {
  return std::to_string(info.param.m) + "x" + std::to_string(info.param.n) + "x" + std::to_string(info.param.k);
}

INSTANTIATE_TEST_SUITE_P(Decode, EveryPlan, testing::ValuesIn(kDecodeCases), case_name);
INSTANTIATE_TEST_SUITE_P(Tiled, EveryPlan, testing::ValuesIn(kTiledCases), case_name);
INSTANTIATE_TEST_SUITE_P(Persistent, EveryPlan, testing::ValuesIn(kPersistentCases), case_name);

}  // namespace
}  // namespace octad::test

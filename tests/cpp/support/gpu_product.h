// A random product on a GPU, as the back end takes it, and the check of its result against float64.
#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <string>
#include <vector>

#include "support/gpu.h"

namespace octad::test {

struct Blocks {
  int rows;
  int cols;
};

constexpr Blocks kGroups{1, kBlockSize};
constexpr Blocks kSquares{kBlockSize, kBlockSize};
constexpr Blocks kPerRow{1, kWholeExtent};
constexpr Blocks kPerTensor{kWholeExtent, kWholeExtent};

struct Formats {
  DType codes = DType::kE4M3;
  Blocks a = kGroups;
  Blocks w = kSquares;
};

struct ProductCase {
  int m;
  int n;
  int k;
  /// A float type, or any other for codes.
  DType input;
  bool packs;
  DType output;
  Formats formats{};
  bool has_bias = false;
  /// Of the activations, their scales and the output.
  Layout layout = Layout::kContiguous;
  /// Float activations are to be quantized.
  bool quantizes = true;
};

/// For the names of parameterized tests.
std::string name(const ProductCase& c);

/// The output of a product, its float64 value, and the memory of the operands.
class GpuResult {
 public:
  [[nodiscard]] const Mirror& out() const { return out_; }

  /// Waits for the GPU, downloads the output and checks it.
  [[nodiscard]] testing::AssertionResult is_solved() const;

 protected:
  explicit GpuResult(const Tensor& out) : out_(out) {}

  void* keep(size_t bytes) { return memory_.emplace_back(allocate(bytes)).get(); }
  Matrix upload(const Tensor& tensor);

  /// Each output is to be within `u|y| + sum_error (|y| + r)` of the float64 value y, where u is the rounding unit of
  /// its type and r the root of the sum of its squared terms. The operands are row-major.
  void expect(const std::vector<double>& left, const std::vector<double>& right, int64_t k, const Matrix& bias,
              double sum_error);

 private:
  std::vector<std::shared_ptr<void>> memory_;
  Mirror out_;
  // Each output's value and bound.
  std::vector<std::pair<double, double>> expected_;
};

class GpuProduct : public GpuResult {
 public:
  GpuProduct(const ProductCase& c, double sum_error);

  [[nodiscard]] const Product& product() const { return product_; }

 private:
  Product product_;
};

}  // namespace octad::test

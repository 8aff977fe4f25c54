#include "support/gpu_product.h"

#include <cmath>

#include "cuda/quantize/kernels.h"
#include "formats/gpu_tiles.h"
#include "reference/reference.h"
#include "support/random.h"

namespace octad::test {
namespace {

// Every code but the NaNs, under scales that differ from block to block.
struct RandomCodes {
  RandomCodes(Random& random, DType dtype, Blocks extents, int64_t rows, int64_t cols, Layout layout)
      : blocks(extents),
        codes(dtype, rows, cols, layout),
        scales(DType::kFloat32, ceil_div(rows, blocks.rows),
               blocks.cols == kWholeExtent ? 1 : ceil_div(cols, blocks.cols), layout) {
    for (int64_t i = 0; i < rows * cols; ++i) {
      uint8_t& code = *codes.at<uint8_t>(i / cols, i % cols);
      do {
        code = static_cast<uint8_t>(random.below(256));
      } while (std::isnan(Matrix::code_value(dtype, code)));
    }
    for (int64_t i = 0; i < scales.rows * scales.cols; ++i) {
      scales.store(i / scales.cols, i % scales.cols, (std::abs(random.value()) + 1) / 1000);
    }
  }

  [[nodiscard]] ScaledMatrix matrix() const { return {codes, scales, blocks.rows, blocks.cols}; }

  Blocks blocks;
  Tensor codes;
  Tensor scales;
};

std::vector<double> values_of(const ScaledMatrix& q) {
  std::vector<double> values;
  for (int64_t row = 0; row < q.values.rows; ++row) {
    for (int64_t col = 0; col < q.values.cols; ++col) {
      values.push_back(double{q.values.load(row, col)} * (q.is_quantized() ? *q.scale_at(row, col / q.block_cols) : 1));
    }
  }
  return values;
}

std::string name(Blocks blocks) {
  if (blocks.cols == kWholeExtent) return blocks.rows == 1 ? "row" : "tensor";
  return std::to_string(blocks.rows) + "x" + std::to_string(blocks.cols);
}

}  // namespace

std::string name(const ProductCase& c) {
  return std::to_string(c.m) + "x" + std::to_string(c.n) + "x" + std::to_string(c.k) + "_" +
         std::string(octad::name(c.formats.codes)) + "_" + name(c.formats.a) + "_" + name(c.formats.w);
}

GpuProduct::GpuProduct(const ProductCase& c, double sum_error) : GpuResult(Tensor(c.output, c.m, c.n, c.layout)) {
  Random random;
  const Formats& formats = c.formats;
  const RandomCodes a(random, formats.codes, formats.a, c.m, c.k, c.layout);
  const RandomCodes w(random, formats.codes, formats.w, c.n, c.k, Layout::kContiguous);
  const Tensor bias = random.floats(DType::kBFloat16, 1, c.n);
  const bool has_floats = Matrix{nullptr, c.input}.holds_floats();
  const Tensor input = has_floats ? random.floats(c.input, c.m, c.k, c.layout) : a.codes;

  product_ = {{upload(input), has_floats ? Matrix{} : upload(a.scales), formats.a.rows, formats.a.cols},
              {upload(w.codes), upload(w.scales), formats.w.rows, formats.w.cols},
              c.has_bias ? upload(bias) : Matrix{},
              out(),
              has_floats && c.quantizes,
              {{formats.codes}, formats.a.rows, formats.a.cols}};
  if (product_.quantize_a) reference::quantize(product_.activations.of(input, a.matrix()));
  if (c.packs && c.k > 0) {
    const ScaledMatrix plain = product_.w;
    product_.w.values.data = keep(gpu_tiles::code_bytes(c.n, c.k));
    product_.w.packing = Packing::kGpuTiles;
    cuda::launch_copy_codes(plain, product_.w, {});
    cuda::launch_fence({});
  }

  expect(values_of(has_floats && !c.quantizes ? ScaledMatrix{input, {}} : a.matrix()), values_of(w.matrix()), c.k,
         c.has_bias ? Matrix(bias) : Matrix{}, sum_error);
}

void GpuResult::expect(const std::vector<double>& left, const std::vector<double>& right, int64_t k, const Matrix& bias,
                       double sum_error) {
  const double unit = out_.dtype == DType::kFloat32 ? 0x1p-24 : out_.dtype == DType::kFloat16 ? 0x1p-11 : 0x1p-8;
  for (int64_t row = 0; row < out_.rows; ++row) {
    for (int64_t col = 0; col < out_.cols; ++col) {
      double sum = bias.rows != 0 ? bias.load(0, col) : 0;
      double squares = sum * sum;
      for (int64_t i = 0; i < k; ++i) {
        const double term = left[row * k + i] * right[col * k + i];
        sum += term;
        squares += term * term;
      }
      expected_.emplace_back(sum, unit * std::abs(sum) + sum_error * (std::abs(sum) + std::sqrt(squares)));
    }
  }
}

Matrix GpuResult::upload(const Tensor& tensor) {
  const Mirror mirror(tensor);
  memory_.push_back(mirror.memory);
  return static_cast<const Matrix&>(mirror);
}

testing::AssertionResult GpuResult::is_solved() const {
  cuda::check(cudaDeviceSynchronize(), "run the product");
  out_.download();
  const Tensor& out = out_.host;
  for (int64_t row = 0; row < out.rows; ++row) {
    for (int64_t col = 0; col < out.cols; ++col) {
      const auto [exact, bound] = expected_[row * out.cols + col];
      if (std::abs(out.load(row, col) - exact) <= bound) continue;
      return testing::AssertionFailure() << "[" << row << ", " << col << "] is " << out.load(row, col) << ", not "
                                         << exact;
    }
  }
  return out.gaps_are_unwritten() ? testing::AssertionSuccess() : testing::AssertionFailure() << "wrote between rows";
}

}  // namespace octad::test

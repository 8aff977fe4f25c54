// The driver of the variants of a norm. A thread takes whole rows, and goes along each in runs that stay in L1 as
// float32: once for the mean, once for the squares and once for the result. A row of one run is read only once.
#include <algorithm>
#include <cmath>

#include "cpu/backend.h"
#include "cpu/source.h"

namespace octad::cpu {
namespace {

constexpr double kCyclesPerElement = 1.5;

class Normalizer {
 public:
  Normalizer(Isa isa, const Normalization& norm) : kernels_(row_kernels_of(isa)), norm_(norm) {
    std::fill_n(ones_, std::min(norm.x.cols, kNormRunCols), 1.0f);
  }

  void normalize(int64_t batch, int64_t row) {
    batch_ = batch;
    row_ = row;
    held_col_ = -1;
    if (norm_.centres) {
      mean_ = find_mean(1);
      if (!std::isfinite(mean_)) mean_ = find_mean(0.5f / kNormRunCols);
    }
    const float factor = norm_factor(norm_.measured_cols, norm_.eps, [&](float scale) {
      double squares = 0;
      for_each_run(norm_.measured_cols, [&](const Window& run) {
        squares += kernels_.sum_squares({centred(run), nullptr, DType::kFloat32, run.cols}, scale);
      });
      return squares;
    });
    for_each_run(norm_.x.cols, [&](const Window& run) { write(run, factor); });
  }

 private:
  // Calls `body(run)` while the terms of that run are held.
  template <class Body>
  void for_each_run(int64_t cols, const Body& body) {
    for (int64_t col = 0; col < cols; col += kNormRunCols) {
      if (col != held_col_) hold({batch_, row_, col, 1, kNormRunCols});
      body(Window{batch_, row_, col, 1, std::min(kNormRunCols, cols - col)});
    }
  }

  void hold(const Window& run) {
    held_col_ = run.col;
    const Matrix x = with_contiguous_rows(run.in(norm_.x), staged_);
    kernels_.convert(x.data, x.dtype, terms_, DType::kFloat32, x.cols, 1);
    if (norm_.residual.data != nullptr) add(run.in(norm_.residual), terms_);
    if (norm_.addend.data != nullptr) add(run.in(norm_.addend), terms_);
  }

  void add(const Matrix& run, float* sums) {
    kernels_.add_weighted(with_contiguous_rows(run, staged_).data, run.dtype, run.cols, 1, sums);
  }

  void store(const float* values, const Matrix& run) {
    const Matrix to = contiguous_stand_in(run, staged_);
    kernels_.convert(values, DType::kFloat32, to.data, to.dtype, to.cols, 1);
    copy(to, run);
  }

  // The terms are summed times `scale`, a power of two.
  float find_mean(float scale) {
    double sum = 0;
    for_each_run(norm_.measured_cols, [&](const Window& run) { sum += sum_terms(run, scale); });
    return static_cast<float>(sum / scale / static_cast<double>(norm_.measured_cols));
  }

  // Adds the upper half to the lower one, until one element is left.
  float sum_terms(const Window& run, float scale) {
    kernels_.convert(terms_, DType::kFloat32, values_, DType::kFloat32, run.cols, scale);
    for (int64_t count = run.cols; count > 1; count -= count / 2) {
      kernels_.add_weighted(values_ + count - count / 2, DType::kFloat32, count / 2, 1, values_);
    }
    return values_[0];
  }

  const float* centred(const Window& run) {
    if (!norm_.centres) return terms_;
    std::copy_n(terms_, run.cols, values_);
    kernels_.add_weighted(ones_, DType::kFloat32, run.cols, -mean_, values_);
    return values_;
  }

  const float* weights(const Window& run) {
    if (run.col == weights_col_) return weights_;
    weights_col_ = run.col;
    std::fill_n(weights_, run.cols, norm_.weight_offset + (norm_.weight.data == nullptr ? 1.0f : 0.0f));
    if (norm_.weight.data != nullptr) add(window(norm_.weight, 0, run.col, 1, run.cols), weights_);
    return weights_;
  }

  void write(const Window& run, float factor) {
    const float* values = centred(run);
    if (norm_.normed_dtype != DType::kFloat32) {
      kernels_.convert(values, DType::kFloat32, staged_, norm_.normed_dtype, run.cols, factor);
      kernels_.convert(staged_, norm_.normed_dtype, values_, DType::kFloat32, run.cols, 1);
      values = values_;
      factor = 1;
    }
    kernels_.normalize({values, nullptr, DType::kFloat32, run.cols}, factor, weights(run), DType::kFloat32, values_,
                       false);
    if (norm_.bias.data != nullptr) add(window(norm_.bias, 0, run.col, 1, run.cols), values_);
    store(values_, run.in(norm_.out));
    if (norm_.sum.data != nullptr) store(terms_, run.in(norm_.sum));
  }

  const RowKernels& kernels_;
  const Normalization& norm_;
  int64_t batch_ = 0;
  int64_t row_ = 0;
  // Where the runs in `terms_` and `weights_` start.
  int64_t held_col_ = -1;
  int64_t weights_col_ = -1;
  float mean_ = 0;
  alignas(kCacheLineBytes) float terms_[kNormRunCols];
  alignas(kCacheLineBytes) float values_[kNormRunCols];
  alignas(kCacheLineBytes) float weights_[kNormRunCols];
  alignas(kCacheLineBytes) float ones_[kNormRunCols];
  alignas(kCacheLineBytes) float staged_[kNormRunCols];
};

}  // namespace

void normalize(Isa isa, const Normalization& norm) {
  const int64_t rows = norm.x.batches * norm.x.rows;
  const int threads = threads_for(kCyclesPerElement * static_cast<double>(rows * norm.x.cols));
  parallel_for(rows, threads, [&](int64_t begin, int64_t end) {
    Normalizer normalizer(isa, norm);
    for (int64_t i = begin; i < end; ++i) normalizer.normalize(i / norm.x.rows, i % norm.x.rows);
  });
}

}  // namespace octad::cpu

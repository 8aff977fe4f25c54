#include "cpu/source.h"

#include "formats/experts.h"

namespace octad::cpu {

bool is_staged(const Source& source) {
  return source.x.col_stride != 1 || source.second.col_stride != 1 || source.weight.col_stride != 1;
}

double producer_cycles_per_element(const Source& source) {
  return source.producer == Producer::kNone ? 0 : source.producer == Producer::kSiluMul ? 1.5 : 0.8;
}

int64_t SourceReader::tile_elements() const {
  if (source_.producer == Producer::kNone && source_.x.col_stride == 1) return INT32_MAX;
  return kBufferBytes / (stages_second() ? 2 : 1) / source_.x.element_bytes();
}

void SourceReader::begin(const Window& patch) {
  if (source_.producer != Producer::kRmsNorm || patch.col != 0) return;
  first_row_ = patch.row;
  for (int64_t row = 0; row < patch.rows; ++row) {
    norm_factors_[row] = norm_factor(source_.x.cols, source_.eps,
                                     [&](float factor) { return sum_squares(patch.batch, patch.row + row, factor); });
  }
}

Matrix SourceReader::read(const Window& tile, bool is_last) {
  if (source_.producer == Producer::kNone) return with_contiguous_rows(tile.in(source_.x), buffer_);
  const Matrix values{buffer_, source_.x.dtype, tile.rows, tile.cols, tile.cols};
  produce(tile, values, is_last);
  return values;
}

void SourceReader::write(const Window& tile, const Matrix& to) {
  const Matrix values = contiguous_stand_in(to, buffer_);
  produce(tile, values, true);
  copy(values, to);
}

Matrix SourceReader::second_of(const Window& tile) {
  if (source_.second.data == nullptr) return {};
  return with_contiguous_rows(tile.in(source_.second), buffer_ + kBufferBytes / 2);
}

void SourceReader::produce(const Window& tile, const Matrix& to, bool is_last) {
  const Matrix x = with_contiguous_rows(tile.in(source_.x), buffer_);
  const Matrix second = second_of(tile);
  if (source_.producer == Producer::kSiluMul) {
    // Adding -0 keeps the sign of a zero.
    constexpr Gating kSiluMul{.up_offset = -0.0f, .rounds_activation = true};
    for (int64_t row = 0; row < tile.rows; ++row) {
      kernels_.apply_gating(kSiluMul, address(x, row, 0), address(second, row, 0), x.dtype, x.cols,
                            address(to, row, 0));
    }
    return;
  }
  float staged_weight[kStagedCols];
  const Matrix weight = with_contiguous_rows(window(source_.weight, 0, tile.col, 1, tile.cols), staged_weight);
  for (int64_t row = 0; row < tile.rows; ++row) {
    kernels_.normalize({address(x, row, 0), address(second, row, 0), x.dtype, x.cols},
                       norm_factors_[tile.row - first_row_ + row], weight.data, weight.dtype, address(to, row, 0),
                       is_last);
  }
  if (is_last && stages_second()) copy(second, tile.in(source_.second));
}

double SourceReader::sum_squares(int64_t batch, int64_t row, float factor) {
  double sum = 0;
  for (int64_t col = 0; col < source_.x.cols; col += kNormRunCols) {
    const Window run{batch, row, col, 1, kNormRunCols};
    const Matrix x = with_contiguous_rows(run.in(source_.x), buffer_);
    sum += kernels_.sum_squares({x.data, second_of(run).data, x.dtype, x.cols}, factor);
  }
  return sum;
}

}  // namespace octad::cpu

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "reference/reference.h"

namespace octad::reference {
namespace {

// A row may be produced many times, but only the last may update the residual.
std::vector<float> produce_row(const Source& source, int64_t batch, int64_t row, bool updates_residual) {
  const Matrix x = source.x[batch];
  const Matrix second = source.second[batch];
  std::vector<float> values(x.cols);
  double squares = 0;
  for (int64_t col = 0; col < x.cols; ++col) {
    float value = x.load(row, col);
    if (source.producer == Producer::kSiluMul) {
      value = rounded_to(x.dtype, rounded_to(x.dtype, value / (1 + std::exp(-value))) * second.load(row, col));
    } else if (second.data != nullptr) {
      value += second.load(row, col);
      if (updates_residual) second.store(row, col, value);
    }
    values[col] = value;
    squares += double{value} * value;
  }
  if (source.producer != Producer::kRmsNorm) return values;
  const auto factor = static_cast<float>(1 / std::sqrt(squares / static_cast<double>(x.cols) + source.eps));
  for (int64_t col = 0; col < x.cols; ++col) {
    values[col] = rounded_to(x.dtype, values[col] * factor * source.weight.load(0, col));
  }
  return values;
}

// The blocks of one row of the grid of scales, in `batches` matrices that share it.
void quantize_block_row(const Quantization& q, int64_t first_batch, int64_t batches, int64_t block_row) {
  const QuantizedStack& out = q.out;
  const auto for_each_value = [&](bool is_last_pass, const auto& visit) {
    if (out.codes.rows == 0 || out.codes.cols == 0) return;
    for (int64_t batch = first_batch; batch < first_batch + batches; ++batch) {
      const int64_t end = std::min((block_row + 1) * out.block_rows, q.live_rows(batch));
      for (int64_t row = block_row * out.block_rows; row < end; ++row) {
        const std::vector<float> values = produce_row(q.source, batch, row, is_last_pass);
        for (int64_t col = 0; col < out.codes.cols; ++col) {
          visit(values[col], col / out.block_cols, *out.codes[batch].at<uint8_t>(row, col));
        }
      }
    }
  };
  std::vector<uint32_t> amax_bits(out.scales.cols);
  for_each_value(false, [&](float value, int64_t block, uint8_t& /*code*/) {
    amax_bits[block] = std::max(amax_bits[block], q.rule.magnitude_bits(value));
  });
  if (q.row_counts.data != nullptr && batches == 1 && block_row * out.block_rows >= q.live_rows(first_batch)) return;
  std::vector<float> inverses;
  for (int64_t block = 0; block < out.scales.cols; ++block) {
    const float scale = q.scale(amax_bits[block], first_batch, block_row, block);
    out.scales.store(first_batch, block_row, block, scale);
    inverses.push_back(q.factor(amax_bits[block], scale));
  }
  for_each_value(true, [&](float value, int64_t block, uint8_t& code) {
    code = q.rule.code(rounded_to(q.rule.multiplies ? q.source.x.dtype : DType::kFloat32, value * inverses[block]));
  });
}

template <class Visit>
void for_each_index(int64_t batches, int64_t rows, int64_t cols, const Visit& visit) {
  if (rows == 0 || cols == 0) return;
  for (int64_t batch = 0; batch < batches; ++batch) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t col = 0; col < cols; ++col) visit(batch, row, col);
    }
  }
}

void rotate(const Rotation& rotation, const Stack& heads) {
  const int64_t pairs = rotation.table.cols / 2;
  for_each_index(heads.batches, heads.rows, pairs, [&](int64_t token, int64_t head, int64_t pair) {
    const int64_t position = rotation.table_row(token);
    const float cos = position < 0 ? NAN : rotation.table.load(position, pair);
    const float sin = position < 0 ? NAN : rotation.table.load(position, pairs + pair);
    const int64_t first = rotation.pairs_neighbours ? 2 * pair : pair;
    const int64_t second = rotation.pairs_neighbours ? first + 1 : first + pairs;
    const float u = heads[token].load(head, first);
    const float v = heads[token].load(head, second);
    heads[token].store(head, first, u * cos - v * sin);
    heads[token].store(head, second, v * cos + u * sin);
  });
}

}  // namespace

void quantize(const Quantization& quantization) {
  const QuantizedStack& out = quantization.out;
  if (out.shares_scales()) return quantize_block_row(quantization, 0, out.codes.batches, 0);
  for (int64_t batch = 0; batch < out.codes.batches; ++batch) {
    for (int64_t row = 0; row < out.scales.rows; ++row) {
      if (out.scales.has_row(row)) quantize_block_row(quantization, batch, 1, row);
    }
  }
}

void dequantize(const QuantizedStack& q, const Stack& out) {
  for_each_index(out.batches, out.rows, out.cols, [&](int64_t batch, int64_t row, int64_t col) {
    if (!q.shifts_after_scaling) return out[batch].store(row, col, q.value(batch, row, col));
    const float scale = q.scales.load(batch, q.block_row(row), q.block_col(col));
    const float shift = rounded_to(out.dtype, q.zero(batch, q.block_row(row), q.block_col(col)) * scale);
    out[batch].store(row, col,
                     rounded_to(out.dtype, q.code_value(*q.codes[batch].at<uint8_t>(row, col)) * scale) - shift);
  });
}

void quantize(const WeightQuantization& quantization) {
  const Stack& x = quantization.x;
  for (int64_t batch = 0; batch < x.batches && quantization.finds_global_scale; ++batch) {
    uint32_t amax_bits = 0;
    for_each_index(1, x.rows, x.cols, [&](int64_t /*batch*/, int64_t row, int64_t col) {
      amax_bits = std::max(amax_bits, WeightRule::finite_magnitude_bits(x[batch].load(row, col)));
    });
    *quantization.found_global_scale(batch) = WeightRule::global_scale(amax_bits);
  }
  quantization.quantize_each_block();
}

void check_ranges(const RangeCheck& check) {
  for (int part = 0; part < RangeCheck::kParts; ++part) {
    const auto [batches, rows, cols] = check.extents(part);
    int64_t& first = check.findings[part] = -1;
    for_each_index(batches, rows, cols, [&](int64_t batch, int64_t row, int64_t col) {
      if (first < 0 && !check.is_in_range(part, batch, row, col)) first = check.index(part, batch, row, col);
    });
  }
}

void pack_bits(const BitStreams& streams) {
  for_each_index(streams.words.batches, streams.words.rows, streams.words.cols,
                 [&](int64_t batch, int64_t row, int64_t col) { streams.pack_word(batch, row, col); });
}

void unpack_bits(const BitStreams& streams) {
  for_each_index(streams.codes.batches, streams.codes.rows, streams.codes.cols,
                 [&](int64_t batch, int64_t row, int64_t col) { streams.unpack_code(batch, row, col); });
}

void convert(const Conversion& conversion) {
  const QuantizedStack& to = conversion.to;
  for_each_index(to.codes.batches, to.scales.rows, to.scales.cols,
                 [&](int64_t batch, int64_t row, int64_t col) { conversion.copy_scale(batch, row, col); });
  if (!conversion.writes_codes()) return;
  for_each_index(to.codes.batches, to.codes.rows, to.codes.cols, [&](int64_t batch, int64_t row, int64_t col) {
    const uint8_t code = *conversion.from.codes[batch].at<uint8_t>(row, col);
    *to.codes[batch].at<uint8_t>(row, col) = conversion.recodes() ? fnuz_from_e4m3(code) : code;
  });
}

void rms_norm(const Source& source, const Stack& out) {
  for_each_index(out.batches, out.rows, 1, [&](int64_t batch, int64_t row, int64_t /*col*/) {
    const std::vector<float> values = produce_row(source, batch, row, true);
    for (int64_t col = 0; col < out.cols; ++col) out[batch].store(row, col, values[col]);
  });
}

void normalize(const Normalization& norm) {
  for_each_index(norm.x.batches, norm.x.rows, 1, [&](int64_t batch, int64_t row, int64_t /*col*/) {
    std::vector<float> terms(norm.x.cols);
    for (int64_t col = 0; col < norm.x.cols; ++col) {
      terms[col] = norm.x[batch].load(row, col);
      if (norm.residual.data != nullptr) terms[col] += norm.residual[batch].load(row, col);
      if (norm.addend.data != nullptr) terms[col] += norm.addend[batch].load(row, col);
    }
    const auto measured = std::span(terms).first(norm.measured_cols);
    const auto count = static_cast<double>(norm.measured_cols);
    const double mean = norm.centres ? std::accumulate(measured.begin(), measured.end(), 0.0) / count : 0;
    double squares = 0;
    for (const float term : measured) squares += (term - mean) * (term - mean);
    const auto factor = static_cast<float>(1 / std::sqrt(squares / count + norm.eps));
    for (int64_t col = 0; col < norm.x.cols; ++col) {
      const float weight = norm.weight.data == nullptr ? 1 : norm.weight.load(0, col);
      const float value = norm.weighted(static_cast<float>(terms[col] - mean), factor, weight);
      norm.out[batch].store(row, col, norm.bias.data == nullptr ? value : value + norm.bias.load(0, col));
      if (norm.sum.data != nullptr) norm.sum[batch].store(row, col, terms[col]);
    }
  });
}

void rotary(const Rotation& rotation) {
  rotate(rotation, rotation.query);
  rotate(rotation, rotation.key);
}

}  // namespace octad::reference

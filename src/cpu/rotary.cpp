// The driver of `rotary`, and its table.
#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

#include "cpu/backend.h"
#include "cpu/parallel.h"
#include "cpu/row_kernels.h"
#include "cpu/views.h"

namespace octad::cpu {
namespace {

constexpr double kCyclesPerElement = 0.6;
constexpr double kCyclesPerTableEntry = 30;

// What is turned at a time.
constexpr int64_t kTilePairs = 128;
constexpr int64_t kTileHeads = 32;

// Turns the pairs from `first` on, up to a tile's, in any heads of one token.
class Turner {
 public:
  Turner(const RowKernels& kernels, const Rotation& rotation) : kernels_(kernels), rotation_(rotation) {}

  void begin(int64_t token, int64_t first) {
    first_ = first;
    pairs_ = std::min(kTilePairs, half() - first);
    const int64_t position = rotation_.table_row(token);
    read_table(position, first, cos_);
    read_table(position, half() + first, sin_);
    if (!rotation_.pairs_neighbours) return;
    for (int64_t pair = pairs_ - 1; pair >= 0; --pair) {
      cos_[2 * pair] = cos_[2 * pair + 1] = cos_[pair];
      sin_[2 * pair + 1] = sin_[pair];
      sin_[2 * pair] = -sin_[pair];
    }
  }

  void turn(const Matrix& heads) {
    for (int64_t head = 0; head < heads.rows; head += kTileHeads) {
      if (rotation_.pairs_neighbours) {
        const Matrix own = window(heads, head, 2 * first_, kTileHeads, 2 * pairs_);
        const Matrix x = with_contiguous_rows(own, staged_);
        kernels_.rotate_neighbours(x, cos_, sin_);
        copy(x, own);
        continue;
      }
      const Matrix lower = window(heads, head, first_, kTileHeads, pairs_);
      const Matrix upper = window(heads, head, half() + first_, kTileHeads, pairs_);
      const Matrix u = with_contiguous_rows(lower, staged_);
      const Matrix v = with_contiguous_rows(upper, staged_ + kTileHeads * kTilePairs);
      kernels_.rotate_halves(u, v, cos_, sin_);
      copy(u, lower);
      copy(v, upper);
    }
  }

 private:
  [[nodiscard]] int64_t half() const { return rotation_.table.cols / 2; }

  void read_table(int64_t position, int64_t col, float* to) {
    if (position < 0) {
      std::fill_n(to, pairs_, NAN);
      return;
    }
    const Matrix entries = with_contiguous_rows(window(rotation_.table, position, col, 1, pairs_), staged_);
    kernels_.convert(entries.data, entries.dtype, to, DType::kFloat32, pairs_, 1);
  }

  const RowKernels& kernels_;
  const Rotation& rotation_;
  int64_t first_ = 0;
  int64_t pairs_ = 0;
  float cos_[2 * kTilePairs] = {};
  float sin_[2 * kTilePairs] = {};
  alignas(kCacheLineBytes) float staged_[2 * kTileHeads * kTilePairs];
};

// Each pair's angle for one position. Pairs that turn often within the original length keep theirs, slow ones have it
// divided by the factor, and a ramp joins the two.
std::vector<float> yarn_frequencies(const Yarn& yarn, int64_t width) {
  const auto d = static_cast<double>(width);
  const auto pair_that_turns = [&](double times) {
    const double period = static_cast<double>(yarn.original_positions) / times;
    return d * std::log(period / (2 * std::numbers::pi)) / (2 * std::log(yarn.base));
  };
  const double low = std::max(std::floor(pair_that_turns(yarn.beta_fast)), 0.0);
  double high = std::min(std::ceil(pair_that_turns(yarn.beta_slow)), d - 1);
  if (high == low) high += 0.001;

  std::vector<float> frequencies(width / 2);
  for (int64_t pair = 0; pair < width / 2; ++pair) {
    const auto index = static_cast<float>(pair);
    const float power = std::pow(static_cast<float>(yarn.base), 2 * index / static_cast<float>(d));
    const float ramp = std::clamp((index - static_cast<float>(low)) / static_cast<float>(high - low), 0.0f, 1.0f);
    const float kept = (1 - ramp) * static_cast<float>(yarn.extrapolation_factor);
    frequencies[pair] = 1 / (static_cast<float>(yarn.factor) * power) * (1 - kept) + 1 / power * kept;
  }
  return frequencies;
}

float yarn_amplitude(const Yarn& yarn) {
  const auto gain = [&](double mscale) { return yarn.factor <= 1 ? 1 : 0.1 * mscale * std::log(yarn.factor) + 1; };
  return static_cast<float>(gain(yarn.mscale) / gain(yarn.mscale_all_dim) * yarn.attention_factor);
}

}  // namespace

void rotary(Isa isa, const Rotation& rotation) {
  const int64_t tokens = rotation.query.batches;
  const int64_t elements = tokens * (rotation.query.rows + rotation.key.rows) * rotation.table.cols;
  parallel_for(tokens, threads_for(kCyclesPerElement * static_cast<double>(elements)), [&](int64_t begin, int64_t end) {
    Turner turner(row_kernels_of(isa), rotation);
    for (int64_t token = begin; token < end; ++token) {
      for (int64_t first = 0; 2 * first < rotation.table.cols; first += kTilePairs) {
        turner.begin(token, first);
        turner.turn(rotation.query[token]);
        turner.turn(rotation.key[token]);
      }
    }
  });
}

void fill_rotary_table(const Yarn& yarn, const Matrix& table) {
  const std::vector<float> frequencies = yarn_frequencies(yarn, table.cols);
  const float amplitude = yarn_amplitude(yarn);
  const int64_t pairs = table.cols / 2;
  const int threads = threads_for(kCyclesPerTableEntry * static_cast<double>(table.rows * table.cols));
  parallel_for(table.rows, threads, [&](int64_t begin, int64_t end) {
    for (int64_t position = begin; position < end; ++position) {
      for (int64_t pair = 0; pair < pairs; ++pair) {
        const float angle = static_cast<float>(position) * frequencies[pair];
        table.store(position, pair, std::cos(angle) * amplitude);
        table.store(position, pairs + pair, std::sin(angle) * amplitude);
      }
    }
  });
}

}  // namespace octad::cpu

// The driver of quantizing weights. A thread takes whole blocks: the rule itself gives each its scale and zero point,
// and micro-kernels do all that touches the elements.
#include <algorithm>

#include "cpu/backend.h"
#include "cpu/scales.h"

namespace octad::cpu {
namespace {

constexpr double kAmaxCyclesPerElement = 0.15;
constexpr double kCyclesPerElement = 1.5;
constexpr double kSearchCyclesPerElement = 12;

struct Staging {
  Staging() {}  // NOLINT(modernize-use-equals-default): that would fill it with zeros.

  alignas(kCacheLineBytes) float elements[kStagedElements];
};

void find_global_scales(const RowKernels& kernels, const WeightQuantization& q) {
  for (int64_t batch = 0; batch < q.x.batches; ++batch) *q.found_global_scale(batch) = WeightRule::global_scale(0);
  const Patches patches({.batches = q.x.batches, .rows = q.x.rows, .cols = q.x.cols, .is_staged = q.x.col_stride != 1});
  patches.share_out(
      kAmaxCyclesPerElement, [] { return Staging(); },
      [&](Staging& staging, const Window& patch) {
        const Matrix x = with_contiguous_rows(patch.in(q.x), staging.elements);
        uint32_t amax_bits = 0;
        for (int64_t row = 0; row < x.rows; ++row) {
          kernels.raise_group_amax(address(x, row, 0), x.dtype, x.cols, kWholeExtent, true, &amax_bits);
        }
        const float own = WeightRule::global_scale(amax_bits);
        update_atomically(*q.found_global_scale(patch.batch), [&](float scale) { return std::max(scale, own); });
      });
}

// One thread's steps for a patch. It holds the entries of the patch's blocks in row-major order.
class WeightQuantizer {
 public:
  WeightQuantizer(const RowKernels& kernels, const WeightQuantization& q, const Patches& patches)
      : kernels_(kernels), q_(q), patches_(patches), batches_(q.block(0, 0, 0).batches) {}

  void quantize(const Window& patch) {
    patch_ = patch;
    blocks_ = patches_.blocks_of(patch);
    held_ = {};
    std::fill_n(reaches_, blocks_.rows * blocks_.cols, Reach{});
    for_each_tile(patch, [&](const Window& tile) {
      for (int64_t row = tile.row; row < tile.row + tile.rows; ++row) {
        kernels_.widen_reaches(values(row, tile.col), tile.cols, q_.out.block_cols, reaches_ + first_entry(row));
      }
    });
    write_scales_and_zeros();
    for_each_tile(patch, [&](const Window& tile) { encode(tile); });
  }

 private:
  [[nodiscard]] int64_t first_entry(int64_t row) const { return (row - patch_.row) / q_.out.block_rows * blocks_.cols; }

  // Of the tile that is held, as float32.
  float* values(int64_t row, int64_t col) { return floats_ + (row - held_.row) * held_.cols + (col - held_.col); }

  // Calls `body(tile)` while that tile is held. A patch of one tile is read only once.
  template <class Body>
  void for_each_tile(Window area, const Body& body) {
    if (batches_ == 1 && held_.rows == patch_.rows && held_.cols == patch_.cols) return body(area);
    for (; area.batch < patch_.batch + batches_; ++area.batch) {
      patches_.for_each_tile(area, kStagedElements, [&](const Window& tile) {
        held_ = tile;
        const Matrix x = with_contiguous_rows(tile.in(q_.x), staging_.elements);
        for (int64_t row = 0; row < x.rows; ++row) {
          kernels_.convert(address(x, row, 0), x.dtype, values(tile.row + row, tile.col), DType::kFloat32, x.cols, 1);
        }
        body(tile);
      });
    }
  }

  void write_scales_and_zeros() {
    const WeightRule rule = q_.rule;
    int64_t entry = 0;
    for (int64_t down = blocks_.row; down < blocks_.row + blocks_.rows; ++down) {
      const float global = q_.out.global_scale(patch_.batch, down * q_.out.block_rows);
      for (int64_t across = blocks_.col; across < blocks_.col + blocks_.cols; ++across, ++entry) {
        if (rule.fills_range && reaches_[entry].above == 0) {
          reaches_[entry] = q_.up_to_largest(q_.block(patch_.batch, down, across), LoneThread{}, reaches_[entry]);
        }
        const Encoding by = rule.searches ? search(q_.block(patch_.batch, down, across), reaches_[entry], global)
                                          : rule.encoding(reaches_[entry], global, 0);
        scales_[entry] = by.scale;
        inverses_[entry] = by.inverse;
        zeros_[entry] = by.zero;
        q_.store_zero(patch_.batch, down, across, by.zero);
      }
    }
    std::fill_n(scales_ + entry, kSpareEntries, 1.0f);
    std::fill_n(inverses_ + entry, kSpareEntries, 0.0f);
    std::fill_n(zeros_ + entry, kSpareEntries, 0.0f);
    store_scales(q_.out.scales, blocks_, scales_);
  }

  Encoding search(const WeightQuantization::Block& block, Reach reach, float global) {
    Search found{Levels::of(q_.rule.element), global, WeightRule::error_unit(reach), {}, {}, {}, {}};
    for (int i = 0; i < WeightRule::kCandidates; ++i) {
      const Encoding by = q_.rule.encoding(reach, global, i);
      found.scales[i] = by.scale;
      found.inverses[i] = by.inverse;
      found.zeros[i] = by.zero;
    }
    for_each_tile({block.batch, block.row, block.col, block.rows, block.cols}, [&](const Window& tile) {
      for (int64_t row = tile.row; row < tile.row + tile.rows; ++row) {
        kernels_.add_errors(values(row, tile.col), tile.cols, found);
      }
    });
    for (int i = 0; i < WeightRule::kCandidates; ++i)
      found.errors[i] = WeightRule::cost(i, found.errors[i], block.count());
    const int64_t best = std::ranges::min_element(found.errors) - found.errors;
    return {found.scales[best], found.inverses[best], found.zeros[best]};
  }

  // It overwrites the tile's values.
  void encode(const Window& tile) {
    const Matrix codes = contiguous_stand_in(tile.in(q_.out.codes), staging_.elements);
    for (int64_t row = tile.row; row < tile.row + tile.rows; ++row) {
      float* x = values(row, tile.col);
      auto* to = codes.at<uint8_t>(row - tile.row, 0);
      const int64_t entry = first_entry(row);
      const GroupFactors inverses{inverses_ + entry, q_.out.block_cols};
      if (q_.rule.has_float8_codes()) {
        kernels_.encode(q_.rule.float8_rule(), x, DType::kFloat32, tile.cols, inverses, to, 0);
      } else {
        if (q_.rule.takes_quotients()) {
          kernels_.divide(q_.rule, x, tile.cols, {scales_ + entry, q_.out.block_cols});
        } else {
          kernels_.scale(x, DType::kFloat32, x, DType::kFloat32, tile.cols, inverses);
        }
        kernels_.encode_levels(q_.rule.element, x, tile.cols, {zeros_ + entry, q_.out.block_cols}, to);
      }
    }
    copy(codes, tile.in(q_.out.codes));
  }

  const RowKernels& kernels_;
  const WeightQuantization& q_;
  const Patches& patches_;
  // The matrices that a block spans.
  int64_t batches_;
  Window patch_;
  Window blocks_;
  Window held_;
  Reach reaches_[kMaxPatchBlocks];
  float scales_[kPatchEntries];
  float inverses_[kPatchEntries];
  float zeros_[kPatchEntries];
  alignas(kCacheLineBytes) float floats_[kStagedElements + kSpareEntries];
  // Strided values on their way in, and strided codes on their way out.
  Staging staging_;
};

}  // namespace

void quantize(Isa isa, const WeightQuantization& quantization) {
  const RowKernels& kernels = row_kernels_of(isa);
  const Stack& x = quantization.x;
  const QuantizedStack& out = quantization.out;
  if (quantization.finds_global_scale) find_global_scales(kernels, quantization);
  if (x.batches == 0 || x.rows == 0 || x.cols == 0) return quantization.quantize_each_block();
  const Patches patches({.batches = quantization.grids(),
                         .rows = x.rows,
                         .cols = x.cols,
                         .block_rows = out.block_rows,
                         .block_cols = out.block_cols,
                         .is_staged = x.col_stride != 1 || out.codes.col_stride != 1,
                         .keeps_blocks_whole = true});
  patches.share_out(
      quantization.rule.searches ? kSearchCyclesPerElement : kCyclesPerElement,
      [&] { return WeightQuantizer(kernels, quantization, patches); },
      [](WeightQuantizer& quantizer, const Window& patch) { quantizer.quantize(patch); });
}

}  // namespace octad::cpu

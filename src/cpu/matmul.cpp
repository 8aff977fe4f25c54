// The driver of the product. For each pass of tokens, and each task that a thread takes:
//
//   for each block of K                  the task's sums stay in L1 or L2
//     for each tile of panels            the block's activations stay in L2
//       streaming: multiply all tokens
//       blocked:   multiply a first tile of tokens, keep the decoded weights in L1, then multiply the other tiles
//   add the bias, round and store
//
// One thread sums an output over all of K, in the same order for both methods and any tile. So the bits depend neither
// on the number of threads nor on the other tokens. `Method::kDot` has an order of its own, and is not planned in
// batch-invariant mode.
#include <algorithm>

#include "cpu/activations.h"
#include "cpu/backend.h"
#include "cpu/panels.h"
#include "cpu/parallel.h"
#include "cpu/plan.h"
#include "cpu/views.h"

namespace octad::cpu {
namespace {

// What the tasks of one pass share. `out` holds the rows of that pass.
struct Pass {
  const Kernels& kernels;
  const Product& product;
  const Plan& plan;
  const Activations& activations;
  Matrix out;
};

// One thread's tiles, which live on its stack so that the workspace does not depend on the number of threads.
class Worker {
 public:
  explicit Worker(const Pass& pass) : pass_(pass), kernels_(pass.kernels), plan_(pass.plan), w_(pass.product.w) {}

  void run_task(int64_t first_token, int64_t first_panel) {
    first_token_ = first_token;
    first_panel_ = first_panel;
    tokens_ = static_cast<int>(std::min<int64_t>(plan_.task_tokens, pass_.out.rows - first_token));
    panels_ =
        static_cast<int>(std::min<int64_t>(plan_.task_panels, ceil_div(w_.values.rows, kPanelRows) - first_panel));
    std::fill_n(sums_, tokens_ * kSumsStride, 0.0f);
    std::fill_n(nan_rows_, kMaxTilePanels, 0);
    if (w_.packing == Packing::kCpuPanels && w_.values.cols != 0) {
      std::copy_n(packed_nan_rows(w_.values) + first_panel, panels_, nan_rows_);
    }
    if (plan_.method == Method::kDot) {
      dot_panel();
    } else {
      for (int64_t col = 0; col < w_.values.cols; col += kBlockSize) {
        for (int panel = 0; panel < panels_; panel += plan_.tile_panels) multiply_tile(panel, col);
      }
    }
    store_results();
  }

 private:
  void multiply_tile(int panel, int64_t col) {
    const int64_t cols = std::min<int64_t>(kBlockSize, w_.values.cols - col);
    Tile tile{};
    tile.activations = pass_.activations.block(col / kBlockSize, first_token_);
    tile.decoded = decoded_;
    tile.scales = scales_;
    tile.sums = sums_ + panel * kPanelRows;
    tile.depth = static_cast<int>(round_up(cols, cpu_panels::kColMultiple));
    tile.prefetch_offset_bytes = prefetch_offset(panel, col);
    for (int slot = 0; slot < plan_.tile_panels; ++slot) {
      // Past the last panel a tile repeats its first one. Those sums are never stored.
      tile.codes[slot] = panel + slot < panels_ ? find_codes(panel + slot, col, slot) : tile.codes[0];
    }
    load_scales(panel, col);
    if (plan_.method == Method::kStreaming) return kernels_.streaming[tokens_ - 1].run(tile);

    // Tiles share the tokens evenly: a short one has too few sums to keep the FMA units busy.
    const int tiles = ceil_div(tokens_, kernels_.blocked_tokens);
    const int height = tokens_ / tiles;
    const int short_tiles = tiles - tokens_ % tiles;
    for (int i = 0; i < tiles; ++i) {
      const int tokens = i < short_tiles ? height : height + 1;
      (i == 0 ? kernels_.blocked_first : kernels_.blocked_rest)[tokens - 1].run(tile);
      tile.activations += tokens * kBlockSize;
      tile.sums += tokens * kSumsStride;
    }
  }

  // Where the kernel prefetches, as it walks through a block of each panel.
  [[nodiscard]] int64_t prefetch_offset(int panel, int64_t col) const {
    const Matrix& codes = w_.values;
    if (w_.packing == Packing::kCpuPanels) {
      // The panel's next block, or after its last one the first of the next task.
      if (col + kBlockSize < codes.cols) return kPanelBlockCodes;
      return plan_.task_panels * cpu_panels::panel_bytes(codes.cols) - col * kPanelRows;
    }
    // As much of the next task's rows as this tile is of its own. They come in the order they lie in: memory is
    // slow to give a little of each of many rows.
    const int64_t done =
        (col * plan_.task_panels + panel * std::min<int64_t>(kBlockSize, codes.cols - col)) * kPanelRows;
    const int64_t row = (first_panel_ + plan_.task_panels) * kPanelRows + done / codes.cols;
    if (codes.col_stride != 1 || row >= codes.rows) return 0;
    return reinterpret_cast<intptr_t>(address(codes, row, done % codes.cols)) - reinterpret_cast<intptr_t>(gathered_);
  }

  const uint8_t* find_codes(int panel, int64_t col, int slot) {
    if (w_.packing == Packing::kCpuPanels) return packed_panel_block(w_.values, first_panel_ + panel, col);
    const Matrix block = window(w_.values, (first_panel_ + panel) * kPanelRows, col, kPanelRows, kBlockSize);
    nan_rows_[panel] |= gather_panel_block(&kernels_, block, gathered_[slot]);
    return gathered_[slot];
  }

  void dot_panel() {
    const Matrix& codes = w_.values;
    const int64_t first_row = first_panel_ * kPanelRows;
    DotTile tile{};
    tile.activations = pass_.activations.block(0, 0);
    tile.scale_stride = w_.scales.col_stride;
    tile.cols = codes.cols;
    tile.prefetch_offset_bytes = kDotRows * codes.row_stride;
    bool saw_nan = false;
    for (int done = 0; done < kPanelRows && first_row + done < codes.rows; done += kDotRows) {
      for (int slot = 0; slot < kDotRows; ++slot) {
        const int64_t row = std::min(first_row + done + slot, codes.rows - 1);
        tile.codes[slot] = codes.at<uint8_t>(row, 0);
        tile.scales[slot] = w_.scale_at(row, 0);
      }
      tile.sums = sums_ + done;
      saw_nan |= kernels_.dot[tokens_ - 1](tile);
    }
    // Packing finds the rows that it was in.
    for (int64_t col = 0; saw_nan && col < codes.cols; col += kBlockSize) find_codes(0, col, 0);
  }

  void load_scales(int panel, int64_t col) {
    static_assert(kBlockSize % kSumsStride == 0, "a tile lies within one square block");
    const int64_t row = (first_panel_ + panel) * kPanelRows;
    const float* first = w_.scale_at(row, col / kBlockSize);
    if (w_.block_rows != 1) return std::fill(scales_, scales_ + kSumsStride, float{*first});
    const int64_t last = w_.values.rows - 1 - row;
    for (int64_t i = 0; i < plan_.tile_panels * kPanelRows; ++i) {
      scales_[i] = first[std::min(i, last) * w_.scales.row_stride];
    }
  }

  void store_results() const {
    const int64_t first_col = first_panel_ * kPanelRows;
    const Matrix out = window(pass_.out, first_token_, first_col, tokens_, int64_t{panels_} * kPanelRows);
    float staging[kSumsStride];
    float addends[kSumsStride] = {};
    if (pass_.product.has_bias()) {
      const Matrix bias = with_contiguous_rows(window(pass_.product.bias, 0, first_col, 1, out.cols), staging);
      kernels_.rows->convert(bias.data, bias.dtype, addends, DType::kFloat32, bias.cols, 1.0f);
    }
    for (int panel = 0; panel < panels_; ++panel) {
      for (int row = 0; nan_rows_[panel] >> row != 0; ++row) {
        if ((nan_rows_[panel] >> row & 1) != 0) addends[panel * kPanelRows + row] = float_from_bits(kFloatNanBits);
      }
    }
    for (int64_t token = 0; token < tokens_; ++token) {
      const Matrix row = window(out, token, 0, 1, out.cols);
      const Matrix to = contiguous_stand_in(row, staging);
      kernels_.finish(sums_ + token * kSumsStride, pass_.activations.factor(first_token_ + token), addends, to.data,
                      to.dtype, static_cast<int>(to.cols));
      copy(to, row);
    }
  }

  const Pass& pass_;
  const Kernels& kernels_;
  const Plan& plan_;
  const ScaledMatrix& w_;

  int64_t first_token_ = 0;
  int64_t first_panel_ = 0;
  int tokens_ = 0;
  int panels_ = 0;
  RowMask nan_rows_[kMaxTilePanels];

  alignas(kCacheLineBytes) float scales_[kSumsStride];
  alignas(kCacheLineBytes) uint8_t gathered_[kMaxTilePanels][kPanelBlockCodes];
  alignas(kCacheLineBytes) float decoded_[kMaxDecodedPanels * kPanelBlockCodes];
  alignas(kCacheLineBytes) float sums_[kMaxTaskTokens * kSumsStride];
};

void run_pass(const Pass& pass) {
  const Plan& plan = pass.plan;
  const int64_t across = ceil_div(ceil_div(pass.out.cols, kPanelRows), plan.task_panels);
  parallel_for(ceil_div(pass.out.rows, plan.task_tokens) * across, plan.threads, [&](int64_t begin, int64_t end) {
    Worker worker(pass);
    for (int64_t task = begin; task < end; ++task) {
      worker.run_task(task / across * plan.task_tokens, task % across * plan.task_panels);
    }
  });
}

Plan plan_for(const Kernels& kernels, const Product& product, const Context& context) {
  return make_plan(kernels, product, threads_for(estimate_cycles(kernels, product)), context.batch_invariant);
}

}  // namespace

size_t matmul_workspace_bytes(Isa /*isa*/, const Product& product, const Context& /*context*/) {
  return Activations::workspace_bytes(tokens_per_pass(product), product.k());
}

void matmul(Isa isa, const Product& product, const Context& context) {
  const Kernels& kernels = *kernels_of(isa);
  const Plan plan = plan_for(kernels, product, context);
  const ColumnOrder order = plan.method == Method::kDot ? ColumnOrder::kEvenThenOdd : ColumnOrder::kPlain;
  for (int64_t first = 0; first < product.m(); first += plan.pass_tokens) {
    const Matrix out = window(product.out, first, 0, plan.pass_tokens, product.n());
    const Activations activations(kernels, product.a, first, out.rows, order, context.workspace);
    run_pass({kernels, product, plan, activations, out});
  }
}

std::string explain_matmul(Isa isa, const Product& product, const Context& context) {
  const Kernels& kernels = *kernels_of(isa);
  return std::string(name(isa)) + " " + describe(kernels, product, plan_for(kernels, product, context));
}

}  // namespace octad::cpu

// The driver of the product. For each pass of tokens, and each task that a thread takes:
//
//   for each block of K                  the task's sums stay in L1 or L2
//     for each tile of panels            the block's activations stay in L2
//       streaming: multiply all tokens
//       blocked:   decode into L1, then multiply tile after tile of tokens
//   add the bias, round and store
//
// One thread sums an output over all of K, in an order that no plan changes. So the bits depend neither on the number
// of threads nor on the other tokens.
#include <algorithm>
#include <limits>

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
    for (int64_t col = 0; col < w_.values.cols; col += kBlockSize) {
      for (int panel = 0; panel < panels_; panel += plan_.tile_panels) multiply_tile(panel, col);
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
    tile.sums = sums_ + int64_t{panel} * kPanelRows;
    tile.depth = static_cast<int>(round_up(cols, cpu_panels::kColMultiple));
    tile.prefetch_offset_bytes = packed_prefetch_offset(col);
    for (int slot = 0; slot < plan_.tile_panels; ++slot) {
      // Past the last panel a tile repeats its first one. Those sums are never stored.
      const bool exists = panel + slot < panels_;
      tile.codes[slot] = exists ? find_codes(panel + slot, col, slot) : tile.codes[0];
      load_scales(exists ? panel + slot : panel, col, scales_ + int64_t{slot} * kPanelRows);
    }
    if (plan_.method == Method::kStreaming) return kernels_.streaming[tokens_ - 1].run(tile);

    kernels_.decode.run(tile);
    for (int left = tokens_; left > 0;) {
      // The last two tiles share their tokens evenly: a short one has too few sums to keep the FMA units busy.
      const int most = kernels_.blocked_tokens;
      const int tokens = left <= most ? left : std::min(most, ceil_div(left, 2));
      kernels_.blocked[tokens - 1].run(tile);
      tile.activations += int64_t{tokens} * kBlockSize;
      tile.sums += int64_t{tokens} * kSumsStride;
      left -= tokens;
    }
  }

  // To the panel's next block, or from its last one to the first of the next task.
  [[nodiscard]] int64_t packed_prefetch_offset(int64_t col) const {
    if (w_.packing == Packing::kStrided) return 0;
    if (col + kBlockSize < w_.values.cols) return kPanelBlockCodes;
    return plan_.task_panels * cpu_panels::panel_bytes(w_.values.cols) - col * kPanelRows;
  }

  const uint8_t* find_codes(int panel, int64_t col, int slot) {
    const Matrix& codes = w_.values;
    if (w_.packing == Packing::kCpuPanels) return packed_panel_block(codes, first_panel_ + panel, col);
    const int64_t ahead =
        col + kBlockSize < codes.cols ? kBlockSize : plan_.task_panels * codes.row_stride * kPanelRows - col;
    const Matrix block = window(codes, (first_panel_ + panel) * kPanelRows, col, kPanelRows, kBlockSize);
    nan_rows_[panel] |= gather_panel_block(&kernels_, block, ahead, gathered_[slot]);
    return gathered_[slot];
  }

  void load_scales(int panel, int64_t col, float* scales) const {
    const int64_t row = (first_panel_ + panel) * kPanelRows;
    const float* first = w_.scale_at(row, col / kBlockSize);
    if (w_.block_rows != 1) return std::fill(scales, scales + kPanelRows, *first);
    const int64_t last = std::min<int64_t>(kPanelRows, w_.values.rows - row) - 1;
    for (int64_t i = 0; i < kPanelRows; ++i) scales[i] = first[std::min(i, last) * w_.scales.row_stride];
  }

  void store_results() const {
    const int64_t first_col = first_panel_ * kPanelRows;
    const Matrix out = window(pass_.out, first_token_, first_col, tokens_, int64_t{panels_} * kPanelRows);
    float staging[kSumsStride];
    float addends[kSumsStride] = {};
    if (pass_.product.has_bias()) {
      const Matrix bias = with_contiguous_rows(window(pass_.product.bias, 0, first_col, 1, out.cols), staging);
      kernels_.convert(bias.data, bias.dtype, addends, DType::kFloat32, bias.cols, 1.0f);
    }
    for (int panel = 0; panel < panels_; ++panel) {
      for (int row = 0; nan_rows_[panel] >> row != 0; ++row) {
        if ((nan_rows_[panel] >> row & 1) != 0)
          addends[panel * kPanelRows + row] = std::numeric_limits<float>::quiet_NaN();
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
  alignas(kCacheLineBytes) float decoded_[2 * kPanelBlockCodes];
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

Plan plan_for(const Kernels& kernels, const Product& product) {
  return make_plan(kernels, product, threads_for(estimate_cycles(kernels, product)));
}

}  // namespace

size_t matmul_workspace_bytes(Isa /*isa*/, const Product& product, const Context& /*context*/) {
  return Activations::workspace_bytes(tokens_per_pass(product), product.k());
}

void matmul(Isa isa, const Product& product, const Context& context) {
  const Kernels& kernels = *kernels_of(isa);
  const Plan plan = plan_for(kernels, product);
  for (int64_t first = 0; first < product.m(); first += plan.pass_tokens) {
    const Matrix out = window(product.out, first, 0, plan.pass_tokens, product.n());
    run_pass({kernels, product, plan, Activations(kernels, product.a, first, out.rows, context.workspace), out});
  }
}

std::string explain_matmul(Isa isa, const Product& product, const Context& /*context*/) {
  const Kernels& kernels = *kernels_of(isa);
  return std::string(name(isa)) + " " + describe(kernels, product, plan_for(kernels, product));
}

}  // namespace octad::cpu

// The driver of the product. For each pass of tokens, and each task that a thread takes:
//
//   for each segment of K                the task's sums stay in L1 or L2
//     for each tile of panels            the segment's activations stay in L2
//       streaming: multiply all tokens
//       blocked:   multiply a first tile of tokens, keep the decoded weights in L1, then multiply the other tiles
//       matrix:    decode the weights into L1, then multiply all tokens
//   add the bias, round and store
//
// One thread sums an output over all of K, in the same order for the first two methods and any tile. So the bits depend
// neither on the number of threads nor on the other tokens. `Method::kDot` and `Method::kMatrix` have orders of their
// own, and in batch-invariant mode are planned only for integers.
#include <algorithm>
#include <type_traits>

#include "cpu/activations.h"
#include "cpu/backend.h"
#include "cpu/parallel.h"
#include "cpu/plan.h"
#include "cpu/task_groups.h"
#include "cpu/task_weights.h"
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
template <class Weights>
class Worker {
 public:
  template <class Source>
  Worker(const Pass& pass, const Source& w)
      : pass_(pass),
        kernels_(pass.kernels),
        plan_(pass.plan),
        multiplier_(*pass.plan.multiplier),
        activations_(pass.activations),
        w_(pass.product.w),
        weights_(pass.kernels, w, plan_) {}

  void run_task(int64_t first_token, int64_t first_panel) {
    first_token_ = first_token;
    first_panel_ = first_panel;
    tokens_ = static_cast<int>(std::min<int64_t>(plan_.task_tokens, pass_.out.rows - first_token));
    panels_ =
        static_cast<int>(std::min<int64_t>(plan_.task_panels, ceil_div(w_.values.rows, kPanelRows) - first_panel));
    std::fill_n(sums_, tokens_ * kSumsStride, 0.0f);
    if (multiplier_.operand == DType::kInt8) std::fill_n(carried_, tokens_ * kSumsStride, 0);
    weights_.start_task(first_panel, panels_);
    if (plan_.method == Method::kDot) {
      dot_panel();
    } else {
      for (const Segment& segment : activations_.segments()) multiply_segment(segment);
    }
    if constexpr (std::is_same_v<Weights, TaskGroups>) weights_.apply_global_scales(sums_, tokens_);
    store_results();
  }

 private:
  void multiply_segment(const Segment& segment) {
    weights_.move_to(segment);
    // Integer spills must be in before a run ends. Those of fixed point wait until the codes have arrived in L1.
    const bool spills_last = multiplier_.operand == kFixedPoint;
    if (multiplier_.add_spills != nullptr && !spills_last) add_spills(segment);
    for (int panel = 0; panel < panels_; panel += plan_.tile_panels) {
      Tile tile;
      describe(segment, panel, tile);
      multiply_tile(tile);
    }
    if (spills_last) add_spills(segment);
  }

  OCTAD_INLINE void describe(const Segment& segment, int panel, Tile& tile) {
    weights_.describe(segment, panel, tile);
    tile.activations = activations_.words(segment, first_token_);
    tile.decoded = decoded_;
    tile.token_scales = activations_.token_scales(segment, first_token_);
    tile.token_scale_stride = static_cast<int>(pass_.out.rows);
    tile.sums = sums_ + panel * kPanelRows;
    tile.carried = carried_ + panel * kPanelRows;
  }

  void add_spills(const Segment& segment) {
    const Spills spills = activations_.spills(segment, first_token_, tokens_, panels_);
    if (spills.begin == spills.end) return;
    Tile tile;
    describe(segment, 0, tile);
    multiplier_.add_spills(tile, spills);
  }

  void multiply_tile(Tile& tile) const {
    if (activations_.suit_subnormals()) return multiplier_.subnormal(tile);
    if (plan_.method == Method::kStreaming) return multiplier_.streaming[tokens_ - 1].run(tile);
    if (plan_.method == Method::kMatrix) return multiplier_.matrix(tile, tokens_);

    // Tiles share the tokens evenly: a short one has too few sums to keep the FMA units busy.
    const int tiles = ceil_div(tokens_, multiplier_.blocked_tokens);
    const int height = tokens_ / tiles;
    const int short_tiles = tiles - tokens_ % tiles;
    for (int i = 0; i < tiles; ++i) {
      const int tokens = i < short_tiles ? height : height + 1;
      (i == 0 ? multiplier_.blocked_first : multiplier_.blocked_rest)[tokens - 1].run(tile);
      tile.activations += tokens * kChunkWords;
      tile.sums += tokens * kSumsStride;
      tile.carried += tokens * kSumsStride;
      if (tile.token_scales != nullptr) tile.token_scales += tokens;
    }
  }

  void dot_panel() {
    const Matrix& codes = w_.values;
    const int64_t first_row = first_panel_ * kPanelRows;
    DotTile tile = activations_.dot_tile();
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
      saw_nan |= multiplier_.dot[tokens_ - 1](tile);
    }
    if (!saw_nan) return;
    // Packing finds the rows that it was in.
    for (const Segment& segment : activations_.segments()) weights_.move_to(segment);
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
      const RowMask nan_rows = weights_.nan_rows(panel);
      for (int row = 0; nan_rows >> row != 0; ++row) {
        if ((nan_rows >> row & 1) != 0) addends[panel * kPanelRows + row] = float_from_bits(kFloatNanBits);
      }
    }
    for (int64_t token = 0; token < tokens_; ++token) {
      const Matrix row = window(out, token, 0, 1, out.cols);
      const Matrix to = contiguous_stand_in(row, staging);
      kernels_.finish(sums_ + token * kSumsStride, activations_.factor(first_token_ + token), addends, to.data,
                      to.dtype, static_cast<int>(to.cols));
      copy(to, row);
    }
  }

  const Pass& pass_;
  const Kernels& kernels_;
  const Plan& plan_;
  const Multiplier& multiplier_;
  const Activations& activations_;
  const ScaledMatrix& w_;

  int64_t first_token_ = 0;
  int64_t first_panel_ = 0;
  int tokens_ = 0;
  int panels_ = 0;

  Weights weights_;
  alignas(kCacheLineBytes) Word decoded_[kMaxDecodedPanels * kPanelRows * kChunkWords];
  alignas(kCacheLineBytes) float sums_[kMaxTaskTokens * kSumsStride];
  alignas(kCacheLineBytes) uint32_t carried_[kMaxTaskTokens * kSumsStride];
};

template <class Weights, class Source>
void run_pass(const Pass& pass, const Source& w) {
  const Plan& plan = pass.plan;
  const int64_t across = ceil_div(ceil_div(pass.out.cols, kPanelRows), plan.task_panels);
  parallel_for(ceil_div(pass.out.rows, plan.task_tokens) * across, plan.threads, [&](int64_t begin, int64_t end) {
    Worker<Weights> worker(pass, w);
    if (plan.method == Method::kMatrix) plan.multiplier->claim();
    for (int64_t task = begin; task < end; ++task) {
      worker.run_task(task / across * plan.task_tokens, task % across * plan.task_panels);
    }
    if (plan.method == Method::kMatrix) plan.multiplier->release();
  });
}

Abilities abilities_here() { return {processor_has_dot_products(), processor_multiplies_subnormals()}; }

// A product of either kind, with the kernels that it may take here.
class Call {
 public:
  Call(Isa isa, const Product& product, const Context& context)
      : isa_(isa), product_(product), choices_(choices_for(isa, product, abilities_here())), context_(context) {}

  Call(Isa isa, const WeightOnlyProduct& product, const Context& context)
      : isa_(isa),
        product_(outline_of(product)),
        weight_only_(&product),
        choices_(choices_for(isa, product, abilities_here())),
        context_(context) {}

  [[nodiscard]] size_t workspace_bytes() const { return Activations::workspace_bytes(product_, plan_for_one()); }

  void run() const {
    const Kernels& kernels = *kernels_of(isa_);
    const Plan plan = shared_plan();
    Activations activations(*kernels.rows, product_, weight_only_, plan, context_.workspace);
    for (int64_t first = 0; first < product_.m(); first += plan.pass_tokens) {
      const Pass pass{kernels, product_, plan, activations,
                      window(product_.out, first, 0, plan.pass_tokens, product_.n())};
      activations.convert(first, pass.out.rows);
      weight_only_ != nullptr ? run_pass<TaskGroups>(pass, weight_only_->w) : run_pass<TaskWeights>(pass, product_.w);
    }
  }

  [[nodiscard]] std::string explain() const {
    const bool reorders = weight_only_ != nullptr && !weight_only_->order.is_identity();
    return std::string(name(isa_)) + " " + describe(choices_, product_, shared_plan()) +
           (reorders ? "; activations rearranged first" : "");
  }

 private:
  [[nodiscard]] Plan plan_for_one() const { return make_plan(choices_, product_, context_.batch_invariant); }

  [[nodiscard]] Plan shared_plan() const {
    const Plan plan = plan_for_one();
    return share_out(product_, plan, threads_for(estimate_cycles(product_, plan)));
  }

  Isa isa_;
  Product product_;
  const WeightOnlyProduct* weight_only_ = nullptr;
  Choices choices_;
  const Context& context_;
};

}  // namespace

size_t matmul_workspace_bytes(Isa isa, const Product& product, const Context& context) {
  return Call(isa, product, context).workspace_bytes();
}

void matmul(Isa isa, const Product& product, const Context& context) { Call(isa, product, context).run(); }

std::string explain_matmul(Isa isa, const Product& product, const Context& context) {
  return Call(isa, product, context).explain();
}

size_t matmul_workspace_bytes(Isa isa, const WeightOnlyProduct& product, const Context& context) {
  return Call(isa, product, context).workspace_bytes();
}

void matmul(Isa isa, const WeightOnlyProduct& product, const Context& context) { Call(isa, product, context).run(); }

std::string explain_matmul(Isa isa, const WeightOnlyProduct& product, const Context& context) {
  return Call(isa, product, context).explain();
}

}  // namespace octad::cpu

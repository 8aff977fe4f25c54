// The driver of the expert layer. Each step covers all experts, and has the threads that its work is worth:
//
//   sort the pairs by expert          a pair's place in that order is its row in what follows
//   multiply by `gate_up`             tokens are quantized once, and gathered as they are converted
//   apply the gating                  the hidden values replace the gate
//   multiply by `down`
//   add up each token's results       in the order of its choices
#include <algorithm>

#include "cpu/backend.h"
#include "cpu/expert_products.h"
#include "cpu/parallel.h"
#include "cpu/views.h"
#include "formats/arena.h"

namespace octad::cpu {
namespace {

constexpr double kGatingCyclesPerElement = 1.5;
constexpr double kSumCyclesPerElement = 0.25;

// The part of a token whose float32 sums stay in L1.
constexpr int64_t kSumCols = 1024;

// One of the layer's products, with the room for its quantized input and its results.
class Projection {
 public:
  Projection(const ExpertProjection& projection, const Matrix& input, int64_t pairs, Arena& arena)
      : format_(projection.activations), input_(input) {
    product_.w = projection.w;
    product_.a.values = input;
    product_.out = arena.take(input.dtype, pairs, projection.w.n());
    if (!projection.quantizes || projection.w.is_weight_only || projection.w.matrix.values.dtype != DType::kInt8)
      return;
    product_.a = {arena.take(DType::kInt8, input.rows, input.cols),
                  arena.take(DType::kFloat32, input.rows, ceil_div(input.cols, format_.block_cols)), 1,
                  format_.block_cols};
  }

  [[nodiscard]] const Matrix& out() const { return product_.out; }
  [[nodiscard]] bool quantizes() const { return product_.a.is_quantized(); }

  [[nodiscard]] ExpertProducts products(Isa isa, const Context& context) const {
    return {isa, product_, product_.out.rows, context};
  }

  // Blocks of one row need no workspace.
  void quantize_first_rows(Isa isa, int64_t rows) const {
    if (!quantizes()) return;
    const Matrix input = ExpertWeights::rows_of(input_, 0, rows);
    quantize(isa, format_.of(input, product_.tokens(0, {0, rows})), {});
  }

 private:
  const ActivationFormat& format_;
  Matrix input_;
  GroupedProduct product_{};
};

class Call {
 public:
  Call(Isa isa, const ExpertLayer& layer, const Context& context)
      : isa_(isa),
        layer_(layer),
        routing_(layer.routing),
        pairs_(routing_.tokens() * routing_.top_k()),
        arena_(context.workspace),
        ends_(take_array<int32_t>(arena_, routing_.experts)),
        tokens_of_places_(take_array<int32_t>(arena_, pairs_)),
        places_of_pairs_(take_array<int32_t>(arena_, pairs_)),
        gate_up_(layer.gate_up, layer.x, pairs_, arena_),
        hidden_(window(gate_up_.out(), 0, 0, pairs_, layer.down.w.k())),
        down_(layer.down, hidden_, pairs_, arena_),
        rest_(context) {
    rest_.workspace = arena_.rest();
  }

  [[nodiscard]] size_t workspace_bytes() const {
    return arena_.used_bytes() +
           std::max(gate_up_.products(isa_, rest_).workspace_bytes(), down_.products(isa_, rest_).workspace_bytes());
  }

  void run() const {
    const std::span ends(ends_, routing_.experts);
    sort_pairs(ends);
    if (const int64_t places = ends.back(); places != 0) {
      const auto multiply = [&](const Projection& projection, int64_t input_rows, const int32_t* input_table) {
        projection.quantize_first_rows(isa_, input_rows);
        ExpertProducts products = projection.products(isa_, rest_);
        multiply_sorted(products, ends, input_table, nullptr);
      };
      multiply(gate_up_, routing_.tokens(), tokens_of_places_);
      apply_gating(places);
      multiply(down_, places, nullptr);
    }
    add_up_results();
  }

  [[nodiscard]] std::string explain() const {
    const int64_t rows = ceil_div(pairs_, routing_.all_experts);
    const int64_t experts = std::min<int64_t>(routing_.experts, pairs_);
    const auto describe = [&](const Projection& projection) {
      return projection.products(isa_, rest_).explain(experts, rows) +
             (projection.quantizes() ? "; activations quantized first" : "");
    };
    return describe(gate_up_) + "; then down: " + describe(down_) +
           "; each expert's own number of tokens picks its kernel";
  }

 private:
  void sort_pairs(std::span<int32_t> ends) const {
    const int top_k = routing_.top_k();
    std::fill_n(places_of_pairs_, pairs_, -1);
    sort_by_expert(
        pairs_, ends, [&](int32_t pair) { return routing_.expert_of(pair / top_k, pair % top_k); },
        [&](int32_t pair, int32_t place) {
          tokens_of_places_[place] = pair / top_k;
          places_of_pairs_[pair] = place;
        });
  }

  void apply_gating(int64_t places) const {
    const RowKernels& kernels = row_kernels_of(isa_);
    const int threads = threads_for(kGatingCyclesPerElement * static_cast<double>(places * hidden_.cols));
    parallel_for(places, threads, [&](int64_t begin, int64_t end) {
      for (int64_t place = begin; place < end; ++place) {
        kernels.apply_gating(layer_.gating, address(hidden_, place, 0), address(gate_up_.out(), place, hidden_.cols),
                             hidden_.dtype, hidden_.cols, address(hidden_, place, 0));
      }
    });
  }

  void add_up_results() const {
    const Matrix& out = layer_.out;
    const int64_t across = ceil_div(out.cols, kSumCols);
    const int threads = threads_for(kSumCyclesPerElement * static_cast<double>(pairs_ * out.cols));
    parallel_for(out.rows * across, threads, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) add_up_part(task / across, task % across * kSumCols);
    });
  }

  void add_up_part(int64_t token, int64_t col) const {
    const RowKernels& kernels = row_kernels_of(isa_);
    const Matrix out = window(layer_.out, token, col, 1, kSumCols);
    alignas(kCacheLineBytes) float sums[kSumCols];
    std::fill_n(sums, out.cols, 0.0f);
    for (int choice = 0; choice < routing_.top_k(); ++choice) {
      const int32_t place = places_of_pairs_[token * routing_.top_k() + choice];
      if (place < 0) continue;
      const Matrix& results = down_.out();
      const float weight = routing_.weights.load(token, choice) * routing_.weight_factor;
      kernels.add_weighted(address(results, place, col), results.dtype, out.cols, weight, sums);
    }
    float staging[kSumCols];
    const Matrix to = contiguous_stand_in(out, staging);
    kernels.convert(sums, DType::kFloat32, to.data, to.dtype, to.cols, 1.0f);
    copy(to, out);
  }

  Isa isa_;
  const ExpertLayer& layer_;
  const Routing& routing_;
  int64_t pairs_;

  // The parts of the workspace, in order.
  Arena arena_;
  int32_t* ends_;
  int32_t* tokens_of_places_;
  // -1 for a pair whose expert the layer does not have.
  int32_t* places_of_pairs_;
  Projection gate_up_;
  Matrix hidden_;
  Projection down_;
  // With what is left for the products.
  Context rest_;
};

}  // namespace

size_t experts_workspace_bytes(Isa isa, const ExpertLayer& layer, const Context& context) {
  return Call(isa, layer, context).workspace_bytes();
}

void experts(Isa isa, const ExpertLayer& layer, const Context& context) { Call(isa, layer, context).run(); }

std::string explain_experts(Isa isa, const ExpertLayer& layer, const Context& context) {
  return Call(isa, layer, context).explain();
}

}  // namespace octad::cpu

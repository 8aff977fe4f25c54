#include "cpu/plan.h"

#include <algorithm>

namespace octad::cpu {
namespace {

// With fewer, threads would wait long for the one that has the last task.
constexpr int64_t kTasksPerThread = 8;

// With fewer, decoding the weights for each task costs more than the better balance gains.
constexpr int kLeastTaskTokens = 48;

// Decoding a vector of weights takes about as long as this many FMAs.
constexpr double kDecodeCostFmas = 3;

// The size of equal parts of `count`, none above `most`, in whole multiples where there are several.
int64_t even_share(int64_t count, int64_t most, int64_t multiple) {
  return std::min(round_up(ceil_div(count, ceil_div(count, most)), multiple), count);
}

std::string count_of(int64_t count, const std::string& noun) {
  return std::to_string(count) + " " + noun + (count == 1 ? "" : "s");
}

}  // namespace

int64_t tokens_per_pass(const Product& product) { return even_share(product.m(), kMaxTaskTokens, kMaxTileTokens); }

double estimate_cycles(const Kernels& kernels, const Product& product) {
  const double vectors = static_cast<double>(product.n() * (product.k() + 1)) / kernels.lanes;
  return vectors * (static_cast<double>(tokens_per_pass(product)) + kDecodeCostFmas) / 2;
}

Plan make_plan(const Kernels& kernels, const Product& product, int threads, bool batch_invariant) {
  const int tokens = static_cast<int>(tokens_per_pass(product));
  const bool has_plain_rows = product.w.packing == Packing::kStrided && product.w.values.col_stride == 1;
  if (has_plain_rows && tokens <= kernels.dot_tokens && product.k() != 0 && !batch_invariant) {
    return {Method::kDot, threads, tokens, tokens, 1, 1};
  }
  if (tokens <= kernels.streaming_tokens) {
    const int panels = kernels.streaming[tokens - 1].panels;
    return {Method::kStreaming, threads, tokens, tokens, panels, panels};
  }

  Plan plan{Method::kBlocked, threads, tokens, tokens, kMaxTilePanels, kernels.blocked_first[0].panels};
  const auto has_too_few_tasks = [&] {
    const int64_t across = ceil_div(ceil_div(product.n(), kPanelRows), plan.task_panels);
    return threads > 1 && across * ceil_div(tokens, plan.task_tokens) < threads * kTasksPerThread;
  };
  while (has_too_few_tasks() && plan.task_panels > plan.tile_panels) plan.task_panels /= 2;
  while (has_too_few_tasks() && plan.task_tokens >= 2 * kLeastTaskTokens) {
    plan.task_tokens = round_up(ceil_div(plan.task_tokens, 2), kernels.blocked_tokens);
  }
  return plan;
}

std::string describe(const Kernels& kernels, const Product& product, const Plan& plan) {
  std::string text = plan.method == Method::kBlocked ? "blocked" : "streaming";
  text += ": tasks of " + count_of(plan.task_tokens, "token") + " by " +
          count_of(plan.task_panels * kPanelRows, "row") + " on " + count_of(plan.threads, "thread") + "; ";
  const std::string limit = count_of(kernels.streaming_tokens, "token");
  switch (plan.method) {
    case Method::kStreaming: text += "the sums of up to " + limit + " fit in registers"; break;
    case Method::kBlocked: text += "more than " + limit + " share each decoded tile of weights through L1"; break;
    case Method::kDot: text += "up to " + count_of(kernels.dot_tokens, "token") + " take dot products with the rows";
  }
  if (product.w.packing == Packing::kStrided) {
    text += plan.method == Method::kDot ? ", which are not packed" : "; the weights are packed on the way";
  }
  if (product.quantize_a) text += "; activations stay unquantized, since a CPU has no FP8 arithmetic";
  return text;
}

}  // namespace octad::cpu

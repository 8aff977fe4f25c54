#include "cpu/plan.h"

#include <algorithm>

namespace octad::cpu {
namespace {

// With fewer, threads would wait long for the one that has the last task.
constexpr int kTasksPerThread = 8;

// With fewer, decoding the weights for each task costs more than the better balance gains.
constexpr int kLeastTaskTokens = 48;

// Fetching and decoding a weight takes a core about this long.
constexpr double kCyclesPerWeight = 0.15;

// Narrower blocks would leave most of a matrix register empty.
constexpr int kLeastMatrixCols = 32;

// The size of equal parts of `count`, none above `most`, in whole multiples where there are several.
int64_t even_share(int64_t count, int64_t most, int64_t multiple) {
  return std::min(round_up(ceil_div(count, ceil_div(count, most)), multiple), count);
}

std::string count_of(int64_t count, const std::string& noun) {
  return std::to_string(count) + " " + noun + (count == 1 ? "" : "s");
}

bool sums_integers(const Product& product) { return product.a.values.dtype == DType::kInt8; }

const Multiplier* pick(const Multipliers& all, Coding coding, bool has_dot_products) {
  if (coding == Coding::kE4M3) return &all.e4m3;
  const LevelMultipliers& levels = has_dot_products && all.level_dots != nullptr ? *all.level_dots : *all.levels;
  return coding == Coding::kUInt4 ? &levels.uint4 : coding == Coding::kUInt8 ? &levels.uint8 : &levels.e2m1;
}

const Multiplier* pick(const Multipliers& all, const AnyProduct& product, bool has_dot_products) {
  if (product.grouped) return pick(all, product.grouped->coding, has_dot_products);
  if (sums_integers(product)) return has_dot_products && all.integer_dots != nullptr ? all.integer_dots : all.integers;
  switch (product.w.values.dtype) {
    case DType::kE4M3: return &all.e4m3;
    case DType::kE4M3Fnuz: return &all.fnuz;
    case DType::kFloat16: return &all.float16;
    case DType::kBFloat16: return &all.bfloat16;
    default: return &all.int8;
  }
}

bool has_blocks_of_whole_lines(const ScaledMatrix& side) {
  return side.block_cols % kCacheLineBytes == 0 || side.block_cols >= side.values.cols;
}

bool suits_dot_products(const Product& product) {
  const ScaledMatrix& w = product.w;
  return w.packing == Packing::kStrided && w.values.col_stride == 1 && product.k() != 0 &&
         has_blocks_of_whole_lines(w) && (!sums_integers(product) || has_blocks_of_whole_lines(product.a));
}

bool suits_matrices(const Product& product) {
  const ScaledMatrix& a = product.a;
  if (product.w.block_cols < kLeastMatrixCols || product.w.values.dtype == DType::kFloat16) return false;
  // bfloat16 holds every code, but not every float16 or float32.
  return a.is_quantized() ? a.block_cols >= kLeastMatrixCols : a.values.dtype == DType::kBFloat16;
}

}  // namespace

Choices choices_for(Isa isa, const AnyProduct& product, Abilities abilities) {
  const Multiplier* vector = pick(kernels_of(isa)->multipliers, product, abilities.has_dot_products);
  const Multipliers* matrix = matrix_multipliers_of(isa);
  return {vector, matrix != nullptr && suits_matrices(product) ? pick(*matrix, product, false) : nullptr,
          abilities.multiplies_subnormals && vector->subnormal != nullptr};
}

Plan make_plan(const Choices& choices, const Product& product, int64_t rows, bool batch_invariant) {
  const Multiplier* vector = choices.vector;
  const int tokens = static_cast<int>(even_share(rows, kMaxTaskTokens, kMaxTileTokens));
  // Integer sums are exact in any order.
  const bool may_reorder = !batch_invariant || sums_integers(product);
  if (may_reorder && tokens <= vector->dot_tokens && suits_dot_products(product)) {
    return {vector, Method::kDot, 1, tokens, tokens, kMaxTilePanels, 1};
  }
  if (tokens <= vector->streaming_tokens) {
    const int panels = vector->streaming[tokens - 1].panels;
    return {vector, Method::kStreaming, 1, tokens, tokens, panels, panels, tokens == 1 && choices.has_subnormal};
  }
  if (may_reorder && choices.matrix != nullptr && tokens > vector->blocked_tokens) {
    return {choices.matrix, Method::kMatrix, 1, tokens, tokens, kMaxTilePanels, kMaxDecodedPanels};
  }
  return {vector, Method::kBlocked, 1, tokens, tokens, kMaxTilePanels, vector->blocked_first[0].panels};
}

double estimate_cycles(const Product& product, const Plan& plan) {
  const auto weights = static_cast<double>(product.n() * (product.k() + 1));
  return weights * (static_cast<double>(plan.pass_tokens) / plan.multiplier->terms_per_cycle + kCyclesPerWeight);
}

Plan share_out(const Product& product, Plan plan, int threads, double part) {
  plan.threads = threads;
  const auto has_too_few_tasks = [&] {
    const int64_t across = ceil_div(ceil_div(product.n(), kPanelRows), plan.task_panels);
    const int64_t tasks = across * ceil_div(plan.pass_tokens, plan.task_tokens);
    return threads > 1 && static_cast<double>(tasks) < threads * kTasksPerThread * part;
  };
  while (has_too_few_tasks() && plan.task_panels > plan.tile_panels) plan.task_panels /= 2;
  while (has_too_few_tasks() && plan.task_tokens >= 2 * kLeastTaskTokens) {
    plan.task_tokens = round_up(ceil_div(plan.task_tokens, 2), plan.multiplier->blocked_tokens);
  }
  return plan;
}

std::string describe(const Choices& choices, const Product& product, const Plan& plan) {
  const Multiplier& vector = *choices.vector;
  std::string text = plan.method == Method::kMatrix    ? "matrix"
                     : plan.method == Method::kBlocked ? "blocked"
                                                       : "streaming";
  text += ": tasks of " + count_of(plan.task_tokens, "token") + " by " +
          count_of(plan.task_panels * kPanelRows, "row") + " on " + count_of(plan.threads, "thread") + ", with " +
          plan.multiplier->name + "; ";
  const std::string limit = count_of(vector.streaming_tokens, "token");
  switch (plan.method) {
    case Method::kStreaming: text += "the sums of up to " + limit + " fit in registers"; break;
    case Method::kDot:
      text += "up to " + count_of(vector.dot_tokens, "token") + " take dot products with the rows";
      break;
    default: text += "more than " + limit + " share each decoded tile of weights through L1";
  }
  if (product.w.packing == Packing::kStrided) {
    text += plan.method == Method::kDot ? ", which are not packed" : "; the weights are packed on the way";
  }
  if (product.quantize_a && product.w.values.dtype != DType::kInt8) {
    text += "; activations stay unquantized, since a CPU has no FP8 arithmetic";
  }
  return text;
}

}  // namespace octad::cpu

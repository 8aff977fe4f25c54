#include "cuda/sm80/plan.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cuda/alignment.h"

namespace octad::cuda::sm80 {
namespace {

// The kernel keeps offsets along a packed panel in 32 bits.
constexpr int kMostTerms = 1 << 23;

// After how many terms a side's scales change; 0 if they never do.
int scale_period(const ScaledMatrix& q) { return q.is_quantized() && q.block_cols < q.values.cols ? q.block_cols : 0; }

int common_period(const Product& product) { return std::gcd(scale_period(product.a), scale_period(product.w)); }

Operands operands_of(const Product& product) {
  const bool by_int8 = product.w.values.dtype == DType::kInt8;
  switch (product.a.values.dtype) {
    case DType::kFloat16: return by_int8 ? Operands::kFloat16ByInt8 : Operands::kFloat16ByFloat8;
    case DType::kBFloat16: return by_int8 ? Operands::kBFloat16ByInt8 : Operands::kBFloat16ByFloat8;
    case DType::kInt8:
      return common_period(product) == 0 && product.k() <= kMostIntegerTerms ? Operands::kInt8Rows
                                                                             : Operands::kInt8Blocks;
    default: return Operands::kFloat8;
  }
}

Operands operands_of(const GroupedWeights& w) {
  switch (w.coding) {
    case Coding::kUInt4: return w.group_cols >= kBlockSize ? Operands::kByUInt4 : Operands::kByUInt4Finely;
    case Coding::kUInt8: return Operands::kByUInt8;
    case Coding::kE4M3: return Operands::kByE4M3;
    default: return Operands::kByE2M1;
  }
}

// Each octet of tokens has its own first addend among the warps that split K, so beyond two their order shows.
bool sums_alike(const Tile& tile, const Tile& other) {
  return tile.warps.terms <= 2 && tile.warps.terms == other.warps.terms && tile.block.terms == other.block.terms;
}

bool is_legal(const Problem& problem, const Tile& tile) {
  if (tile.operands != problem.operands) return false;
  // Unscaled, integer sums are the same however they are split.
  if (tile.scales_last()) return true;
  if (tile.has_runs() && tile.splits_k() && tile.warp().terms % run_terms(problem, tile) != 0) return false;
  const auto is_kin = [&](const Tile& other) { return other.operands == tile.operands; };
  return !problem.batch_invariant || sums_alike(tile, *std::find_if(kTiles.rbegin(), kTiles.rend(), is_kin));
}

// The constants of the estimate are a least-squares fit to times on an H100, of the tiles for plain codes on 15 layer
// shapes with 1 to 4096 tokens. A fit of their own chooses no better among the tiles with units. On other GPUs they
// only rank the tiles.
constexpr double kLaunchUs = 1.4;
constexpr double kShareOfMemoryRate = 0.86;
// For each block that an SM runs after another: its start, and each round trip of its ring.
constexpr double kBlockUs = 1.7;
constexpr double kLatencyUs = 0.71;
// What an SM spends on an output, and on a byte from L2.
constexpr double kOutputUs = 7.8e-5;
constexpr double kCopiedByteUs = 9.3e-6;

// What an SM spends on one term of a tile. The H100 issues little else during an mma, so these add up.
double term_us(const Tile& tile) {
  constexpr double kInt8RowsProductUs = 1.1e-7;
  constexpr double kOtherProductUs = 3.3e-7;
  constexpr double kReadByteUs = 4.0e-6;
  constexpr double kDecodedCodeUs = 2.1e-5;
  const int weights_read = tile.block.rows * tile.warps.tokens;
  const int tokens_read = tile.block.tokens * tile.warps.rows;
  const int decoded = tile.has_integer_sums() ? 0 : weights_read + (tile.has_float_tokens() ? 0 : tokens_read);
  return tile.block.tokens * tile.block.rows * (tile.scales_last() ? kInt8RowsProductUs : kOtherProductUs) +
         (weights_read + tokens_read * tile.token_term_bytes()) * kReadByteUs + decoded * kDecodedCodeUs;
}

// Limits that overlap, but not perfectly.
double soft_maximum(std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += time * time * time * time;
  return std::sqrt(std::sqrt(sum));
}

}  // namespace

bool has_whole_chunks(const Matrix& matrix) {
  return has_aligned_rows(matrix, kChunkBytes) && matrix.cols * matrix.element_bytes() % kChunkBytes == 0;
}

std::string_view obstacle(const Product& product) {
  if (product.k() == 0) return "K is 0";
  if (product.k() > kMostTerms) return "K is above 2^23";
  if (product.a.values.dtype == DType::kFloat32) return "the activations are float32";
  const int period = common_period(product);
  if (period % kStepTerms != 0) return "scales change within a step of 32 terms";
  if (product.a.values.dtype == DType::kInt8 && period != scale_period(product.a) &&
      period != scale_period(product.w)) {
    return "the blocks of neither side lie within the other's";
  }
  if (product.w.packing == Packing::kStrided && !has_whole_chunks(product.w.values)) {
    return "the weights' rows are not contiguous, or do not start and end at multiples of 16 bytes";
  }
  return {};
}

std::string_view obstacle(const WeightOnlyProduct& product) {
  return product.a.dtype == DType::kFloat32 ? "the activations are float32" : "";
}

std::string_view obstacle(const GroupedProduct& product) {
  const ExpertWeights& w = product.w;
  if (w.is_weight_only) return obstacle(weight_only_form(product));
  if (const std::string_view reason = obstacle(dense_form(product)); !reason.empty()) return reason;
  return w.experts == 1 || w.stride_bytes % kChunkBytes == 0 ? "" : "the experts do not start at multiples of 16 bytes";
}

Problem problem_of(const Product& product, bool batch_invariant) {
  return {.m = static_cast<int>(product.m()),
          .n = static_cast<int>(product.n()),
          .k = static_cast<int>(product.k()),
          .operands = operands_of(product),
          .scale_period = common_period(product),
          .batch_invariant = batch_invariant};
}

Problem problem_of(const WeightOnlyProduct& product, bool batch_invariant) {
  return {.m = static_cast<int>(product.out.rows),
          .n = static_cast<int>(product.out.cols),
          .k = static_cast<int>(product.w.cols),
          .operands = operands_of(product.w),
          .batch_invariant = batch_invariant};
}

int run_terms(const Problem& problem, const Tile& tile) {
  const int period = problem.scale_period;
  // Tensor cores round float sums toward zero, which over a long run adds up to more than float32's own error.
  if (!tile.has_integer_sums()) return std::gcd(period, tile.warp().terms);
  return period != 0 && period <= kMostIntegerTerms ? period : std::gcd(period, kMostIntegerTerms);
}

int64_t count_blocks(const Problem& problem, const Tile& tile) {
  return ceil_div<int64_t>(problem.m, tile.block.tokens) * ceil_div<int64_t>(problem.n, tile.block.rows);
}

std::vector<int> legal_instances(const Problem& problem) {
  std::vector<int> instances;
  for (int instance = 0; instance < static_cast<int>(kTiles.size()); ++instance) {
    if (is_legal(problem, kTiles.at(instance))) instances.push_back(instance);
  }
  return instances;
}

double estimate_us(const Problem& problem, const Tile& tile, const DeviceProperties& device) {
  const int at_once =
      std::clamp(device.shared_bytes_per_sm / (tile.shared_bytes() + kReservedSharedBytes), 1, tile.blocks_per_sm);
  // Of the busiest SM.
  const auto blocks = static_cast<double>(ceil_div(count_blocks(problem, tile), device.sm_count));
  const double rounds = std::ceil(blocks / at_once);
  const double k = problem.k;
  const double bytes_per_weight = static_cast<double>(tile.weight_bytes()) / (tile.block.rows * tile.block.terms);
  const double bytes_per_term =
      tile.block.rows * bytes_per_weight + std::min(problem.m, tile.block.tokens) * tile.token_term_bytes();
  const double loop_us =
      soft_maximum({problem.n * k * bytes_per_weight / (device.memory_bytes_per_us * kShareOfMemoryRate),
                    blocks * k * term_us(tile), blocks * k * bytes_per_term * kCopiedByteUs,
                    rounds * std::ceil(k / tile.block.terms) / (tile.stages - 1) * kLatencyUs});
  return kLaunchUs + loop_us + blocks * tile.block.tokens * tile.block.rows * kOutputUs + rounds * kBlockUs;
}

int choose_instance(const Problem& problem, const DeviceProperties& device) {
  return std::ranges::min(legal_instances(problem), {},
                          [&](int instance) { return estimate_us(problem, kTiles.at(instance), device); });
}

Operands operands_of(const GroupedProduct& product) {
  if (product.w.is_weight_only) return operands_of(product.w.grouped);
  if (!has_float_weights(product)) return operands_of(dense_form(product));
  return product.a.values.dtype == DType::kFloat16 ? Operands::kFloat16 : Operands::kBFloat16;
}

// A small tile takes an expert's rows in several turns. That pays until the large one would be more than a third full.
int choose_grouped_instance(Operands operands, const Spread& spread) {
  int chosen = -1;
  for (int instance = 0; instance < static_cast<int>(kGroupedTiles.size()); ++instance) {
    const Tile& tile = kGroupedTiles.at(instance);
    if (tile.operands == operands && (chosen < 0 || 3 * spread.usual_rows > tile.block.tokens)) chosen = instance;
  }
  return chosen;
}

std::string describe(const Tile& tile) {
  return std::to_string(tile.block.tokens) + " tokens x " + std::to_string(tile.block.rows) + " rows, " +
         std::to_string(tile.stages) + " stages of " + std::to_string(tile.block.terms) + " terms" +
         (tile.splits_k() ? ", K split among " + std::to_string(tile.warps.terms) + " warps" : "");
}

}  // namespace octad::cuda::sm80

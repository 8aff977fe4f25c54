#include "cpu/expert_products.h"

#include <algorithm>

namespace octad::cpu {
namespace {

// A wave has room for about this many tokens, whose activations then still lie in L3 when their tasks come.
constexpr int64_t kWaveTokens = 2 * int64_t{kMaxTaskTokens};

bool are_same(const Rows& a, const Rows& b) {
  if (a.table == nullptr || b.table == nullptr || a.count != b.count) return false;
  return std::equal(a.table + a.first, a.table + a.first + a.count, b.table + b.first);
}

}  // namespace

ExpertProducts::ExpertProducts(Isa isa, const GroupedProduct& product, int64_t rows, const Context& context)
    : isa_(isa),
      product_(product),
      context_(context),
      first_(product_of(0)),
      choices_(choices_here(isa, first_)),
      most_passes_(std::min(rows, kMostPasses)),
      workspace_bytes_(size_workspace(rows)) {}

// With all rows, of which a pass picks its own.
AnyProduct ExpertProducts::product_of(int expert) const {
  const RowRange all{0, product_.a.values.rows};
  const ScaledMatrix a = product_.tokens(expert, all);
  const ExpertWeights& w = product_.w;
  return w.is_weight_only ? AnyProduct(w.weight_only_product(expert, a.values, product_.out))
                          : AnyProduct(w.product(expert, a, product_.out));
}

Plan ExpertProducts::plan_for(int64_t rows) const {
  return make_plan(choices_, first_, rows, context_.batch_invariant);
}

// Any pass has to fit. The largest is the last of its method, since each method lays out its tokens in its own way.
size_t ExpertProducts::size_workspace(int64_t rows) const {
  const auto bytes_for = [&](int64_t tokens) { return Activations::workspace_bytes(first_, plan_for(tokens)); };
  const Multiplier& vector = *choices_.vector;
  size_t bytes = bytes_for(1) * std::min(rows, kWaveTokens);
  for (const int tokens : {vector.dot_tokens, vector.streaming_tokens, vector.blocked_tokens, kMaxTaskTokens}) {
    bytes = std::max(bytes, bytes_for(std::clamp<int64_t>(tokens, 1, rows)));
  }
  return bytes;
}

void ExpertProducts::add(int expert, const Rows& a_rows, const Rows& out_rows) {
  if (a_rows.count == 0) return;
  // Passes point to their activations, which therefore may not move.
  activations_.reserve(most_passes_);
  passes_.reserve(most_passes_);
  const AnyProduct product = product_of(expert);
  const Plan plan = plan_for(a_rows.count);
  for (int64_t done = 0; done < a_rows.count; done += plan.pass_tokens) {
    const int64_t count = std::min(plan.pass_tokens, a_rows.count - done);
    if (passes_.size() == most_passes_) finish();
    const Activations* activations = activations_for(product, plan, {a_rows.first + done, count, a_rows.table});
    passes_.push_back({product, plan, activations, {out_rows.first + done, count, out_rows.table}});
  }
}

// Experts with the same tokens share them, unless each has an order of columns of its own.
const Activations* ExpertProducts::activations_for(const AnyProduct& product, const Plan& plan, const Rows& rows) {
  const auto same = std::ranges::find_if(passes_, [&](const Pass& pass) {
    return pass.plan.method == plan.method && are_same(pass.activations->rows(), rows);
  });
  if (same != passes_.end() && !product.order.has_tables) return same->activations;
  const size_t bytes = Activations::workspace_bytes(product, plan);
  if (taken_bytes_ + bytes > workspace_bytes_) finish();
  void* memory = static_cast<char*>(context_.workspace) + taken_bytes_;
  taken_bytes_ += bytes;
  return &activations_.emplace_back(row_kernels_of(isa_), product, plan, rows, memory);
}

void ExpertProducts::finish() {
  if (passes_.empty()) return;
  run_passes(*kernels_of(isa_), activations_, passes_);
  activations_.clear();
  passes_.clear();
  taken_bytes_ = 0;
}

std::string ExpertProducts::explain(int64_t experts, int64_t rows) const {
  const Plan plan = plan_for(rows);
  const int64_t passes = std::min(experts * ceil_div(rows, plan.pass_tokens), kWaveTokens / plan.pass_tokens);
  return explain_passes(isa_, first_, plan, std::min(passes, kMostPasses));
}

void multiply_sorted(ExpertProducts& products, std::span<const int32_t> ends, const int32_t* a_table,
                     const int32_t* out_table) {
  int expert = 0;
  int32_t first = 0;
  for (const int32_t end : ends) {
    products.add(expert++, {first, end - first, a_table}, {first, end - first, out_table});
    first = end;
  }
  products.finish();
}

}  // namespace octad::cpu

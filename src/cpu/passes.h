// The scheduler of products. A dense one gives it a pass at a time, and experts give it the passes of many at once.
#pragma once

#include <span>
#include <string>

#include "cpu/activations.h"
#include "cpu/any_product.h"
#include "cpu/plan.h"

namespace octad::cpu {

/// The most that run together. A thread walks along them to find its tasks.
constexpr int64_t kMostPasses = 128;

/// Up to `kMaxTaskTokens` tokens of a product.
struct Pass {
  AnyProduct product;
  /// It comes as the plan for one thread.
  Plan plan;
  const Activations* activations;
  /// Where the tokens' results go in `product.out`.
  Rows out_rows;
};

/// Converts the activations, and then shares out the tasks of all passes together. Passes may have the same
/// activations.
void run_passes(const Kernels& kernels, std::span<Activations> activations, std::span<Pass> passes);

/// The kernels that a product may take on this processor.
Choices choices_here(Isa isa, const AnyProduct& product);

/// What happens to a pass of that plan, if it runs beside others like it that make `count` in all.
std::string explain_passes(Isa isa, const AnyProduct& product, const Plan& plan, int64_t count);

}  // namespace octad::cpu

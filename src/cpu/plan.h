// How a product is cut up: a pure function of its shape, the kernels and the number of threads.
#pragma once

#include <cstdint>
#include <string>

#include "cpu/kernels.h"
#include "formats/operands.h"

namespace octad::cpu {

/// The most tokens in a task. One block of their activations stays in L2 while the task's panels pass over it, and
/// they are enough to make the decoding of those panels a small cost.
constexpr int kMaxTaskTokens = 264;

enum class Method : uint8_t {
  /// Decodes weights as they arrive, with the sums of all tokens in registers.
  kStreaming,
  /// Keeps the decoded weights in L1, and runs tile after tile of tokens over them.
  kBlocked,
  /// Streams too, but reads rows that are not packed as they lie. It alone sums in another order.
  kDot,
};

/// Tokens go in passes, each of which converts its activations and then shares out tasks. A task is a rectangle of
/// the output, summed over all of K by one thread.
struct Plan {
  Method method;
  int threads;
  int64_t pass_tokens;
  int task_tokens;
  int task_panels;
  /// Panels in one call of a kernel.
  int tile_panels;
};

/// `Plan::pass_tokens`, which decides the size of the workspace and does not depend on the threads.
int64_t tokens_per_pass(const Product& product);

/// About how long the product takes one core.
double estimate_cycles(const Kernels& kernels, const Product& product);

Plan make_plan(const Kernels& kernels, const Product& product, int threads, bool batch_invariant);

/// The method's name, then after a colon the plan and the reason for it.
std::string describe(const Kernels& kernels, const Product& product, const Plan& plan);

}  // namespace octad::cpu

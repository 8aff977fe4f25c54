// How a product is cut up: a pure function of its shape and formats, the kernels and the number of threads.
#pragma once

#include <cstdint>
#include <string>

#include "cpu/any_product.h"
#include "cpu/isa.h"
#include "cpu/kernels.h"

namespace octad::cpu {

/// The most tokens in a task. One segment of their activations stays in L2 while the task's panels pass over it, and
/// they are enough to make the decoding of those panels a small cost.
constexpr int kMaxTaskTokens = 264;

enum class Method : uint8_t {
  /// Decodes weights as they arrive, with the sums of all tokens in registers.
  kStreaming,
  /// Keeps the decoded weights in L1, and runs tile after tile of tokens over them.
  kBlocked,
  /// Streams too, but reads rows that are not packed as they lie. It sums floats in another order.
  kDot,
  /// Like `kBlocked`, on matrix registers. They too sum floats in an order of their own.
  kMatrix,
};

/// Tokens go in passes, each of which converts its activations and then shares out tasks. A task is a rectangle of
/// the output, summed over all of K by one thread.
struct Plan {
  const Multiplier* multiplier;
  Method method;
  int threads;
  int64_t pass_tokens;
  int task_tokens;
  int task_panels;
  /// Panels in one call of a kernel.
  int tile_panels;
  /// Whether the only token takes `Multiplier::subnormal` if its values allow.
  bool tries_subnormals = false;
};

/// The kernels that a product may take.
struct Choices {
  const Multiplier* vector;
  /// Null if the instruction set has none for these operands.
  const Multiplier* matrix;
  bool has_subnormal;
};

/// What isa.h says of a processor.
struct Abilities {
  bool has_dot_products;
  bool multiplies_subnormals;
};

Choices choices_for(Isa isa, const AnyProduct& product, Abilities abilities);

/// The plan for that many of its rows and one thread. The workspace follows from it.
Plan make_plan(const Choices& choices, const Product& product, int64_t rows, bool batch_invariant);

/// About how long a pass takes one core.
double estimate_cycles(const Product& product, const Plan& plan);

/// That plan with tasks for this many threads, of whose work a pass is that part.
Plan share_out(const Product& product, Plan plan, int threads, double part = 1);

/// The method's name, then after a colon the plan and the reason for it.
std::string describe(const Choices& choices, const Product& product, const Plan& plan);

}  // namespace octad::cpu

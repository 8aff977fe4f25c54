// A dense product is one pass of tokens after another, so its workspace holds the activations of one.
#include <algorithm>

#include "cpu/backend.h"
#include "cpu/passes.h"

namespace octad::cpu {
namespace {

class Call {
 public:
  template <class Operands>
  Call(Isa isa, const Operands& operands, const Context& context)
      : isa_(isa),
        product_(operands),
        plan_(make_plan(choices_here(isa, product_), product_, product_.m(), context.batch_invariant)),
        workspace_(context.workspace) {}

  [[nodiscard]] size_t workspace_bytes() const { return Activations::workspace_bytes(product_, plan_); }

  void run() const {
    const Kernels& kernels = *kernels_of(isa_);
    for (int64_t first = 0; first < product_.m(); first += plan_.pass_tokens) {
      const Rows rows{first, std::min(plan_.pass_tokens, product_.m() - first)};
      Activations activations(*kernels.rows, product_, plan_, rows, workspace_);
      Pass pass{product_, plan_, &activations, rows};
      run_passes(kernels, {&activations, 1}, {&pass, 1});
    }
  }

  [[nodiscard]] std::string explain() const { return explain_passes(isa_, product_, plan_, 1); }

 private:
  Isa isa_;
  AnyProduct product_;
  Plan plan_;
  void* workspace_;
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

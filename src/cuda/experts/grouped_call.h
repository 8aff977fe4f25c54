// A grouped product on one GPU: the kernel that takes it, and the steps before that kernel.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "cuda/bundles.h"
#include "cuda/runtime.h"
#include "cuda/sm90/plan.h"
#include "formats/arena.h"

namespace octad::cuda {

class GroupedCall {
 public:
  /// Takes from `arena` what it needs but for the bundles. `product` must outlive it.
  GroupedCall(int device, const GroupedProduct& product, bool batch_invariant, Arena& arena);

  /// Of the bundles that `run` needs.
  [[nodiscard]] int height() const;
  [[nodiscard]] Bundles take_bundles(Arena& arena) const;

  /// With `are_listed_early`, the kernel ahead starts only after the bundles are listed.
  void run(const Bundles& bundles, bool are_listed_early, const Queue& queue) const;

  [[nodiscard]] std::string explain() const;

 private:
  const DeviceProperties& device_;
  const GroupedProduct& product_;
  /// With the activations as the kernel loads them.
  GroupedProduct ready_;
  std::optional<sm90::Plan> plan_;
  /// Without a plan: the tile of the mma.sync kernel, unless only the general one will do.
  std::optional<int> instance_;
  std::string_view why_sm80_;
  bool arranges_values_ = false;
  bool arranges_scales_ = false;
};

}  // namespace octad::cuda

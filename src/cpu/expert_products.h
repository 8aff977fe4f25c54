// The products of many experts, each with some rows of the same activations.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>
#include <string>
#include <vector>

#include "cpu/passes.h"
#include "formats/experts.h"
#include "octad/context.h"

namespace octad::cpu {

/// Collects passes until its workspace is full, and runs those as one wave. So threads wait for one another once a
/// wave, and have tasks enough however small an expert is.
class ExpertProducts {
 public:
  /// The experts have at most `rows` in all. Of `product.groups`, nothing is read.
  ExpertProducts(Isa isa, const GroupedProduct& product, int64_t rows, const Context& context);

  [[nodiscard]] size_t workspace_bytes() const { return workspace_bytes_; }

  /// Multiplies these rows of `a` into as many of `out`, at the latest in `finish`. No two in a wave may write one row.
  void add(int expert, const Rows& a_rows, const Rows& out_rows);
  void finish();

  /// If that many experts each have that many rows.
  [[nodiscard]] std::string explain(int64_t experts, int64_t rows) const;

 private:
  [[nodiscard]] AnyProduct product_of(int expert) const;
  [[nodiscard]] Plan plan_for(int64_t rows) const;
  [[nodiscard]] size_t size_workspace(int64_t rows) const;
  const Activations* activations_for(const AnyProduct& product, const Plan& plan, const Rows& rows);

  Isa isa_;
  GroupedProduct product_;
  Context context_;
  AnyProduct first_;
  Choices choices_;
  size_t most_passes_;
  size_t workspace_bytes_;

  // The wave so far.
  std::vector<Activations> activations_;
  std::vector<Pass> passes_;
  size_t taken_bytes_ = 0;
};

/// A stable counting sort of `count` items by `expert_of(item)`, which is -1 for those to leave out. It calls
/// `put(item, place)` for the others. `ends`, with an entry for each expert, gets where its places end.
template <class ExpertOf, class Put>
void sort_by_expert(int64_t count, std::span<int32_t> ends, const ExpertOf& expert_of, const Put& put) {
  std::ranges::fill(ends, 0);
  for (int32_t item = 0; item < count; ++item) {
    if (const int expert = expert_of(item); expert >= 0) ++ends[expert];
  }
  std::exclusive_scan(ends.begin(), ends.end(), ends.begin(), 0);
  for (int32_t item = 0; item < count; ++item) {
    if (const int expert = expert_of(item); expert >= 0) put(item, ends[expert]++);
  }
}

/// Multiplies the places of that sort. A table gives each place's row; without one, that is the place itself.
void multiply_sorted(ExpertProducts& products, std::span<const int32_t> ends, const int32_t* a_table,
                     const int32_t* out_table);

}  // namespace octad::cpu

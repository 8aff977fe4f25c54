// A grouped product finds each expert's rows. Those that come with ids are sorted, so any order is as fast.
#include <algorithm>

#include "cpu/backend.h"
#include "cpu/expert_products.h"
#include "cpu/views.h"
#include "formats/arena.h"

namespace octad::cpu {
namespace {

class Call {
 public:
  Call(Isa isa, const GroupedProduct& product, const Context& context)
      : groups_(product.groups), products_(isa, product, groups_.rows, context), arena_(context.workspace) {
    arena_.take(static_cast<int64_t>(products_.workspace_bytes()));
    if (groups_.grouping != Grouping::kIds) return;
    ends_ = take_array<int32_t>(arena_, groups_.experts);
    sorted_rows_ = take_array<int32_t>(arena_, groups_.rows);
  }

  [[nodiscard]] size_t workspace_bytes() const { return arena_.used_bytes(); }

  void run() { groups_.grouping == Grouping::kIds ? run_by_ids() : run_by_ranges(); }

  [[nodiscard]] std::string explain() const {
    const int64_t rows = groups_.expected_rows > 0 ? std::min(groups_.expected_rows, groups_.rows)
                                                   : ceil_div(groups_.rows, groups_.experts);
    return products_.explain(std::min<int64_t>(groups_.experts, groups_.rows / rows), rows) +
           "; each expert's own number of rows picks its kernel";
  }

 private:
  void run_by_ids() {
    const std::span ends(ends_, groups_.experts);
    sort_by_expert(
        groups_.rows, ends, [&](int32_t row) { return groups_.expert_of(row); },
        [&](int32_t row, int32_t place) { sorted_rows_[place] = row; });
    multiply_sorted(products_, ends, sorted_rows_, sorted_rows_);
  }

  void run_by_ranges() {
    int64_t end = 0;
    for (int expert = 0; expert < groups_.experts; ++expert) {
      const auto [first, count] = groups_.range(expert);
      if (count == 0) continue;
      // Offsets that do not ascend would have two threads write one row.
      if (first < end) products_.finish();
      products_.add(expert, {first, count}, {first, count});
      end = first + count;
    }
    products_.finish();
  }

  const RowGroups& groups_;
  ExpertProducts products_;
  Arena arena_;
  int32_t* ends_ = nullptr;
  int32_t* sorted_rows_ = nullptr;
};

}  // namespace

size_t matmul_workspace_bytes(Isa isa, const GroupedProduct& product, const Context& context) {
  return Call(isa, product, context).workspace_bytes();
}

void matmul(Isa isa, const GroupedProduct& product, const Context& context) { Call(isa, product, context).run(); }

std::string explain_matmul(Isa isa, const GroupedProduct& product, const Context& context) {
  return Call(isa, product, context).explain();
}

}  // namespace octad::cpu

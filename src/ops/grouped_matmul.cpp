#include <algorithm>
#include <array>
#include <string>

#include "ops/expert_operands.h"
#include "ops/stacks.h"

namespace octad {
namespace {

using namespace ops;

constexpr std::string_view kOperation = "grouped_matmul";
constexpr Argument kA{kOperation, "a"};
constexpr Argument kW{kOperation, "w"};
constexpr Argument kOut{kOperation, "out"};
constexpr Argument kOffsets{kOperation, "offsets"};
constexpr Argument kIds{kOperation, "expert_ids"};
constexpr Argument kCounts{kOperation, "row_counts"};

// The argument that says which expert each row has.
struct Groups {
  Argument argument;
  const TensorView& view;
};

Groups groups_of(const GroupedMatmulArgs& args) {
  const std::array given{args.offsets.has_value(), args.expert_ids.has_value(), args.row_counts.has_value()};
  if (const auto count = std::ranges::count(given, true); count != 1) {
    kOffsets.refuse("exactly one of offsets, expert_ids and row_counts", std::to_string(count));
  }
  if (args.offsets) return {kOffsets, *args.offsets};
  if (args.expert_ids) return {kIds, *args.expert_ids};
  return {kCounts, args.row_counts.value()};  // NOLINT(bugprone-unchecked-optional-access): counted above.
}

// A grouped product, checked but for its memory.
class GroupedCall {
 public:
  explicit GroupedCall(const GroupedMatmulArgs& args)
      : args_(args), groups_(groups_of(args)), device_(device_of(args.w)), w_(kW, args.w, device_) {
    TensorView expected = std::visit([this](const auto& a) { return read(a); }, args.a);
    expected.shape[expected.rank - 1] = w_.n();
    check_floats(kOut, args.out, device_);
    check_shape(kOut, shape_of(args.out), shape_of(expected));
    out_ = as_matrix(kOut, args.out);
    check_integers(groups_.argument, groups_.view, device_);
    grouping_ = read_grouping();
    if (args.expected_rows < 0) {
      Argument{kOperation, "expected_rows"}.refuse("a count that is not negative", std::to_string(args.expected_rows));
    }
  }

  void check_memory() const {
    check_has_data(kOut, args_.out);
    check_writable(kOut, args_.out);
    std::visit([&](const auto& a) { check_input(kOut, args_.out, kA, a); }, args_.a);
    check_input(kOut, args_.out, groups_.argument, groups_.view);
    w_.check_memory(kOut, args_.out);
  }

  [[nodiscard]] bool is_empty() const { return out_.rows == 0 || out_.cols == 0 || w_.experts() == 0; }

  [[nodiscard]] size_t workspace_bytes(const Context& context) const {
    if (is_empty()) return 0;
    Scratch scratch;
    const GroupedProduct product = prepare(scratch);
    return scratch.taken_bytes() + product_workspace_bytes(device_, product, context);
  }

  void run(const Context& context, const WorkspaceSource& source) const {
    if (is_empty()) return;
    Scratch scratch(with_workspace(context, workspace_bytes(context), source));
    const GroupedProduct product = prepare(scratch);
    run_product(device_, product, scratch.rest());
  }

  [[nodiscard]] std::string explain(const Context& context) const {
    if (is_empty()) return "none: no row is written";
    Scratch scratch;
    return explain_product(device_, prepare(scratch), context) + w_.remark();
  }

 private:
  // These give the values of `a`.
  TensorView read(const TensorView& a) {
    check_floats(kA, a, device_);
    w_.check_floats_fit(kA, a);
    check_rows(a);
    rows_ = a_.first.values = as_matrix(kA, a);
    return a;
  }

  TensorView read(const QuantizedView& a) {
    check_quantized(kA, a, device_);
    const std::optional<Format>& weights = w_.format();
    if (!weights) kA.refuse("floats for float weights", a.format.str());
    if (w_.is_weight_only()) kA.refuse("floats for a weight-only product of " + weights->str(), a.format.str());
    if (a.group_index) kA.group_index().refuse("none", "a tensor");
    check_same_element(kA, a.format, *weights);
    check_rows(a.codes);
    rows_ = as_matrix(kA.codes(), a.codes);
    a_ = ScaledStack::of(a, true);
    return a.codes;
  }

  void check_rows(const TensorView& a) const {
    const bool is_masked = args_.row_counts.has_value();
    if (a.rank == (is_masked ? 3 : 2) && a.shape[a.rank - 1] == w_.k() && (!is_masked || a.shape[0] == w_.experts())) {
      return;
    }
    kA.refuse("shape [" + (is_masked ? std::to_string(w_.experts()) + ", " : "") + "M, " + std::to_string(w_.k()) +
                  "] to match w " + describe(w_.shape()) + " and " + std::string(groups_.argument.name),
              describe(shape_of(a)));
  }

  [[nodiscard]] Grouping read_grouping() const {
    const Shape shape = shape_of(groups_.view);
    if (!args_.offsets) {
      check_shape(groups_.argument, shape, std::array{args_.expert_ids ? out_.rows : w_.experts()});
      return args_.expert_ids ? Grouping::kIds : Grouping::kCounts;
    }
    if (shape[0] == w_.experts()) return Grouping::kEnds;
    if (shape[0] == w_.experts() + 1) return Grouping::kOffsets;
    kOffsets.refuse("shape " + describe(std::array{w_.experts() + 1}) + ", or " + describe(std::array{w_.experts()}) +
                        " for the ends alone",
                    describe(shape));
  }

  GroupedProduct prepare(Scratch& scratch) const {
    ScaledMatrix a = a_.prepare(device_, scratch);
    const bool has_own_stride = a.is_quantized() && a.values.rows != rows_.rows;
    const int64_t extra_stride = has_own_stride ? a_.scales_stride - a.values.rows * a.scales.row_stride : 0;
    a.values = rows_;
    if (a.is_quantized()) a.scales.rows = rows_.rows;
    const RowGroups groups{grouping_, as_integers(groups_.view), static_cast<int>(w_.experts()), out_.rows,
                           std::min(args_.expected_rows, out_.rows)};
    return {a, extra_stride, w_.prepare(scratch), groups, out_};
  }

  const GroupedMatmulArgs& args_;
  Groups groups_;
  Device device_;
  StackOperand w_;
  ScaledStack a_;
  // The values of all its matrices.
  Matrix rows_;
  Matrix out_;
  Grouping grouping_ = Grouping::kOffsets;
};

}  // namespace

size_t grouped_matmul_workspace_bytes(const GroupedMatmulArgs& args, const Context& context) {
  return with_room_to_align(GroupedCall(args).workspace_bytes(context));
}

void ops::grouped_matmul(const GroupedMatmulArgs& args, const Context& context, const WorkspaceSource& source) {
  const GroupedCall call(args);
  call.check_memory();
  call.run(context, source);
}

void grouped_matmul(const GroupedMatmulArgs& args, const Context& context) {
  ops::grouped_matmul(args, context, [&](size_t bytes) { return provided_workspace(kOperation, context, bytes); });
}

std::string explain_grouped_matmul(const GroupedMatmulArgs& args, const Context& context) {
  return GroupedCall(args).explain(context);
}

}  // namespace octad

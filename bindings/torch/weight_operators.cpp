// The operators of `torch.ops.octad` that prepare weights. They run once for a layer, so Python allocates their
// results.
#include <torch/csrc/stable/library.h>

#include <optional>
#include <string>

#include "operands.h"
#include "ops/quirks.h"

namespace octad::binding {
namespace {

struct WeightOptions {
  using Arguments = Run<bool, bool, bool, bool, std::optional<double>, std::optional<double>>;

  bool clips;
  bool fills_range;
  bool divides;
  bool rounds_ties_down;
  std::optional<double> amax_floor;
  std::optional<double> amax_cap;

  [[nodiscard]] ops::QuantizeVariant options() const {
    ops::QuantizeVariant all{
        .clips = clips, .fills_range = fills_range, .divides = divides, .rounds_ties_down = rounds_ties_down};
    all.amax_floor = static_cast<float>(amax_floor.value_or(all.amax_floor));
    all.amax_cap = static_cast<float>(amax_cap.value_or(all.amax_cap));
    return all;
  }
};

void quantize_weights(const Tensor& x, const WeightOptions& rule, const Weights& out) {
  Temporaries temporaries;
  const TensorView floats = temporaries.readable({"quantize", "x"}, x);
  ops::quantize(floats, out.writable({"quantize", "out"}), context_on(floats.device), rule.options());
}

void find_faults(const Weights& q, const Tensor& findings) {
  Temporaries temporaries;
  const QuantizedView view = q.readable({"find_out_of_range", "q"}, temporaries);
  find_out_of_range(view, view_of({"find_out_of_range", "findings"}, findings), context_on(view.codes.device));
}

void pack(const Weights& w, const Packed& packed) {
  constexpr Argument kW{"pack", "w"};
  Temporaries temporaries;
  const PackedWeights out = packed.view({"pack", "packed"});
  std::optional<TensorView> table;
  if (w.group_index && out.group_order.groups != 0) {
    const TensorView index = temporaries.on_cpu(kW.group_index(), *w.group_index);
    table = temporaries.copy_to(out.device, group_table(index, out.group_order));
  }
  pack_weights(w.readable(kW, temporaries), out, context_on(out.device), table);
}

void unpack(const Packed& packed, const Weights& out) {
  const PackedWeights w = packed.view({"unpack", "packed"});
  unpack_weights(w, out.writable({"unpack", "out"}), context_on(w.device));
}

struct Fields {
  using Arguments = Run<int64_t, bool, bool, int64_t, bool>;

  int64_t bits;
  bool is_along_rows;
  bool is_even_first;
  int64_t offset;
  bool stores_one_less;

  [[nodiscard]] BitLayout layout() const {
    return {static_cast<int>(bits), is_along_rows ? BitLayout::Dimension::kRows : BitLayout::Dimension::kCols,
            is_even_first ? BitLayout::Order::kEvenFirst : BitLayout::Order::kAscending, static_cast<int>(offset),
            stores_one_less};
  }
};

template <auto kTransfer>
void transfer_bits(const Tensor& source, const Tensor& out, const Fields& fields) {
  Temporaries temporaries;
  const TensorView from = temporaries.readable({"transfer_bits", "source"}, source);
  kTransfer(from, view_of({"transfer_bits", "out"}, out), fields.layout(), context_on(from.device));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(octad, library) {
  const auto define = [&](const std::string& signature) { library.def((signature + " -> ()").c_str()); };
  const std::string bits =
      "(Tensor source, Tensor(a!) out, int bits, bool is_along_rows, bool is_even_first, int offset, "
      "bool stores_one_less)";
  define(
      "quantize_weights(Tensor x, bool clip, bool full_range, bool divide, bool ties_down, float? amax_floor, "
      "float? amax_cap, " +
      Weights::output_schema() + ")");
  define("find_out_of_range(" + Weights::schema("q") + ", Tensor(a!) findings)");
  define("pack(" + Weights::schema("w") + ", " + Packed::schema("Tensor(a!)") + ")");
  define("unpack(" + Packed::schema("Tensor") + ", " + Weights::output_schema() + ")");
  define("pack_bits" + bits);
  define("unpack_bits" + bits);
}

STABLE_TORCH_LIBRARY_IMPL(octad, CompositeExplicitAutograd, library) {
  library.impl("quantize_weights", boxed<quantize_weights>);
  library.impl("find_out_of_range", boxed<find_faults>);
  library.impl("pack", boxed<pack>);
  library.impl("unpack", boxed<unpack>);
  library.impl("pack_bits", boxed<transfer_bits<pack_bits>>);
  library.impl("unpack_bits", boxed<transfer_bits<unpack_bits>>);
}

}  // namespace octad::binding

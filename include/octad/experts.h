// Mixture-of-experts: products in which each row has its own expert's weights, and a whole layer of experts.
//
// Offsets, counts and ids stay on their device, so one CUDA graph serves any routing. Wrong ones give wrong results,
// but reach no memory outside the operands.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <variant>

#include "octad/context.h"
#include "octad/packed_weights.h"
#include "octad/tensor_view.h"

namespace octad {

/// Packed weights of one description for each expert, in one buffer.
struct PackedStack {
  /// The first expert's, where the buffer starts.
  PackedWeights first{};
  int64_t experts = 0;

  /// The buffer has this many bytes for each expert. Does not look at `first.data`.
  [[nodiscard]] size_t stride_bytes() const;

  /// One expert's, for `pack_weights` and `unpack_weights`.
  [[nodiscard]] PackedWeights operator[](int64_t expert) const;
};

/// The weights and biases of at most 4096 experts.
struct ExpertStack {
  /// `[E, N, K]`: float16, bfloat16, or whatever `matmul` takes for each expert. As there, weight-only weights that
  /// are not packed are packed into the workspace by each call. A group index may be `[E, K]`.
  std::variant<TensorView, QuantizedView, PackedStack> weights{};
  /// `[E, N]`: float32, float16 or bfloat16.
  std::optional<TensorView> biases{};
  /// For weights that have a group index and are not packed: an order that all experts fit, and each one's
  /// `group_table` for it as a contiguous row of `[E, entries]`.
  GroupOrder group_order{};
  std::optional<TensorView> group_tables{};
};

/// Each row of `out` is that of `a` times its expert's weights, plus its bias, summed and rounded as by `matmul`. Rows
/// of no expert are left as they are, and what `a` holds there changes nothing.
struct GroupedMatmulArgs {
  /// `[M, K]`, or with `row_counts` `[E, M, K]` with evenly spaced rows: as for `matmul`. Float weights take floats of
  /// their own type, or float32.
  std::variant<TensorView, QuantizedView> a{};
  ExpertStack w{};
  /// `[M, N]` or `[E, M, N]`: as for `matmul`.
  TensorView out{};

  // Exactly one of these three is given, as int32 or int64.

  /// `[E + 1]`: each expert's first row, ascending, and then where the last one ends. Or `[E]`: where each one ends.
  std::optional<TensorView> offsets{};
  /// `[M]`: each row's expert, in any order; other values mean none. Runs of one id are multiplied together.
  std::optional<TensorView> expert_ids{};
  /// `[E]`: how many rows of each matrix count.
  std::optional<TensorView> row_counts{};

  /// A hint for choosing a kernel: the rows that an expert usually has, or 0 if unknown.
  int64_t expected_rows = 0;
};

size_t grouped_matmul_workspace_bytes(const GroupedMatmulArgs& args, const Context& context = {});
void grouped_matmul(const GroupedMatmulArgs& args, const Context& context = {});
/// As `explain_matmul`.
std::string explain_grouped_matmul(const GroupedMatmulArgs& args, const Context& context = {});

/// For each token and each expert that it chose, `hidden = gate * sigmoid(alpha * gate) * (up + up_offset)` from the
/// product with `gate_up`, and then the product with `down`. Each of these three steps is rounded to the type of `x`. A
/// token's output is their weighted sum in the order of its choices, in float32 and rounded once.
struct ExpertsArgs {
  /// `[..., H]` with evenly spaced rows: float32, float16 or bfloat16. Float weights take their own type, or float32.
  TensorView x{};
  /// `[..., top_k]` likewise: int32 or int64, and floats. An id that is no expert of this layer adds nothing.
  TensorView expert_ids{};
  TensorView expert_weights{};
  /// `[E, 2I, H]` with the gate first, and `[E, H, I]`.
  ExpertStack gate_up{};
  ExpertStack down{};
  /// As `x`, and either apart from it or the very same.
  TensorView out{};

  /// As for `matmul`, and for both products. Dynamic scales never span rows: `tensor` acts as `row`, `RxC` as `1xC`.
  std::optional<Format> activations{};
  std::optional<TensorView> gate_up_input_scale{};
  std::optional<TensorView> down_input_scale{};
  float amax_cap = std::numeric_limits<float>::infinity();

  /// First caps `gate` from above, and `up` on both sides.
  float limit = std::numeric_limits<float>::infinity();
  float alpha = 1;
  float up_offset = 0;

  /// The id of the layer's first expert.
  int64_t first_expert = 0;
  /// A hint for choosing kernels: how many experts the ids range over, or 0 if the layer's last is the last.
  int64_t total_experts = 0;
};

/// Tokens go in chunks of at most 65536 choices, which need at most 1 GiB on a GPU and 512 MiB on a CPU. Weights that
/// must be packed, or their scales widened, take their room besides.
size_t experts_workspace_bytes(const ExpertsArgs& args, const Context& context = {});
void experts(const ExpertsArgs& args, const Context& context = {});
/// As `explain_matmul`.
std::string explain_experts(const ExpertsArgs& args, const Context& context = {});

}  // namespace octad

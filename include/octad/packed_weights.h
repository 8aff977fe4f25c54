#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "octad/context.h"
#include "octad/tensor_view.h"

namespace octad {

/// The room that columns take once those of each group of a group index lie together.
struct GroupOrder {
  /// The blocks of scales across a row; 0 without a group index.
  int64_t groups = 0;
  /// The columns, with each group padded to a multiple of `group_cols`.
  int64_t cols = 0;
  int32_t group_cols = 0;
};

/// These two read a group index on the CPU, and refuse one that is out of range. For weights on a GPU they take a copy.
/// The order of `[E, cols]` has room for each of its rows.
GroupOrder order_groups(const TensorView& group_index, int64_t groups);
/// Where each column goes. `order` may be that of another index, if this one fits its room.
std::vector<int32_t> group_table(const TensorView& group_index, const GroupOrder& order);

/// The codes and scales of a weight matrix `[rows, cols]`, in one buffer and in the order its device reads fastest.
///
/// The order is private to this build and to the kind of device: store checkpoints through `unpack_weights`. Only
/// `pack_weights` may write the buffer, because a GPU product starts to read it while earlier kernels still run.
struct PackedWeights {
  static constexpr size_t kAlignmentBytes = 64;

  /// `packed_bytes(*this)` bytes, aligned to `kAlignmentBytes`.
  void* data = nullptr;
  Device device{};
  int64_t rows = 0;
  int64_t cols = 0;
  Format format{};
  /// As in `QuantizedView`.
  std::array<int32_t, 2> origin{};

  /// For products that leave their float activations unquantized. Every format but e4m3fnuz can be packed so, and all
  /// but e4m3, e4m3fnuz and int8 must be. Only such a packing has the members below.
  bool is_weight_only = false;
  /// The type in which scales are kept.
  DType scale_dtype = DType::kFloat32;
  GroupOrder group_order{};
};

/// Describes the weight-only packing of the matrix `w`, with `data` left null.
PackedWeights weight_only_packing(const QuantizedView& w, const GroupOrder& group_order = {});

/// The size of the buffer. Does not look at `weights.data`.
size_t packed_bytes(const PackedWeights& weights);

/// Fills `out` from `w`, which has its shape, format, origin and device. Nothing is rounded. With a group index,
/// `table` is its `group_table` for `out.group_order`, as contiguous int32 on that device.
void pack_weights(const QuantizedView& w, const PackedWeights& out, const Context& context = {},
                  const std::optional<TensorView>& table = {});

/// Gives back what was packed: float scales as float32 or `w.scale_dtype`, a group index as contiguous int32, and a
/// global scale for each row. A weight-only packing without codes keeps nothing, and leaves `out` alone.
void unpack_weights(const PackedWeights& w, const QuantizedView& out, const Context& context = {});

}  // namespace octad

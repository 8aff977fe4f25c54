#include "octad/packed_weights.h"

#include <array>
#include <string>

#include "cpu/backend.h"
#include "cuda/backend.h"
#include "ops/dispatch.h"
#include "ops/quantized.h"
#include "ops/stacks.h"
#include "ops/weight_only.h"

namespace octad {
namespace {

using namespace ops;

void check_same_weights(const Argument& plain_argument, const QuantizedView& plain, const Argument& packed_argument,
                        const PackedWeights& packed) {
  check_packed(packed_argument, packed, packed.device);
  check_quantized(plain_argument, plain, packed.device);
  if (plain.format != packed.format) plain_argument.refuse("format " + packed.format.str(), plain.format.str());
  check_shape(plain_argument, shape_of(plain.codes), std::array{packed.rows, packed.cols});
  if (plain.origin != packed.origin) {
    plain_argument.with(".origin").refuse(describe_origin(packed.origin), describe_origin(plain.origin));
  }
  if (packed.is_weight_only) check_packable(plain_argument, plain, packed);
  if (!packed.is_weight_only && plain.group_index) {
    plain_argument.group_index().refuse("none, unless the packing is weight-only", "a tensor");
  }
  check_has_data(plain_argument, plain);
  check_has_data(packed_argument, packed);
  check_apart(plain_argument, plain, packed_argument, as_bytes(packed));
}

// Leaves the codes alone.
void copy_scales(Device device, const QuantizedStack& from, QuantizedStack to, const Context& context) {
  if (to.scales.rows * to.scales.cols == 0) return;
  to.codes = from.codes;
  run(device, Conversion{from, to}, context);
}

QuantizedStack as_stack(const QuantizedView& view) { return Stacks(view, nullptr, false).quantized(view, 0); }

}  // namespace

PackedWeights weight_only_packing(const QuantizedView& w, const GroupOrder& group_order) {
  if (w.codes.rank != 2) {
    Argument{"weight_only_packing", "w"}.refuse("2 dimensions", std::to_string(w.codes.rank));
  }
  return {.device = w.codes.device,
          .rows = w.codes.shape[0],
          .cols = w.codes.shape[1],
          .format = w.format,
          .origin = w.origin,
          .is_weight_only = true,
          .scale_dtype = w.format.scale == ScaleType::kE8M0 ? DType::kUInt8 : w.scales.dtype,
          .group_order = group_order};
}

size_t packed_bytes(const PackedWeights& weights) {
  PackedWeights unplaced = weights;
  unplaced.data = nullptr;
  check_packed({"packed_bytes", "weights"}, unplaced, unplaced.device);
  return as_bytes(unplaced).shape[0];
}

void pack_weights(const QuantizedView& w, const PackedWeights& out, const Context& context,
                  const std::optional<TensorView>& table) {
  constexpr Argument kW{"pack_weights", "w"};
  constexpr Argument kOut{"pack_weights", "out"};
  constexpr Argument kTable{"pack_weights", "table"};
  check_same_weights(kW, w, kOut, out);
  if (w.format.scale == ScaleType::kFloat && out.scale_dtype != DType::kFloat32) {
    check_dtype(kW.scales(), w.scales.dtype, {out.scale_dtype});
  }
  check_group_table(kTable, table, out);
  if (table) {
    check_has_data(kTable, *table);
    check_apart(kOut, as_bytes(out), kTable, *table);
  }
  if (out.is_weight_only) return WeightOnlyBuffer(out).pack(w, table, context);
  const QuantizedStack from = as_stack(w);
  const ScaledMatrix packed = as_matrix(out);
  copy_scales(out.device, from, packed.stack(), context);
  if (out.rows * out.cols == 0) return;
  if (out.device.kind == DeviceKind::kCpu) return cpu::pack_codes(from.codes, packed);
  cuda::pack_codes(out.device.index, from.codes, packed, context);
}

void unpack_weights(const PackedWeights& w, const QuantizedView& out, const Context& context) {
  constexpr Argument kOut{"unpack_weights", "out"};
  check_same_weights(kOut, out, {"unpack_weights", "w"}, w);
  check_writable(kOut, out);
  if (w.format.scale == ScaleType::kFloat && out.scales.dtype != w.scale_dtype) {
    check_dtype(kOut.scales(), out.scales.dtype, {DType::kFloat32});
  }
  if (out.group_index) {
    check_dtype(kOut.group_index(), out.group_index->dtype, {DType::kInt32});
    check_contiguous_tail(kOut.group_index(), *out.group_index, 1);
  }
  if (out.global_scale)
    check_shape(kOut.global_scale(), shape_of(*out.global_scale), std::array<int64_t, 2>{w.rows, 1});
  if (w.is_weight_only) return WeightOnlyBuffer(w).unpack(out, context);
  const QuantizedStack to = as_stack(out);
  const ScaledMatrix packed = as_matrix(w);
  copy_scales(w.device, packed.stack(), to, context);
  if (w.rows * w.cols == 0) return;
  if (w.device.kind == DeviceKind::kCpu) return cpu::unpack_codes(packed, to.codes);
  cuda::unpack_codes(w.device.index, packed, to.codes, context);
}

}  // namespace octad

#include "octad/packed_weights.h"

#include <array>

#include "cpu/backend.h"
#include "cuda/backend.h"
#include "ops/dispatch.h"
#include "ops/quantized.h"
#include "ops/stacks.h"

namespace octad {
namespace {

using namespace ops;

void check_same_weights(const Argument& plain_argument, const QuantizedView& plain, const Argument& packed_argument,
                        const PackedWeights& packed) {
  check_packed(packed_argument, packed, packed.device);
  check_quantized(plain_argument, plain, packed.device);
  if (plain.format != packed.format) plain_argument.refuse("format " + packed.format.str(), plain.format.str());
  check_shape(plain_argument, shape_of(plain.codes), std::array{packed.rows, packed.cols});
  check_has_data(plain_argument, plain);
  check_has_data(packed_argument, packed);
  check_apart(plain_argument, plain, packed_argument, as_bytes(packed));
}

// Leaves the codes alone.
void copy_scales(Device device, const QuantizedStack& from, const ScaleGrid& to, const Context& context) {
  if (to.rows * to.cols == 0) return;
  run(device, Conversion{from, {from.codes, to, from.block_rows, from.block_cols}}, context);
}

QuantizedStack as_stack(const QuantizedView& view) {
  return Stacks(shape_of(view.codes), {}, false).quantized(view, 0);
}

}  // namespace

size_t packed_bytes(const PackedWeights& weights) {
  PackedWeights unplaced = weights;
  unplaced.data = nullptr;
  check_packed({"packed_bytes", "weights"}, unplaced, unplaced.device);
  return as_bytes(unplaced).shape[0];
}

void pack_weights(const QuantizedView& w, const PackedWeights& out, const Context& context) {
  constexpr Argument kW{"pack_weights", "w"};
  check_same_weights(kW, w, {"pack_weights", "out"}, out);
  const QuantizedStack from = as_stack(w);
  const ScaledMatrix packed = as_matrix(out);
  copy_scales(out.device, from, ScaleGrid::of(packed.scales), context);
  if (out.rows * out.cols == 0) return;
  if (out.device.kind == DeviceKind::kCpu) return cpu::pack_codes(from.codes, packed);
  cuda::pack_codes(out.device.index, from.codes, packed, context);
}

void unpack_weights(const PackedWeights& w, const QuantizedView& out, const Context& context) {
  constexpr Argument kOut{"unpack_weights", "out"};
  check_same_weights(kOut, out, {"unpack_weights", "w"}, w);
  check_writable(kOut, out);
  if (w.format.scale == ScaleType::kFloat) check_dtype(kOut.scales(), out.scales.dtype, {DType::kFloat32});
  const QuantizedStack to = as_stack(out);
  const ScaledMatrix packed = as_matrix(w);
  copy_scales(w.device, packed.stack(), to.scales, context);
  if (w.rows * w.cols == 0) return;
  if (w.device.kind == DeviceKind::kCpu) return cpu::unpack_codes(packed, to.codes);
  cuda::unpack_codes(w.device.index, packed, to.codes, context);
}

}  // namespace octad

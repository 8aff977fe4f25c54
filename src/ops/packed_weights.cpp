#include "octad/packed_weights.h"

#include <array>

#include "cpu/backend.h"
#include "cuda/backend.h"
#include "formats/packed_layout.h"
#include "ops/checks.h"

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
  check_apart(plain_argument.codes(), plain.codes, packed_argument, as_bytes(packed));
  check_apart(plain_argument.scales(), plain.scales, packed_argument, as_bytes(packed));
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
  if (out.rows * out.cols == 0) return;
  if (out.device.kind == DeviceKind::kCpu) return cpu::pack_weights(as_matrix(kW, w), as_matrix(out));
  cuda::pack_weights(out.device.index, as_matrix(kW, w), as_matrix(out), context);
}

void unpack_weights(const PackedWeights& w, const QuantizedView& out, const Context& context) {
  constexpr Argument kOut{"unpack_weights", "out"};
  check_same_weights(kOut, out, {"unpack_weights", "w"}, w);
  check_writable(kOut, out);
  if (w.rows * w.cols == 0) return;
  if (w.device.kind == DeviceKind::kCpu) return cpu::unpack_weights(as_matrix(w), as_matrix(kOut, out));
  cuda::unpack_weights(w.device.index, as_matrix(w), as_matrix(kOut, out), context);
}

}  // namespace octad

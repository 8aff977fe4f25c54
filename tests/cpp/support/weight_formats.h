// Checks of quantizing, dequantizing and storing weights, which the CPU's tests and the GPU's share. Each draws
// `rounds` seeded cases and compares them with a definition of its own.
#pragma once

#include "formats/weight_quantization.h"
#include "support/buffer.h"

namespace octad::test {

/// Where operands lie during a call. This one leaves them on the CPU, for the instruction set that is selected.
class Site {
 public:
  virtual ~Site() = default;

  [[nodiscard]] virtual Device device() const { return {}; }
  /// The tensor's data as the device sees it, until `fetch`.
  virtual void* place(const Tensor& tensor) { return tensor.data; }
  /// Brings back all that has been placed.
  virtual void fetch() {}

  /// The tensor's rows as that many matrices.
  Stack stack(const Tensor& tensor, int64_t batches) {
    Stack placed{tensor, batches, tensor.rows / batches * tensor.row_stride};
    placed.data = place(tensor);
    placed.rows /= batches;
    return placed;
  }
};

void check_weight_quantizer(Site& site, int rounds, bool searches);
/// Of inputs whose results are known by heart.
void check_weight_examples(Site& site);
void check_weight_dequantizer(Site& site, int rounds);
void check_conversion_of_shards(Site& site);
void check_range_findings(Site& site, int rounds);

void check_bit_streams(Site& site, int rounds);
void check_checkpoint_examples(Site& site);

}  // namespace octad::test

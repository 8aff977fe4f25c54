#pragma once

#include <cstddef>
#include <cstdint>

#include "octad/context.h"
#include "octad/tensor_view.h"

namespace octad {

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
};

/// The size of the buffer. Does not look at `weights.data`.
size_t packed_bytes(const PackedWeights& weights);

/// Fills `out` from `w`, which has its shape, format and device. Nothing is rounded.
void pack_weights(const QuantizedView& w, const PackedWeights& out, const Context& context = {});

/// Gives back the codes and scales that were packed. Float scales come back as float32.
void unpack_weights(const PackedWeights& w, const QuantizedView& out, const Context& context = {});

}  // namespace octad

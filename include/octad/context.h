#pragma once

#include <cstddef>

namespace octad {

/// Where and how one call runs. The library allocates no tensors and never synchronizes with a GPU.
struct Context {
  /// The `cudaStream_t` for work on a GPU.
  void* stream = nullptr;

  /// Scratch memory on the operands' device, at any alignment, for operations that ask for it.
  void* workspace = nullptr;
  size_t workspace_bytes = 0;

  /// Makes each row's bits independent of the other rows and of their number.
  bool batch_invariant = false;
};

}  // namespace octad

// Grouped products through mma.sync.
#pragma once

#include <optional>

#include "cuda/bundles.h"
#include "cuda/device_properties.h"
#include "cuda/runtime.h"

namespace octad::cuda::sm80 {

/// `instance` is an index into `kGroupedTiles`, or none for the general kernel.
int bundle_height(const std::optional<int>& instance);

/// The activations are in the order of any packed columns. For a tile, their rows start at multiples of 16 bytes and
/// have zeros up to the next.
void run(const GroupedProduct& product, const std::optional<int>& instance, const Bundles& bundles,
         const DeviceProperties& device, const Queue& queue);

}  // namespace octad::cuda::sm80

// Products through mma.sync, for every GPU from sm_80 on. These take any product, and leave a float `a` unquantized.
#pragma once

#include <cstddef>
#include <string>

#include "cuda/device_properties.h"
#include "cuda/runtime.h"
#include "formats/operands.h"
#include "formats/weight_only.h"
#include "octad/context.h"

namespace octad::cuda::sm80 {

size_t workspace_bytes(const Product& product, const DeviceProperties& device, bool batch_invariant);

/// Runs on the current device.
void matmul(const Product& product, const DeviceProperties& device, const Context& context, const Queue& queue);

/// Runs any legal instance of the product's problem.
void run(const Product& product, int instance, void* workspace, const Queue& queue);

/// Names the kernel and its tile, and says why.
std::string explain(const Product& product, const DeviceProperties& device, bool batch_invariant);

// The same for activations in the order of the packed columns, whose rows start at multiples of 16 bytes.
size_t workspace_bytes(const WeightOnlyProduct& product, const DeviceProperties& device, bool batch_invariant);
void matmul(const WeightOnlyProduct& product, const DeviceProperties& device, const Context& context,
            const Queue& queue);
void run(const WeightOnlyProduct& product, int instance, void* workspace, const Queue& queue);
std::string explain(const WeightOnlyProduct& product, const DeviceProperties& device, bool batch_invariant);

}  // namespace octad::cuda::sm80

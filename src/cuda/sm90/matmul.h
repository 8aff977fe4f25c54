// The products on Hopper, from checked operands to launches.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "cuda/bundles.h"
#include "cuda/sm90/plan.h"
#include "formats/mx_product.h"
#include "formats/operands.h"
#include "formats/weight_only.h"
#include "octad/context.h"

namespace octad::cuda::sm90 {

/// Loads every kernel on the current device, and fills in `resident_clusters`.
void load_kernels(DeviceProperties& device);

/// `choose_plan` for that GPU.
const Plan& remembered_plan(int device, const Problem& problem);
/// `input` says what happens to the activations.
std::string explain(const Problem& problem, const Plan& plan, const std::string& input);

/// Why these kernels cannot take the product; empty if they can. It never depends on M or on the strides of `a`, so a
/// row takes the same path in every batch.
std::string_view obstacle(const Product& product);

/// These take weights that TMA can address.
Problem problem_of(const MxProduct& product, bool batch_invariant);
size_t workspace_bytes(const MxProduct& product, const Plan& plan);
void run(const MxProduct& product, const Plan& plan, const Context& context);

Problem problem_of(const Product& product, bool batch_invariant);

/// Runs any legal plan of the product's problem. The workspace holds `staging_bytes` if the plan stages its input.
void run(const Product& product, const Plan& plan, const Context& context);

/// These take 16-bit activations that TMA can address, in the order of the packed columns.
Problem problem_of(const WeightOnlyProduct& product, bool batch_invariant);
void run(const WeightOnlyProduct& product, const Plan& plan, const Context& context);

/// These take activations that TMA can address, in the order of any packed columns.
std::string_view obstacle(const GroupedProduct& product);
Problem problem_of(const GroupedProduct& product, bool batch_invariant);
/// The bundles are as high as the plan's tile. `are_listed_early` is as in `Experts` (params.h).
void run(const GroupedProduct& product, const Plan& plan, const Bundles& bundles, bool are_listed_early, void* stream);

}  // namespace octad::cuda::sm90

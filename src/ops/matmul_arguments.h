// What both kinds of `matmul` check alike.
#pragma once

#include <cstdint>

#include "octad/matmul.h"
#include "ops/checks.h"

namespace octad::ops::matmul_arguments {

constexpr Argument kA{"matmul", "a"};
constexpr Argument kW{"matmul", "w"};
constexpr Argument kBias{"matmul", "bias"};
constexpr Argument kOut{"matmul", "out"};
constexpr Argument kActivations{"matmul", "activations"};
constexpr Argument kInputScale{"matmul", "input_scale"};
constexpr Argument kGroupTable{"matmul", "group_table"};

Device device_of(const MatmulArgs& args);
const Format& format_of_w(const MatmulArgs& args);

void check_activation_options(const MatmulArgs& args, Device device);

/// Checks that `a`, the bias and the output suit weights `[n, k]`.
void read_result(const MatmulArgs& args, int64_t n, int64_t k, Matrix& bias, Matrix& out);

}  // namespace octad::ops::matmul_arguments

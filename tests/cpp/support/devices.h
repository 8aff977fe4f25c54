// Made-up GPUs, for testing kernel selection without one.
#pragma once

#include "cuda/device_properties.h"

namespace octad::test {

constexpr cuda::DeviceProperties kH100{90, 132, 233472, 3352320, {0, 132, 66, 39, 30, 22, 17, 15, 15}};
constexpr cuda::DeviceProperties kH20{90, 78, 233472, 4022784, {0, 78, 39, 23, 16, 14, 8, 7, 7}};
/// A slice of a GPU, on which large clusters do not fit.
constexpr cuda::DeviceProperties kSlice{90, 6, 233472, 400000, {0, 6, 3, 2, 1, 1, 1, 0, 0}};

}  // namespace octad::test

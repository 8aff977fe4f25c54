// The thin layer over CUDA's runtime: errors, the current device, launches.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>

namespace octad::cuda {

/// Throws DeviceError, and leaves no error pending.
void check(cudaError_t status, const char* action);

void* find_in_driver(const char* name);

/// The driver's functions are looked up at run time, so that the library loads on a machine without one.
template <class Function>
Function* driver_function(const char* name) {
  return reinterpret_cast<Function*>(find_in_driver(name));
}

/// Makes a device current for as long as it lives.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  CUcontext previous_ = nullptr;
  decltype(&cuCtxSetCurrent) restore_ = nullptr;
};

/// A stream, and whether the GPU behind it can start a kernel before the one ahead has finished.
struct Queue {
  void* stream = nullptr;
  bool can_overlap = false;
};

struct LaunchShape {
  int64_t blocks = 1;
  int threads = 1;
  int shared_bytes = 0;
  int cluster_blocks = 1;
  /// Set only for a kernel that calls `ptx::wait_for_previous_kernel` before it touches what others may write.
  bool starts_early = false;
};

/// Lets a small kernel run under the products' division of L1 and shared memory, which an SM can change only when idle.
void prefer_shared_memory(const void* kernel);

/// Launches a kernel whose one parameter is the struct at `params`.
void launch_untyped(const void* kernel, const LaunchShape& shape, const void* params, const Queue& queue);

template <class Params>
void launch(void (*kernel)(Params), const LaunchShape& shape, const Params& params, const Queue& queue) {
  launch_untyped(reinterpret_cast<const void*>(kernel), shape, &params, queue);
}

}  // namespace octad::cuda

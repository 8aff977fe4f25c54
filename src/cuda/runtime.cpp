#include "cuda/runtime.h"

#include <array>
#include <limits>
#include <string>

#include "octad/error.h"

namespace octad::cuda {
namespace {

std::string describe_version(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  std::string message = std::string("CUDA could not ") + action + ": " + cudaGetErrorString(status);
  if (status == cudaErrorInsufficientDriver) {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    message += " (octad was built with CUDA " + describe_version(CUDART_VERSION) + ", and " +
               (driver == 0 ? "there is no driver" : "the driver supports " + describe_version(driver)) + ")";
  }
  throw DeviceError(message);
}

DeviceGuard::DeviceGuard(int device) : device_(device) {
  check(cudaGetDevice(&previous_), "find the current device");
  // Also when it is current already: a new thread has no context until this call, and the driver's functions need one.
  check(cudaSetDevice(device), "select the device");
}

DeviceGuard::~DeviceGuard() {
  if (previous_ != device_) cudaSetDevice(previous_);
}

void launch_untyped(const void* kernel, const LaunchShape& shape, const void* params, const Queue& queue) {
  if (shape.blocks > std::numeric_limits<int>::max()) throw DeviceError("the operands need more than 2^31 blocks");
  std::array<cudaLaunchAttribute, 2> attributes{};
  cudaLaunchConfig_t config{dim3(shape.blocks),
                            dim3(shape.threads),
                            static_cast<size_t>(shape.shared_bytes),
                            static_cast<cudaStream_t>(queue.stream),
                            attributes.data(),
                            0};
  if (shape.starts_early && queue.can_overlap) {
    cudaLaunchAttribute& attribute = attributes.at(config.numAttrs++);
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster_blocks > 1) {
    cudaLaunchAttribute& attribute = attributes.at(config.numAttrs++);
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {static_cast<unsigned>(shape.cluster_blocks), 1, 1};
  }
  void* argument = const_cast<void*>(params);
  check(cudaLaunchKernelExC(&config, kernel, &argument), "launch a kernel");
}

}  // namespace octad::cuda

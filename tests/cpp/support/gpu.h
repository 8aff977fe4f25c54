// Test memory on a GPU.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include "cuda/runtime.h"
#include "support/buffer.h"

namespace octad::test {

inline bool has_gpu() {
  int devices = 0;
  return cudaGetDeviceCount(&devices) == cudaSuccess && devices > 0;
}

inline void poison(void* data, size_t bytes) {
  cuda::check(cudaMemset(data, GuardedBuffer::kUnwritten, bytes), "fill");
}

/// Exactly the bytes asked for, so that compute-sanitizer sees any access beyond them.
inline std::shared_ptr<void> allocate(size_t bytes) {
  void* data = nullptr;
  cuda::check(cudaMalloc(&data, bytes), "allocate");
  return {data, cudaFree};
}

/// A host tensor's copy on the GPU, with the same strides.
struct Mirror : Matrix {
  explicit Mirror(const Tensor& tensor) : Matrix(tensor), host(tensor), memory(allocate(tensor.buffer.size())) {
    data = memory.get();
    cuda::check(cudaMemcpy(data, host.data, host.buffer.size(), cudaMemcpyHostToDevice), "upload");
  }

  void poison() const { test::poison(data, host.buffer.size()); }
  void download() const {
    cuda::check(cudaMemcpy(host.data, data, host.buffer.size(), cudaMemcpyDeviceToHost), "download");
  }

  Tensor host;
  std::shared_ptr<void> memory;
};

}  // namespace octad::test

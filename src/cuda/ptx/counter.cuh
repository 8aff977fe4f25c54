// A counter in global memory by which blocks hand data to one another.
#pragma once

#include <cstdint>

namespace octad::cuda::ptx {

/// Adds 1, after all writes that this thread has made or synchronized with.
__device__ __forceinline__ void publish_one(uint32_t* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

/// Waits until `count` have been published. Their writes are then visible to this thread, and to TMA loads it issues.
__device__ __forceinline__ void await_count(const uint32_t* counter, uint32_t count) {
  uint32_t seen;
  do {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
  } while (seen < count);
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

}  // namespace octad::cuda::ptx

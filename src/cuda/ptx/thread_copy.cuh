// The asynchronous copies of sm_80 and later: each thread moves a few bytes from global to shared memory, and waits
// for them in groups. They are predicated, since the compiler would branch round each.
#pragma once

#include <cstdint>

namespace octad::cuda::ptx {

/// Fills 16 aligned bytes from `source`, or if that does not exist with zeros.
__device__ __forceinline__ void copy_chunk_if(bool condition, uint32_t address, const void* source, bool exists) {
  asm volatile(
      "{ .reg .pred p, q; setp.ne.b32 p, %0, 0; setp.eq.b32 q, %3, 0;"
      "  @p cp.async.cg.shared.global.L2::128B [%1], [%2], 16, q; }" ::"r"(int{condition}),
      "r"(address), "l"(source), "r"(int{exists})
      : "memory");
}

__device__ __forceinline__ void copy_word_if(bool condition, uint32_t address, const void* source) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p cp.async.ca.shared.global [%1], [%2], 4; }" ::"r"(int{condition}),
      "r"(address), "l"(source)
      : "memory");
}

/// Makes a group of this thread's copies since the last one.
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until all but this thread's latest `kPending` groups have landed.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace octad::cuda::ptx

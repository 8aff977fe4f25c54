// Programmatic dependent launch: a kernel starts while the one ahead of it in the stream still runs.
#pragma once

namespace octad::cuda::ptx {

/// Returns once all earlier work in the stream has finished and its writes are visible.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// The next kernel may start once a thread of every block has said so, or the block has ended.
__device__ __forceinline__ void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// L2 is the point of coherence, so a prefetch into it is safe even while another kernel writes those bytes.

__device__ __forceinline__ void prefetch_line(const void* source) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(source));
}

__device__ __forceinline__ void prefetch_line_if(bool condition, const void* source) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p prefetch.global.L2 [%0];}" ::"l"(source), "r"(int{condition}));
}

/// `source` and `bytes` are multiples of 16.
__device__ __forceinline__ void prefetch_bytes([[maybe_unused]] const void* source, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
#endif
}

}  // namespace octad::cuda::ptx

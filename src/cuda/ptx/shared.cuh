// Shared memory by its 32-bit addresses, in this block and in the others of its cluster.
#pragma once

#include <cstdint>

namespace octad::cuda::ptx {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// A launch without clusters counts as one with clusters of one block.
__device__ __forceinline__ int rank_in_cluster() { return static_cast<int>(__clusterRelativeBlockRank()); }
__device__ __forceinline__ uint32_t cluster_index() { return __clusterIdx().x; }
__device__ __forceinline__ uint32_t cluster_count() { return __clusterGridDimInClusters().x; }

/// The same place in block `rank` of the cluster.
__device__ __forceinline__ uint32_t address_in_block(uint32_t address, int rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

__device__ __forceinline__ float load_float(uint32_t address) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address) : "memory");
  return value;
}

__device__ __forceinline__ float2 load_float2(uint32_t address) {
  float2 v;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(v.x), "=f"(v.y) : "r"(address) : "memory");
  return v;
}

__device__ __forceinline__ float4 load_float4(uint32_t address) {
  float4 v;
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

__device__ __forceinline__ void store(uint32_t address, float value) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(value) : "memory");
}

__device__ __forceinline__ void store(uint32_t address, uint2 v) {
  asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address), "r"(v.x), "r"(v.y) : "memory");
}

__device__ __forceinline__ void store(uint32_t address, float4 v) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(address), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w)
               : "memory");
}

/// Stores into another block of the cluster, and counts the bytes on a barrier there.
__device__ __forceinline__ void send(uint32_t address, float4 v, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(address),
      "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "r"(barrier)
      : "memory");
}

/// Stores four 8x8 matrices of 16-bit elements. Lane l names row l mod 8 of matrix l / 8.
template <bool kTransposes = false>
__device__ __forceinline__ void store_matrices(uint32_t address, uint4 v) {
#define OCTAD_STORE(option)                                                                                           \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" option ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(v.x), \
               "r"(v.y), "r"(v.z), "r"(v.w)                                                                           \
               : "memory")
  if constexpr (kTransposes) {
    OCTAD_STORE(".trans");
  } else {
    OCTAD_STORE("");
  }
#undef OCTAD_STORE
}

/// Orders this thread's ordinary stores before later reads by wgmma or TMA.
__device__ __forceinline__ void fence_for_async_readers() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace octad::cuda::ptx

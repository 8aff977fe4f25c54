// What host and device code share below the number formats.
#pragma once

#include <cstdint>
#include <cstring>

// Always inlined: a copy emitted by a file built for one instruction set could be linked into code for another.
#ifdef __CUDACC__
#define OCTAD_INLINE __host__ __device__ __forceinline__
#else
#define OCTAD_INLINE inline __attribute__((always_inline))
#endif

namespace octad {

template <class T>
OCTAD_INLINE constexpr T ceil_div(T value, int64_t divisor) {
  return (value + static_cast<T>(divisor) - 1) / static_cast<T>(divisor);
}

template <class T>
OCTAD_INLINE constexpr T round_up(T value, int64_t multiple) {
  return ceil_div(value, multiple) * static_cast<T>(multiple);
}

OCTAD_INLINE bool is_aligned(const void* pointer, uintptr_t bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

OCTAD_INLINE uint32_t float_bits(float value) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

OCTAD_INLINE float float_from_bits(uint32_t bits) {
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

}  // namespace octad

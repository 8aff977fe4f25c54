// VNNI's dot products, in place and in the order written, as `Vector::accumulate` is. The tests' software model has no
// such registers, and takes the intrinsics.
#pragma once

#include "cpu/avx512/vector.h"

namespace octad::cpu::avx512 {

/// Adds the four products of each lane.
OCTAD_INLINE void add_byte_products(Vector::Bits& sums, Vector::Bits unsigned_bytes, Vector::Bits signed_bytes) {
#ifdef __AVX512VNNI__
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
#else
  sums = reinterpret_cast<Vector::Bits>(_mm512_dpbusd_epi32(reinterpret_cast<__m512i>(sums),
                                                            reinterpret_cast<__m512i>(unsigned_bytes),
                                                            reinterpret_cast<__m512i>(signed_bytes)));
#endif
}

/// Adds the two products of each lane's int16.
OCTAD_INLINE void add_pair_products(Vector::Bits& sums, Vector::Bits a, Vector::Bits b) {
#ifdef __AVX512VNNI__
  asm volatile("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#else
  sums = reinterpret_cast<Vector::Bits>(
      _mm512_dpwssd_epi32(reinterpret_cast<__m512i>(sums), reinterpret_cast<__m512i>(a), reinterpret_cast<__m512i>(b)));
#endif
}

}  // namespace octad::cpu::avx512

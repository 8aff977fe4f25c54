// The vector type of AArch64's Advanced SIMD: 32 registers of 4 floats. The AVX2 one documents the members.
#pragma once

#include <arm_neon.h>

#include <cstdint>
#include <cstring>

#include "formats/portable.h"

namespace octad::cpu::neon {

struct Vector {
  static constexpr int kLanes = 4;
  using Floats = float __attribute__((vector_size(16)));
  using Bits = uint32_t __attribute__((vector_size(16)));
  using Words = uint16_t __attribute__((vector_size(16)));
  using Bytes = uint8_t __attribute__((vector_size(16)));

  static OCTAD_INLINE Floats broadcast(float value) { return vdupq_n_f32(value); }
  static OCTAD_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
  static OCTAD_INLINE Bits max(Bits a, Bits b) { return vmaxq_u32(a, b); }
  static OCTAD_INLINE Words max(Words a, Words b) { return a > b ? a : b; }
  static OCTAD_INLINE Bytes max(Bytes a, Bytes b) { return vmaxq_u8(a, b); }
  static OCTAD_INLINE Bits min(Bits a, Bits b) { return vminq_u32(a, b); }
  static OCTAD_INLINE Floats at_most(Floats a, Floats limit) { return vminq_f32(a, limit); }
  static OCTAD_INLINE Bits round(Floats a) { return vreinterpretq_u32_s32(vcvtnq_s32_f32(a)); }
  static OCTAD_INLINE Bits truncate(Floats a) { return vreinterpretq_u32_s32(vcvtq_s32_f32(a)); }
  static OCTAD_INLINE Floats swap_neighbours(Floats a) { return vrev64q_f32(a); }

  static OCTAD_INLINE Bits look_up(const uint8_t* table, Bits a) {
    return vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table), vreinterpretq_u8_u32(a)));
  }

  static OCTAD_INLINE void accumulate(Floats& sum, Floats a, Floats b) {
    asm volatile("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum) : "w"(a), "w"(b));
  }

  static OCTAD_INLINE float reduce_add(Floats a) { return vaddvq_f32(a); }
  static OCTAD_INLINE uint32_t reduce_max(Bits a) { return vmaxvq_u32(a); }

  static OCTAD_INLINE Floats load(const float* from) { return vld1q_f32(from); }
  static OCTAD_INLINE Floats load_float16(const void* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }
  static OCTAD_INLINE Bits load_uint16(const void* from) { return vmovl_u16(read<uint16x4_t>(from)); }

  static OCTAD_INLINE Bits load_uint8(const void* from) {
    return vmovl_u16(vget_low_u16(vmovl_u8(vreinterpret_u8_u32(vdup_n_u32(read<uint32_t>(from))))));
  }

  static OCTAD_INLINE Floats load_int8(const void* from) {
    return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u32(vdup_n_u32(read<uint32_t>(from)))))));
  }

  static OCTAD_INLINE void store(float* to, Floats a) { vst1q_f32(to, a); }
  static OCTAD_INLINE void store_float16(void* to, Floats a) { write(to, vcvt_f16_f32(a)); }
  static OCTAD_INLINE void store_uint16(void* to, Bits a) { write(to, vmovn_u32(a)); }

  static OCTAD_INLINE Bytes pack(const Bits (&a)[4]) {
    return vreinterpretq_u8_s8(vqmovn_high_s16(vqmovn_s16(narrow(a[0], a[1])), narrow(a[2], a[3])));
  }

  static OCTAD_INLINE void store_packed(void* to, Bytes a) { write(to, a); }

  static OCTAD_INLINE void e4m3_to_float16(const uint8_t* codes, void* even, void* odd) {
    const auto pairs = read<int16x8_t>(codes);
    const int16x8_t mask = vdupq_n_s16(static_cast<int16_t>(0xbf80));
    write(even, vandq_s16(vshrq_n_s16(vshlq_n_s16(pairs, 8), 1), mask));
    write(odd, vandq_s16(vshrq_n_s16(pairs, 1), mask));
  }

 private:
  template <class T>
  static OCTAD_INLINE T read(const void* from) {
    T value;
    memcpy(&value, from, sizeof value);
    return value;
  }

  template <class T>
  static OCTAD_INLINE void write(void* to, T value) {
    memcpy(to, &value, sizeof value);
  }

  static OCTAD_INLINE int16x8_t narrow(Bits low, Bits high) {
    return vqmovn_high_s32(vqmovn_s32(vreinterpretq_s32_u32(low)), vreinterpretq_s32_u32(high));
  }
};

}  // namespace octad::cpu::neon

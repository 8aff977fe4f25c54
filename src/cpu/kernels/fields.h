// Between one code to a byte and the bit streams of formats/bit_streams.h. `RowKernels` says what each kernel computes.
//
// Along a stream, eight codes are an octet: a 64-bit lane on one side, and `bits` whole bytes on the other. Across
// streams, a lane is a word. Either way the width is only a shift count.
#pragma once

#include <cstdint>

#include "cpu/kernels/arithmetic.h"
#include "cpu/kernels/runs.h"

namespace octad::cpu::kernels {

template <class V>
struct Octets {
  using Bytes = typename V::Bytes;
  using Lanes [[gnu::vector_size(sizeof(Bytes))]] = uint64_t;
  static constexpr int64_t kCodes = 8;

  /// Each field of the upper halves of 16, 32 and then 64 bits closes up to the lower half's.
  static OCTAD_INLINE Lanes squeeze(Lanes octets, int bits) {
    OCTAD_UNROLL
    for (int step = 0; step < 3; ++step) {
      const uint64_t lower = lower_fields(step, bits);
      octets = (octets & lower) | (octets >> (8 << step) & lower) << (bits << step);
    }
    return octets;
  }

  /// The reverse, which drops all above the eight fields.
  static OCTAD_INLINE Lanes spread(Lanes octets, int bits) {
    OCTAD_UNROLL
    for (int step = 2; step >= 0; --step) {
      const uint64_t lower = lower_fields(step, bits);
      octets = (octets & lower) | (octets >> (bits << step) & lower) << (8 << step);
    }
    return octets;
  }

  static OCTAD_INLINE Lanes to_even_first(Lanes octets) { return swap_middle_pairs(swap_middle_codes(octets)); }
  static OCTAD_INLINE Lanes from_even_first(Lanes octets) { return swap_middle_codes(swap_middle_pairs(octets)); }

  /// To each 32-bit word of a stream of `count` codes, and perhaps to a few more.
  static OCTAD_INLINE void add_to_words(uint8_t* stream, int64_t count, int bits, uint32_t addend) {
    for (int64_t i = 0; addend != 0 && i < count / kCodes * bits; i += sizeof(Bytes)) {
      store_as(stream + i, load_as<typename V::Bits>(stream + i) + addend);
    }
  }

 private:
  static OCTAD_INLINE uint64_t lower_fields(int step, int bits) {
    const uint64_t units = step == 0 ? 0x0001000100010001 : step == 1 ? 0x0000000100000001 : 1;
    return units * ((uint64_t{1} << (bits << step)) - 1);
  }

  static OCTAD_INLINE Lanes swap(Lanes octets, uint64_t lower, int distance) {
    const Lanes differing = (octets ^ octets >> distance) & lower;
    return octets ^ differing ^ differing << distance;
  }

  static OCTAD_INLINE Lanes swap_middle_codes(Lanes octets) { return swap(octets, 0x0000ff000000ff00, 8); }
  static OCTAD_INLINE Lanes swap_middle_pairs(Lanes octets) { return swap(octets, 0x00000000ffff0000, 16); }
};

template <class V>
void pack_fields(BitFields fields, uint8_t* codes, int64_t count, uint8_t* stream) {
  using O = Octets<V>;
  for (int64_t i = 0; i < count; i += sizeof(typename O::Lanes)) {
    const auto octets = reinterpret_cast<typename O::Lanes>(load_as<typename O::Bytes>(codes + i) + fields.offset);
    store_as(codes + i, O::squeeze(fields.is_even_first ? O::to_even_first(octets) : octets, fields.bits));
  }
  // Each octet overwrites the spare bytes of the one before it.
  OCTAD_UNROLL
  for (int64_t i = 0; i < count / O::kCodes; ++i) {
    store_as(stream + i * fields.bits, load_as<uint64_t>(codes + i * O::kCodes));
  }
  O::add_to_words(stream, count, fields.bits, 0 - fields.word_deficit);
}

template <class V>
void unpack_fields(BitFields fields, uint8_t* stream, int64_t count, uint8_t* codes) {
  using O = Octets<V>;
  O::add_to_words(stream, count, fields.bits, fields.word_deficit);
  OCTAD_UNROLL
  for (int64_t i = 0; i < count / O::kCodes; ++i) {
    store_as(codes + i * O::kCodes, load_as<uint64_t>(stream + i * fields.bits));
  }
  const auto mask = static_cast<uint8_t>(fields.mask());
  const auto bias = static_cast<uint8_t>(fields.bias());
  const auto shift = static_cast<uint8_t>(bias - fields.offset);
  for (int64_t i = 0; i < count; i += sizeof(typename O::Lanes)) {
    const auto octets = O::spread(load_as<typename O::Lanes>(codes + i), fields.bits);
    const auto bytes = reinterpret_cast<typename O::Bytes>(fields.is_even_first ? O::from_even_first(octets) : octets);
    store_as(codes + i, ((bytes + shift) & mask) - bias);
  }
}

template <class V>
void insert_field(BitFields fields, const FieldRun& run) {
  const int bit = run.bit;
  const bool crosses = bit + fields.bits > 32;
  const Operand operands[] = {{run.codes, 1}, {run.words, 4, true}, {crosses ? run.next_words : nullptr, 4, true}};
  in_multiples<V::kLanes>(run.count, operands, [=](void* const* at, int64_t /*first*/, int64_t whole) {
    const auto add = [](uint32_t* words, typename V::Bits part) {
      store_as(words, load_as<typename V::Bits>(words) + part);
    };
    const auto* codes = static_cast<const uint8_t*>(at[0]);
    auto* words = static_cast<uint32_t*>(at[1]);
    auto* next_words = static_cast<uint32_t*>(at[2]);
    for (int64_t i = 0; i < whole; i += V::kLanes) {
      const auto field = (V::load_uint8(codes + i) + fields.offset) & fields.mask();
      add(words + i, field << bit);
      if (crosses) add(next_words + i, field >> (32 - bit));
    }
  });
}

template <class V>
void extract_field(BitFields fields, const FieldRun& run) {
  const int bit = run.bit;
  const bool crosses = bit + fields.bits > 32;
  const uint32_t shift = fields.bias() - fields.offset;
  // `V::pack` takes signed bytes.
  const auto excess = static_cast<uint8_t>(128 - fields.bias());
  const Operand operands[] = {{run.codes, 1, true}, {run.words, 4}, {crosses ? run.next_words : nullptr, 4}};
  in_multiples<kStep<V>>(run.count, operands, [=](void* const* at, int64_t /*first*/, int64_t whole) {
    auto* codes = static_cast<uint8_t*>(at[0]);
    const auto* words = static_cast<const uint32_t*>(at[1]);
    const auto* next_words = static_cast<const uint32_t*>(at[2]);
    for (int64_t i = 0; i < whole; i += kStep<V>) {
      typename V::Bits parts[4];
      OCTAD_UNROLL
      for (int part = 0; part < 4; ++part) {
        auto field = (load_as<typename V::Bits>(words + i + part * V::kLanes) + fields.word_deficit) >> bit;
        if (crosses) field |= load_as<typename V::Bits>(next_words + i + part * V::kLanes) << (32 - bit);
        parts[part] = ((field + shift) & fields.mask()) - 128;
      }
      V::store_packed(codes + i, V::pack(parts) + excess);
    }
  });
}

}  // namespace octad::cpu::kernels

// The bit streams of checkpoints: field i of a row fills `bits` bits from `i * bits` on, counted from the lowest bit of
// the row's first word.
#pragma once

#include <cstdint>

#include "formats/matrix.h"

namespace octad {

struct BitFields {
  /// From 1 to 8.
  int bits = 4;
  /// Each run of eight fields holds its codes 0, 2, 4, 6, 1, 3, 5, 7. Only where a word is such a run.
  bool is_even_first = false;
  /// A field is its code plus this, modulo `2^bits`. Fields without a code are 0.
  uint8_t offset = 0;
  /// Whether codes are two's complement.
  bool is_signed = false;
  /// Taken from each 32-bit word as a whole.
  uint32_t word_deficit = 0;

  [[nodiscard]] OCTAD_INLINE uint32_t mask() const { return (1U << bits) - 1; }
  /// What makes the least code 0.
  [[nodiscard]] OCTAD_INLINE uint32_t bias() const { return is_signed ? 1U << (bits - 1) : 0; }

  [[nodiscard]] OCTAD_INLINE int64_t code_in(int64_t field) const {
    return is_even_first ? (field & ~7) + (field & 3) * 2 + (field >> 2 & 1) : field;
  }

  [[nodiscard]] OCTAD_INLINE int64_t field_of(int64_t code) const {
    return is_even_first ? (code & ~7) + (code & 1) * 4 + (code >> 1 & 3) : code;
  }
};

/// Each row of `codes` and its stream. Neither is empty.
struct BitStreams {
  /// One to a byte.
  Stack codes;
  /// `kInt32` or `kUInt8`, with as many columns as a stream needs.
  Stack words;
  BitFields fields{};

  [[nodiscard]] OCTAD_INLINE int word_bits() const { return 8 * words.element_bytes(); }

  OCTAD_INLINE void pack_word(int64_t batch, int64_t row, int64_t col) const {
    const int64_t first_bit = col * word_bits();
    int64_t field = first_bit / fields.bits;
    uint32_t word = 0;
    for (auto bit = static_cast<int>(field * fields.bits - first_bit); bit < word_bits(); bit += fields.bits, ++field) {
      const int64_t source = fields.code_in(field);
      if (source >= codes.cols) continue;
      const uint32_t value = (*codes[batch].at<uint8_t>(row, source) + fields.offset) & fields.mask();
      word |= bit < 0 ? value >> -bit : value << bit;
    }
    if (words.dtype == DType::kInt32) {
      *words[batch].at<uint32_t>(row, col) = word - fields.word_deficit;
    } else {
      *words[batch].at<uint8_t>(row, col) = static_cast<uint8_t>(word);
    }
  }

  OCTAD_INLINE void unpack_code(int64_t batch, int64_t row, int64_t col) const {
    const bool has_bytes = words.dtype != DType::kInt32;
    const auto word = [&](int64_t index) -> uint32_t {
      if (has_bytes) return *words[batch].at<uint8_t>(row, index);
      return *words[batch].at<uint32_t>(row, index) + fields.word_deficit;
    };
    const int64_t first_bit = fields.field_of(col) * fields.bits;
    const int64_t index = first_bit >> (has_bytes ? 3 : 5);
    const auto bit = static_cast<int>(first_bit - index * word_bits());
    uint32_t value = word(index) >> bit;
    if (bit + fields.bits > word_bits()) value |= word(index + 1) << (word_bits() - bit);
    *codes[batch].at<uint8_t>(row, col) =
        static_cast<uint8_t>(((value - fields.offset + fields.bias()) & fields.mask()) - fields.bias());
  }
};

}  // namespace octad

#pragma once

#include <bit>
#include <cstdint>

#include "formats/portable.h"

namespace octad::cuda {

/// Divides numbers below 2^31 by a multiplication that the host has worked out. A true division takes a lone warp some
/// 300 cycles, which is longer than many a pipeline stage.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(uint32_t value)
      : value_(value),
        shift_(std::bit_width(value - 1)),
        multiplier_(static_cast<uint32_t>((uint64_t{1} << 32) * ((uint64_t{1} << shift_) - value) / value + 1)) {}

  struct Result {
    uint32_t quotient;
    uint32_t remainder;
  };

  [[nodiscard]] OCTAD_INLINE Result divide(uint32_t number) const {
    const uint32_t quotient = (static_cast<uint32_t>(uint64_t{number} * multiplier_ >> 32) + number) >> shift_;
    return {quotient, number - quotient * value_};
  }

  [[nodiscard]] OCTAD_INLINE uint32_t value() const { return value_; }

 private:
  uint32_t value_ = 1;
  uint32_t shift_ = 0;
  uint32_t multiplier_ = 1;
};

}  // namespace octad::cuda

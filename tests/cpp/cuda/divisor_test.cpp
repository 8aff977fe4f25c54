#include "cuda/divisor.h"

#include <gtest/gtest.h>

#include "support/random.h"

namespace octad::cuda {
namespace {

TEST(Divisor, AgreesWithDivisionAroundEveryMultiple) {
  constexpr uint32_t kLargest = 0x7fffffff;
  test::Random random;
  for (int round = 0; round < 20000; ++round) {
    const uint32_t value = round < 2000 ? round + 1 : 1 + random.below(1 << (1 + random.below(30)));
    const uint32_t multiple = random.below(static_cast<int>(kLargest / value)) * value + value;
    for (const uint32_t number : {0U, value - 1, value, multiple - 1, multiple, kLargest}) {
      const auto [quotient, remainder] = Divisor(value).divide(number);
      ASSERT_EQ(quotient, number / value) << number << " / " << value;
      ASSERT_EQ(remainder, number % value);
    }
  }
}

}  // namespace
}  // namespace octad::cuda

// The argument checks of packing and unpacking.
#include <gtest/gtest.h>

#include "support/checked_call.h"
#include "support/random.h"

namespace octad::test {
namespace {

// The two hold different weights, so that a copy in either direction shows.
struct Operands {
  [[nodiscard]] auto outputs() const {
    return std::tuple(packed.buffer.bytes(), plain.codes.bits(), plain.scales.bits());
  }

  Quantized plain = Random(1).quantized(1, 2, 200);
  Packed packed{Random(2).quantized(1, 2, 200)};
  QuantizedView q = plain.view();
};

struct PackCall : Operands {
  static constexpr const char* kOperation = "pack_weights";
  void run() const { pack_weights(q, packed.weights); }
};

struct UnpackCall : Operands {
  static constexpr const char* kOperation = "unpack_weights";
  void run() const { unpack_weights(packed.weights, q); }
};

template <class Call>
class PackingChecks : public CheckedCall<Call> {
 protected:
  void expect_both_are_checked(const std::string& plain, const std::string& packed) {
    Call& operands = this->call;
    this->expect_packed_is_checked(packed, operands.packed.weights);
    this->expect_format_is_checked(plain, operands.q.format);
    this->expect_parts_are_checked(plain, operands.q);
    this->expect_device_is_checked(plain + ".codes", operands.q.codes);
    operands.packed.weights.format.block_rows = kBlockSize;
    EXPECT_TRUE(this->is_refused(plain, "format e4m3:128x128", "e4m3:1x128"));
    operands.packed.weights.cols = 199;
    EXPECT_TRUE(this->is_refused(plain, "shape [2, 199]", "[2, 200]"));
    operands.q.codes.data = operands.packed.weights.data;
    EXPECT_TRUE(this->is_refused(plain + ".codes", "memory of its own", "overlaps " + packed));
    operands.q.scales.data = operands.packed.weights.data;
    EXPECT_TRUE(this->is_refused(plain + ".scales", "memory of its own", "overlaps " + packed));
    EXPECT_NO_THROW(operands.run());
  }
};

using PackChecks = PackingChecks<PackCall>;
using UnpackChecks = PackingChecks<UnpackCall>;

TEST_F(PackChecks, EachArgument) { expect_both_are_checked("w", "out"); }

TEST_F(UnpackChecks, EachArgument) {
  expect_both_are_checked("out", "w");
  expect_output_is_checked("out.codes", call.q.codes);
  expect_output_is_checked("out.scales", call.q.scales);
  call.q.scales.dtype = DType::kBFloat16;
  EXPECT_TRUE(is_refused("out.scales", "dtype float32", "bfloat16"));
}

TEST(PackedBytes, ChecksFormatAndShape) {
  const auto sizing = [](int64_t rows, const char* format) {
    return [=] { return packed_bytes({nullptr, {}, rows, 8, Format::parse(format)}); };
  };
  EXPECT_TRUE(refuses(sizing(8, "int4:row"), "packed_bytes: weights", "e4m3, e4m3fnuz or int8", "int4:row"));
  EXPECT_TRUE(refuses(sizing(-8, "e4m3:1x128"), "packed_bytes: weights", "extents from 0", "[-8, 8]"));
  EXPECT_EQ(sizing(0, "e4m3:1x128")(), 0U);
}

}  // namespace
}  // namespace octad::test

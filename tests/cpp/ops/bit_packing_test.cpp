#include <gtest/gtest.h>

#include "support/buffer.h"
#include "support/refusal.h"

namespace octad::test {
namespace {

using Dimension = BitLayout::Dimension;

TEST(BitPacking, CountsWords) {
  EXPECT_EQ(packed_extent(0, 4, DType::kInt32), 0);
  EXPECT_EQ(packed_extent(32, 3, DType::kInt32), 3);
  EXPECT_EQ(packed_extent(33, 3, DType::kInt32), 4);
  EXPECT_EQ(packed_extent(5, 4, DType::kUInt8), 3);
}

TEST(BitPacking, TakesVectorsAndEmptyTensors) {
  const uint8_t codes[] = {1, 2, 3};
  uint32_t word = 0;
  pack_bits(TensorView::contiguous(codes, DType::kUInt8, {3}), TensorView::contiguous(&word, DType::kInt32, {1}), {});
  EXPECT_EQ(word, 0x321U);
  EXPECT_NO_THROW(unpack_bits(TensorView::contiguous(nullptr, DType::kInt32, {0, 2}),
                              TensorView::contiguous(nullptr, DType::kInt8, {0, 16}), {}));
}

TEST(BitPacking, RefusesWhatItCannotPack) {
  const Tensor codes(DType::kUInt8, 2, 16);
  const Tensor words(DType::kInt32, 2, 2);
  const Tensor bytes(DType::kUInt8, 2, 8);
  const auto packing = [&](const TensorView& from, const TensorView& to, const BitLayout& layout) {
    return [=] { pack_bits(from, to, layout); };
  };
  const auto with = [&](const BitLayout& layout) { return packing(codes.view(), words.view(), layout); };
  EXPECT_TRUE(refuses(with({0}), "pack_bits: bits", "from 1 to 8", "0"));
  EXPECT_TRUE(refuses(with({.offset = 16}), "pack_bits: offset", "from 0 to 15", "16"));
  EXPECT_TRUE(refuses(with({.offset = -1}), "pack_bits: offset", "from 0 to 15", "-1"));
  EXPECT_TRUE(refuses(with({3, Dimension::kCols, BitLayout::Order::kEvenFirst}), "pack_bits: bits", "4", "3"));
  EXPECT_TRUE(refuses(with({8}), "pack_bits: words", "[2, 4]", "[2, 2]"));
  EXPECT_TRUE(refuses(with({4, Dimension::kRows}), "pack_bits: words", "[1, 16]", "[2, 2]"));
  EXPECT_TRUE(
      refuses(packing(codes.view(), bytes.view(), {.stores_one_less = true}), "pack_bits: words", "int32", "uint8"));
  EXPECT_TRUE(refuses(packing(words.view(), words.view(), {}), "pack_bits: codes", "int8 or uint8", "int32"));
  EXPECT_TRUE(refuses(packing(codes.view(), codes.view(), {8}), "pack_bits: words", "its own", "overlaps codes"));
  EXPECT_TRUE(refuses(packing(codes.vector_view(), words.vector_view(), {4, Dimension::kRows}), "pack_bits: codes",
                      "rows", "[16]"));
  TensorView repeated = codes.view();
  repeated.strides[0] = 0;
  EXPECT_TRUE(refuses([&] { unpack_bits(words.view(), repeated, {}); }, "unpack_bits: codes", "not share", "[0, 1]"));
}

}  // namespace
}  // namespace octad::test

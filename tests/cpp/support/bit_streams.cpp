#include <gtest/gtest.h>

#include <utility>
#include <vector>

#include "support/random.h"
#include "support/weight_formats.h"

namespace octad::test {
namespace {

using Dimension = BitLayout::Dimension;
using Order = BitLayout::Order;
using Words = std::vector<uint32_t>;

// The tensor's rows as that many matrices.
TensorView view_on(Site& site, const Tensor& tensor, int64_t batches) {
  const Stack stack = site.stack(tensor, batches);
  return {stack.data,
          stack.dtype,
          site.device(),
          3,
          {batches, stack.rows, stack.cols},
          {stack.batch_stride, stack.row_stride, stack.col_stride}};
}

// Bit by bit.
Words define_stream(const std::vector<uint8_t>& codes, const BitLayout& layout, int word_bits) {
  constexpr int kPlaces[] = {0, 4, 1, 5, 2, 6, 3, 7};
  const bool borrows = layout.stores_one_less && 32 % layout.bits == 0;
  const int64_t count = std::ssize(codes);
  Words words(ceil_div(count * layout.bits, word_bits));
  for (int64_t i = 0; i < count; ++i) {
    const int64_t field = layout.order == Order::kEvenFirst ? i / 8 * 8 + kPlaces[i % 8] : i;
    const uint32_t value = codes[i] + layout.offset - (layout.stores_one_less && !borrows ? 1 : 0);
    for (int bit = 0; bit < layout.bits; ++bit) {
      const int64_t place = field * layout.bits + bit;
      words[place / word_bits] |= (value >> bit & 1) << place % word_bits;
    }
  }
  for (uint32_t& word : words) {
    for (int bit = 0; borrows && bit < 32; bit += layout.bits) word -= 1U << bit;
  }
  return words;
}

void expect_example(Site& site, const std::vector<int>& values, DType dtype, const BitLayout& layout,
                    const Words& expected, DType word = DType::kInt32) {
  const auto line = [&](DType type, int64_t count) {
    return layout.dimension == Dimension::kRows ? Tensor(type, count, 1) : Tensor(type, 1, count);
  };
  const Tensor codes = line(dtype, std::ssize(values));
  const Tensor words = line(word, std::ssize(expected));
  const Tensor unpacked = line(dtype, std::ssize(values));
  for (size_t i = 0; i < values.size(); ++i) codes.at<uint8_t>(0, 0)[i] = values[i];
  const TensorView packed = view_on(site, words, 1);
  pack_bits(view_on(site, codes, 1), packed, layout);
  unpack_bits(packed, view_on(site, unpacked, 1), layout);
  site.fetch();
  EXPECT_EQ(words.bits(), expected);
  EXPECT_EQ(unpacked.bits(), codes.bits());
}

}  // namespace

void check_bit_streams(Site& site, int rounds) {
  Random random(6);
  for (int round = 0; round < rounds && !testing::Test::HasFailure(); ++round) {
    const DType word = random.below(3) == 0 ? DType::kUInt8 : DType::kInt32;
    const bool along_rows = random.below(2) == 0;
    BitLayout layout{round % 3 == 0 ? 4 : 1 + round % 8, along_rows ? Dimension::kRows : Dimension::kCols};
    if (word == DType::kInt32 && layout.bits == 4 && random.below(2) == 0) layout.order = Order::kEvenFirst;
    layout.offset = random.below(2) * random.below(1 << layout.bits);
    layout.stores_one_less = word == DType::kInt32 && random.below(3) == 0;
    const int64_t batches = 1 + random.below(2);
    // Now and then there are more streams, or longer ones, than a tile has.
    const int64_t lines = round % 25 == 4 ? 1025 + random.below(9) : 1 + random.below(round % 5 == 4 ? 150 : 20);
    const int64_t count = round % 25 == 1 ? 8200 + random.below(40) : 1 + random.below(round % 7 == 0 ? 1200 : 200);
    SCOPED_TRACE(testing::Message() << "round " << round << ": " << lines << " by " << count);

    const auto make = [&](DType type, int64_t length) {
      return Tensor(type, batches * (along_rows ? length : lines), along_rows ? lines : length, random.pick(kLayouts));
    };
    // Where element `i` of a line lies in `bits()`, for lines of that length.
    const auto at = [&](int64_t line, int64_t i, int64_t length) {
      return along_rows ? (line / lines * length + i) * lines + line % lines : line * length + i;
    };
    // Most codes are too large, or negative.
    const Tensor codes = make(random.below(2) == 0 ? DType::kInt8 : DType::kUInt8, count);
    for (int64_t i = 0; i < codes.rows * codes.cols; ++i)
      *codes.at<uint8_t>(i / codes.cols, i % codes.cols) = random.below(256);
    const int64_t length = packed_extent(count, layout.bits, word);
    const Tensor words = make(word, length);
    const Tensor unpacked = make(codes.dtype, count);
    const TensorView packed = view_on(site, words, batches);
    pack_bits(view_on(site, codes, batches), packed, layout);
    unpack_bits(packed, view_on(site, unpacked, batches), layout);
    site.fetch();

    Words plain = codes.bits();
    Words expected(words.rows * words.cols);
    for (int64_t line = 0; line < batches * lines; ++line) {
      std::vector<uint8_t> own(count);
      for (int64_t i = 0; i < count; ++i) own[i] = plain[at(line, i, count)];
      const Words stream = define_stream(own, layout, 8 * size_bytes(word));
      ASSERT_EQ(std::ssize(stream), length);
      for (int64_t i = 0; i < length; ++i) expected[at(line, i, length)] = stream[i];
    }
    for (uint32_t& code : plain) {
      code %= 1U << layout.bits;
      if (codes.dtype == DType::kInt8 && code >> (layout.bits - 1) != 0) code += 256 - (1U << layout.bits);
    }
    EXPECT_TRUE(words.bits() == expected);
    EXPECT_TRUE(unpacked.bits() == plain);
    EXPECT_TRUE(words.gaps_are_unwritten() && unpacked.gaps_are_unwritten());
  }
}

void check_checkpoint_examples(Site& site) {
  constexpr DType kUnsigned = DType::kUInt8;
  constexpr BitLayout kGptqV1Zeros{.dimension = Dimension::kRows, .stores_one_less = true};
  constexpr BitLayout kAwq{4, Dimension::kRows, Order::kEvenFirst};
  expect_example(site, {1, 2, 3, 4, 5, 6, 7, 15}, kUnsigned, {}, {0xF7654321});
  expect_example(site, {8, 8, 8, 8, 8, 8, 8, 8}, kUnsigned, {4, Dimension::kRows}, {0x88888888});
  expect_example(site, {8, 8, 8, 8, 8, 8, 8, 8}, kUnsigned, kGptqV1Zeros, {0x77777777});
  expect_example(site, {8, 0, 8, 8, 8, 8, 8, 8}, kUnsigned, kGptqV1Zeros, {0x777776F7});
  expect_example(site, {1, 2, 3, 4, 5, 6, 7, 15}, kUnsigned, kAwq, {0xF6427531});
  expect_example(site, {8, 7, 8, 8, 8, 8, 8, 9}, kUnsigned, kAwq, {0x98878888});
  expect_example(site, {-8, -1, 0, 1, 2, 3, 4, 7}, DType::kInt8, {.offset = 8}, {0xFCBA9870});
  expect_example(site, {-128, -1, 0, 127}, DType::kInt8, {.bits = 8, .offset = 128}, {0xFF807F00});
  expect_example(site, {-8, 0, 7}, DType::kInt8, {.offset = 8}, {0xF80});
  expect_example(site, {1, 11, 7, 14}, kUnsigned, {}, {0xB1, 0xE7}, DType::kUInt8);
  // At 3 bits, codes 10 and 21 cross the edge of a word.
  std::vector<int> crossing(32);
  crossing[10] = 7;
  crossing[21] = 5;
  expect_example(site, crossing, kUnsigned, {3}, {0xC0000000, 0x80000001, 0x2});
}

}  // namespace octad::test

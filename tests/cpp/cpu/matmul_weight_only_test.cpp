// Weight-only layers: packing, and each output against a float64 product of the plain codes.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "cpu/backend.h"
#include "formats/cpu_groups.h"
#include "reference/reference.h"
#include "support/random.h"
#include "support/settings.h"

namespace octad::test {
namespace {

using MatmulWeightOnly = EveryIsa;
OCTAD_TEST_EVERY_ISA(MatmulWeightOnly);

constexpr Coding kCodings[] = {Coding::kUInt4, Coding::kUInt8, Coding::kE4M3, Coding::kE2M1};
constexpr int kGroups[] = {32, 64, 128, kWholeExtent};
constexpr DType kScaleDTypes[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kUInt8, DType::kE4M3};

enum class Order : uint8_t { kIdentity, kStretched, kShuffled };

struct Case {
  int n;
  int k;
  Coding coding;
  int group_cols = kBlockSize;
  DType scale_dtype = DType::kFloat32;
  bool has_zeros = false;
  bool is_signed = false;
  bool has_globals = false;
  Order order = Order::kIdentity;
  int block_rows = 1;
  Layout layout = Layout::kContiguous;
};

Case random_case(Random& random, Coding coding, int n, int k) {
  const bool is_integer = middle_of(coding) != 0;
  const int kind = random.below(3);
  Case c{n, k, coding, coding == Coding::kE2M1 && kind == 0 ? 16 : random.pick(kGroups), random.pick(kScaleDTypes)};
  c.has_zeros = is_integer && kind != 0;
  c.is_signed = is_integer && kind == 0;
  c.has_globals = random.below(2) == 0;
  c.order = c.group_cols == kWholeExtent ? Order::kIdentity : static_cast<Order>(random.below(3));
  c.block_rows = random.below(4) == 0 ? 5 : 1;
  c.layout = random.pick(kLayouts);
  if (bits_of(coding) == 8 && !c.has_zeros && c.group_cols != kWholeExtent && random.below(3) == 0) {
    c.block_rows = kSharingRows << random.below(2);
    c.scale_dtype = DType::kFloat32;
  }
  return c;
}

// Random plain weights, and the same ones packed.
class Layer {
 public:
  Layer(Random& random, const Case& c) : c_(c), block_of_(c.k) {
    const int64_t blocks = arrange_columns(random);
    const DType code_dtype = c.is_signed ? DType::kInt8 : c.coding == Coding::kE4M3 ? DType::kE4M3 : DType::kUInt8;
    codes = Tensor(code_dtype, c.n, c.k, c.layout);
    scales = Tensor(c.scale_dtype, ceil_div(c.n, c.block_rows), blocks, c.layout);
    zeros = Tensor(DType::kUInt8, scales.rows, blocks);
    globals = random.floats(DType::kFloat32, c.n, 1);
    const int levels = 1 << bits_of(c.coding);
    for (int i = 0; i < c.n * c.k; ++i) {
      const int code = c.coding == Coding::kE4M3 ? random.code(DType::kE4M3) : random.below(levels);
      *codes.at<uint8_t>(i / c.k, i % c.k) = static_cast<uint8_t>(c.is_signed ? code - levels / 2 : code);
    }
    for (int64_t i = 0; i < scales.rows * blocks; ++i) {
      const float power = std::ldexp(1.0f, -random.below(4) - bits_of(c.coding) / 2);
      ScaleGrid::of(scales).store(0, i / blocks, i % blocks,
                                  c.scale_dtype == DType::kUInt8 ? power : power * random.value());
      *zeros.at<uint8_t>(i / blocks, i % blocks) = static_cast<uint8_t>(random.below(levels));
    }
    pack();
  }

  void pack() {
    w_ = {nullptr, c_.n, packed_cols_, c_.coding, c_.group_cols, c_.scale_dtype, c_.has_zeros};
    w_.shares_scales = c_.block_rows % kSharingRows == 0;
    packed_ = GuardedBuffer(cpu_groups::Layout(w_).bytes(), sizeof(float));
    w_.data = packed_.data();
    cpu::pack(repacking(codes, scales, zeros, globals));
  }

  [[nodiscard]] testing::AssertionResult unpacks_as_it_was() const {
    const std::array plain{&codes, &scales, &zeros, &globals};
    std::array<Tensor, 4> again;
    for (int i = 0; i < 4; ++i)
      again.at(i) = Tensor(plain.at(i)->dtype, plain.at(i)->rows, plain.at(i)->cols, c_.layout);
    cpu::unpack(repacking(again[0], again[1], again[2], again[3]));
    const std::array exists{true, true, c_.has_zeros, c_.has_globals};
    for (int i = 0; i < 4; ++i) {
      if (exists.at(i) && (again.at(i).bits() != plain.at(i)->bits() || !again.at(i).gaps_are_unwritten())) {
        return failure() << "part " << i << " differs";
      }
    }
    return testing::AssertionSuccess();
  }

  [[nodiscard]] Tensor run(const Matrix& a, const Matrix& bias = {}, Tensor out = {},
                           bool batch_invariant = false) const {
    if (out.data == nullptr) out = Tensor(DType::kFloat32, a.rows, c_.n);
    const WeightOnlyProduct product{a, w_, order_, bias, out};
    const cpu::Isa isa = cpu::selected_isa();
    if (isa == cpu::Isa::kScalar) {
      reference::matmul(product);
      return out;
    }
    Context context;
    context.batch_invariant = batch_invariant;
    const GuardedBuffer workspace(cpu::matmul_workspace_bytes(isa, product, context), kWorkspaceAlignmentBytes);
    context.workspace = workspace.data();
    cpu::matmul(isa, product, context);
    return out;
  }

  // No kernel rounds a weight, so the bound is that of float32 sums.
  [[nodiscard]] testing::AssertionResult solves(const Matrix& a, const Matrix& bias = {}, const Tensor& to = {}) const {
    const Tensor out = run(a, bias, to);
    const double unit = out.dtype == DType::kFloat32 ? 0x1p-24 : out.dtype == DType::kFloat16 ? 0x1p-11 : 0x1p-8;
    const double least = out.dtype == DType::kFloat16 ? 0x1p-25 : 0;
    std::vector<double> left(a.rows * c_.k);
    for (int i = 0; i < a.rows * c_.k; ++i) left[i] = a.load(i / c_.k, i % c_.k);
    std::vector<double> right(c_.k);
    for (int row = 0; row < c_.n; ++row) {
      for (int col = 0; col < c_.k; ++col) right[col] = weight(row, col);
      for (int64_t token = 0; token < a.rows; ++token) {
        double exact = bias.rows != 0 ? bias.load(0, row) : 0;
        double squares = exact * exact;
        for (int col = 0; col < c_.k; ++col) {
          const double term = left[token * c_.k + col] * right[col];
          exact += term;
          squares += term * term;
        }
        const double got = out.load(token, row);
        const double bound = least + unit * std::abs(exact) + 0x1p-14 * (std::abs(exact) + std::sqrt(squares));
        if (std::isnan(exact) ? std::isnan(got)
                              : got == exact || (std::isfinite(exact) && std::abs(got - exact) <= bound))
          continue;
        return failure() << a.rows << " tokens of " << octad::name(a.dtype) << ": out[" << token << ", " << row
                         << "] is " << got << ", not " << exact;
      }
    }
    return out.gaps_are_unwritten() ? testing::AssertionSuccess() : failure() << "wrote between the outputs";
  }

  Tensor codes;
  Tensor scales;
  Tensor zeros;
  Tensor globals;

 private:
  // Returns the number of blocks. Unless the order is the identity, each is narrower than its group.
  int64_t arrange_columns(Random& random) {
    const int width = c_.order == Order::kIdentity ? c_.group_cols : c_.group_cols - 3;
    const int origin = c_.order == Order::kStretched ? 5 : 0;
    const int blocks = (c_.k - 1 + origin) / width + 1;
    packed_cols_ = c_.order == Order::kIdentity ? c_.k : blocks * c_.group_cols - 3;
    order_ = {.source_cols = c_.k, .block_cols = width, .stretch = c_.group_cols, .origin = origin};
    for (int col = 0; col < c_.k; ++col) block_of_[col] = (col + origin) / width;
    if (c_.order != Order::kShuffled) return blocks;
    std::vector<int> shuffled(c_.k);
    std::iota(shuffled.begin(), shuffled.end(), 0);
    for (int i = 1; i < c_.k; ++i) std::swap(shuffled[i], shuffled[random.below(i + 1)]);
    columns_.assign(packed_cols_, -1);
    for (int group = 0; group < blocks; ++group) blocks_.push_back(blocks - 1 - group);
    for (int i = 0; i < c_.k; ++i) {
      columns_[i / width * c_.group_cols + i % width] = shuffled[i];
      block_of_[shuffled[i]] = blocks_[i / width];
    }
    order_ = {.source_cols = c_.k, .columns = columns_.data(), .blocks = blocks_.data(), .has_tables = true};
    return blocks;
  }

  [[nodiscard]] Repacking repacking(const Matrix& q, const Matrix& s, const Matrix& z, const Matrix& g) const {
    QuantizedStack plain{{q}, ScaleGrid::of(s), c_.block_rows, order_.block_cols};
    if (c_.has_zeros) plain.zeros = {z};
    if (c_.has_globals) plain.global_scales = {g};
    return {plain, w_, order_};
  }

  [[nodiscard]] double weight(int row, int col) const {
    constexpr std::array kE2M1{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
    const int code = *codes.at<uint8_t>(row, col);
    const int down = row / c_.block_rows;
    double level = code - (c_.has_zeros ? *zeros.at<uint8_t>(down, block_of_[col]) : middle_of(c_.coding));
    if (codes.dtype != DType::kUInt8) level = codes.load(row, col);
    if (c_.coding == Coding::kE2M1) level = kE2M1.at(code % 8) * (code < 8 ? 1 : -1);
    return level * ScaleGrid::of(scales).load(0, down, block_of_[col]) * (c_.has_globals ? globals.load(row, 0) : 1);
  }

  [[nodiscard]] testing::AssertionResult failure() const {
    return testing::AssertionFailure() << c_.n << "x" << c_.k << ", coding " << static_cast<int>(c_.coding)
                                       << " in groups of " << c_.group_cols << ", " << octad::name(c_.scale_dtype)
                                       << " scales, order " << static_cast<int>(c_.order) << ": ";
  }

  Case c_;
  std::vector<int> block_of_;
  std::vector<int32_t> columns_;
  std::vector<int32_t> blocks_;
  int64_t packed_cols_ = 0;
  ColumnOrder order_;
  GroupedWeights w_;
  GuardedBuffer packed_;
};

TEST(WeightOnlyPacking, LosesNothing) {
  Random random;
  for (int i = 0; i < 160; ++i) {
    const Case c = random_case(random, kCodings[i % 4], 1 + random.below(40), 1 + random.below(i < 150 ? 200 : 2200));
    ASSERT_TRUE(Layer(random, c).unpacks_as_it_was());
  }
}

TEST(WeightOnlyPacking, AddsLittleToCodesScalesAndZeros) {
  const GroupedWeights w{nullptr, 512, 1024, Coding::kUInt4, 128, DType::kFloat16, true};
  EXPECT_LE(cpu_groups::Layout(w).bytes(), 512 * (512 + 8 * 3) * 101 / 100);
}

TEST_P(MatmulWeightOnly, EveryCodingAndTileHeight) {
  Random random;
  for (const Coding coding : kCodings) {
    for (const int m : {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 25, 37}) {
      for (const DType dtype : kFloatDTypes) {
        const Case c =
            random_case(random, coding, 1 + random.below(m < 5 ? 100 : 40), 1 + random.below(m < 3 ? 700 : 300));
        const Tensor bias = random.floats(random.pick(kFloatDTypes), 1, c.n, random.pick(kLayouts));
        // float16 could overflow.
        const Tensor out(random.below(3) == 0 ? DType::kBFloat16 : DType::kFloat32, m, c.n, random.pick(kLayouts));
        ASSERT_TRUE(Layer(random, c).solves(random.floats(dtype, m, c.k, random.pick(kLayouts)),
                                            random.below(2) == 0 ? Matrix(bias) : Matrix{}, out));
      }
    }
  }
}

TEST_P(MatmulWeightOnly, ManyGroupsAndSeveralPasses) {
  Random random;
  for (const Coding coding : kCodings) {
    const Layer deep(random, {17, 2300, coding, kBlockSize, DType::kFloat16, middle_of(coding) != 0});
    EXPECT_TRUE(deep.solves(random.floats(DType::kBFloat16, 1, 2300)));
    EXPECT_TRUE(deep.solves(random.floats(DType::kBFloat16, 13, 2300)));
    const Layer small(random, {3, 270, coding, 32, DType::kUInt8});
    EXPECT_TRUE(small.solves(random.floats(DType::kBFloat16, 270, 270)));
    EXPECT_TRUE(small.solves(random.floats(DType::kFloat32, 270, 270)));
  }
}

// Where a large activation meets a weight of 0, the small ones alone make the result.
TEST_P(MatmulWeightOnly, ActivationsOfAnyMagnitude) {
  Random random;
  for (const Coding coding : kCodings) {
    for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
      Layer layer(random, {20, 300, coding});
      for (int row = 0; row < 20; ++row) *layer.codes.at<uint8_t>(row, 7) = static_cast<uint8_t>(middle_of(coding));
      layer.pack();
      const Tensor a = random.floats(dtype, 14, 300);
      for (int col = 0; col < 300; ++col) {
        a.store(0, col, std::ldexp(random.value(), random.below(60) - 30));
        a.store(1, col, std::ldexp(random.value(), -100));
        a.store(2, col, std::ldexp(random.value(), 105));
        a.store(3, col, 0);
      }
      a.store(4, 7, 1e9f);
      a.store(5, 299, std::numeric_limits<float>::quiet_NaN());
      a.store(6, 130, std::numeric_limits<float>::infinity());
      EXPECT_TRUE(layer.solves(a));
    }
  }
}

TEST_P(MatmulWeightOnly, LargestSums) {
  Random random;
  Layer layer(random, {2, 600, Coding::kUInt8, kWholeExtent, DType::kFloat32, true});
  for (int row = 0; row < 2; ++row) {
    std::fill_n(layer.codes.at<uint8_t>(row, 0), 600, 255 * row);
    *layer.zeros.at<uint8_t>(row, 0) = static_cast<uint8_t>(255 - 255 * row);
  }
  layer.pack();
  const Tensor a(DType::kFloat32, 1, 600);
  a.fill(std::nextafter(2.0f, 0.0f));
  EXPECT_TRUE(layer.solves(a));
}

// Limbs at the ends of what one int16, or two signed bytes, hold. The scales are the least that E8M0 has.
TEST_P(MatmulWeightOnly, LargestSumsOfOneTokenAndFourBitCodes) {
  Random random;
  for (const Coding coding : {Coding::kUInt4, Coding::kE2M1}) {
    Layer layer(random, {1, 128, coding, kBlockSize, DType::kUInt8});
    std::fill_n(layer.codes.at<uint8_t>(0, 0), 128, coding == Coding::kE2M1 ? 7 : 15);
    *layer.scales.at<uint8_t>(0, 0) = 0;
    layer.pack();
    const Tensor a(DType::kFloat32, 1, 128);
    for (const float limb : {32639.0f, 32640.0f, 32767.0f, -32640.0f, -32767.0f, 16384 + 511.0f / 512}) {
      a.fill(std::ldexp(limb, 60));
      EXPECT_TRUE(layer.solves(a)) << limb;
    }
  }
}

TEST_P(MatmulWeightOnly, NanCodesAndScalesReachOnlyTheirRows) {
  Random random;
  for (const DType scale_dtype : kScaleDTypes) {
    for (const Coding coding : {Coding::kE4M3, Coding::kE2M1}) {
      Layer layer(random, {35, 100, coding, 32, scale_dtype});
      ScaleGrid::of(layer.scales).store(0, 18, 3, std::numeric_limits<float>::quiet_NaN());
      if (coding == Coding::kE4M3) *layer.codes.at<uint8_t>(3, 9) = *layer.codes.at<uint8_t>(34, 99) = 0xff;
      layer.pack();
      for (const int m : {1, 13}) EXPECT_TRUE(layer.solves(random.floats(DType::kBFloat16, m, 100)));
    }
  }
}

TEST_P(MatmulWeightOnly, BitsDependNeitherOnThreadsNorOnTheBatch) {
  Random random;
  for (const Coding coding : kCodings) {
    const Layer layer(random, random_case(random, coding, 150, 300));
    const Tensor a = random.floats(coding == Coding::kUInt8 ? DType::kFloat32 : DType::kBFloat16, 20, 300);
    const ScopedThreads one(1);
    const std::vector<uint32_t> all = layer.run(a, {}, {}, true).bits();
    const ScopedThreads three(3);
    for (const int m : {1, 3, 7, 20}) {
      Matrix last = a;
      last.data = a.buffer.data() + (20 - m) * a.row_stride * a.element_bytes();
      last.rows = m;
      EXPECT_EQ(layer.run(last, {}, {}, true).bits(), std::vector(all.end() - m * 150, all.end())) << m;
    }
  }
}

}  // namespace
}  // namespace octad::test

// Grouped products and expert layers, against the reference's loops in float64.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <type_traits>
#include <vector>

#include "cpu/passes.h"
#include "reference/reference.h"
#include "support/expert_weights.h"
#include "support/settings.h"

namespace octad::test {
namespace {

using MatmulGrouped = EveryIsa;
using MatmulExperts = EveryIsa;
// The first instruction set is the reference itself.
INSTANTIATE_TEST_SUITE_P(, MatmulGrouped, testing::ValuesIn(kIsas + 1, std::end(kIsas)), name_of_isa);
INSTANTIATE_TEST_SUITE_P(, MatmulExperts, testing::ValuesIn(kIsas + 1, std::end(kIsas)), name_of_isa);

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// Each element is within `tolerance` times the sum of its own magnitude and its row's root mean square. NaNs and
// infinities lie in the same places, and so do rows that nobody wrote.
testing::AssertionResult is_close(const Tensor& got, const Tensor& exact, double tolerance) {
  for (int64_t row = 0; row < got.rows; ++row) {
    double squares = 0;
    for (int64_t col = 0; col < got.cols; ++col) {
      if (const double value = exact.load(row, col); std::isfinite(value)) squares += value * value;
    }
    const double typical = std::sqrt(squares / static_cast<double>(got.cols));
    for (int64_t col = 0; col < got.cols; ++col) {
      const double a = got.load(row, col);
      const double b = exact.load(row, col);
      if (std::isfinite(b) ? std::abs(a - b) <= tolerance * (std::abs(b) + typical) : a == b) continue;
      if (std::isnan(a) && std::isnan(b)) continue;
      return testing::AssertionFailure() << "out[" << row << ", " << col << "] is " << a << ", not " << b;
    }
  }
  return got.gaps_are_unwritten() ? testing::AssertionSuccess() : testing::AssertionFailure() << "wrote between rows";
}

template <class Operands>
Tensor run(Operands operands, const Tensor& out, bool batch_invariant = false) {
  constexpr bool kIsLayer = std::is_same_v<Operands, ExpertLayer>;
  const cpu::Isa isa = cpu::selected_isa();
  operands.out = out;
  Context context{.batch_invariant = batch_invariant};
  if constexpr (kIsLayer) {
    context.workspace_bytes = cpu::experts_workspace_bytes(isa, operands, context);
  } else {
    context.workspace_bytes = cpu::matmul_workspace_bytes(isa, operands, context);
  }
  const GuardedBuffer workspace(context.workspace_bytes, kWorkspaceAlignmentBytes);
  context.workspace = workspace.data();
  if constexpr (kIsLayer) {
    cpu::experts(isa, operands, context);
  } else {
    cpu::matmul(isa, operands, context);
  }
  return out;
}

testing::AssertionResult multiplies(const ExpertWeights& w, const ScaledMatrix& a, Grouping grouping,
                                    const std::vector<int32_t>& values, int64_t extra_scales_stride = 0,
                                    bool batch_invariant = false) {
  const int64_t rows = a.values.rows;
  const Tensor exact(DType::kFloat32, rows, w.n());
  const GroupedProduct product{a, extra_scales_stride, w, {grouping, {values.data()}, w.experts, rows}, exact};
  reference::matmul(product);
  return is_close(run(product, Tensor(DType::kFloat32, rows, w.n(), Layout::kPaddedRows), batch_invariant), exact,
                  0x1p-14);
}

DType input_dtype(const ExpertForm& form, int round) {
  return round % 2 == 0 ? DType::kFloat32 : form.holds_floats() ? form.dtype : DType::kBFloat16;
}

TEST_P(MatmulGrouped, EveryFormAndGrouping) {
  Random random;
  for (const ExpertForm& form : kExpertForms) {
    for (int round = 0; round < 4; ++round) {
      const int k = 1 + random.below(290);
      RandomExperts w(random, form, 4, 17 + random.below(60), k, random.pick(kLayouts));
      if (round > 1) w.add_biases(random);
      const Tensor a = random.floats(input_dtype(form, round + 1), 24, k, random.pick(kLayouts));
      std::vector<int32_t> ids(24);
      std::ranges::generate(ids, [&] { return random.below(6) - 1; });
      const std::vector<int32_t> values[] = {{2, 3, 3, 20, 23}, {0, 14, 16, 23}, {6, 0, 1, 4}, ids};
      EXPECT_TRUE(multiplies(w, {a, {}}, static_cast<Grouping>(round), values[round])) << form.name << ", " << round;
    }
  }
}

TEST_P(MatmulGrouped, SixteenBitWeightsInEveryKernel) {
  Random random;
  for (const ExpertForm& form : std::span(kExpertForms, 2)) {
    for (const int m : {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 25, 37}) {
      for (const bool batch_invariant : {false, true}) {
        const int k = 1 + random.below(m < 6 ? 600 : 300);
        const Layout layout = m < 6 ? Layout::kPaddedRows : random.pick(kLayouts);
        const RandomExperts w(random, form, 1, 17 + random.below(m < 6 ? 120 : 24), k, layout);
        w.matrix.values.store(3, k - 1, kNan);
        w.matrix.values.store(16, 0, std::numeric_limits<float>::infinity());
        const Tensor a = random.floats(input_dtype(form, m), m, k);
        EXPECT_TRUE(multiplies(w, {a, {}}, Grouping::kEnds, {m}, 0, batch_invariant)) << form.name << ", " << m;
      }
    }
  }
}

TEST_P(MatmulGrouped, QuantizedRowsWithScalesInPartsOfTheirOwn) {
  Random random;
  for (const ExpertForm& form : kExpertForms) {
    if (form.holds_floats() || form.dtype == DType::kUInt8) continue;
    const RandomExperts w(random, form, 3, 20, 200);
    const Element element = form.dtype == DType::kInt8   ? Element::kInt8
                            : form.dtype == DType::kE4M3 ? Element::kE4M3
                                                         : Element::kE4M3Fnuz;
    const Quantized longer = random.quantized({element, 1, 64}, 52, 200);
    ScaledMatrix a = longer.matrix();
    a.values.rows = a.scales.rows = 42;
    EXPECT_TRUE(multiplies(w, a, Grouping::kCounts, {1, 14, 5}, 5 * a.scales.row_stride)) << form.name;
  }
}

TEST_P(MatmulGrouped, SeveralPassesAndWaves) {
  Random random;
  constexpr int kExperts = 2 * cpu::kMostPasses + 3;
  constexpr int kRows = 5 * cpu::kMaxTaskTokens;
  // Half of the rows are one expert's.
  std::vector<int32_t> ids(kRows);
  std::ranges::generate(ids, [&] { return std::min(random.below(2 * kExperts), kExperts - 1); });
  const Tensor a = random.floats(DType::kBFloat16, kRows, 20);
  for (const ExpertForm& form : {kExpertForms[1], kExpertForms[7]}) {
    const ScopedThreads three(3);
    EXPECT_TRUE(multiplies(RandomExperts(random, form, kExperts, 9, 20), {a, {}}, Grouping::kIds, ids)) << form.name;
  }
}

TEST_P(MatmulGrouped, WrongOffsetsAndCountsStayInBounds) {
  using Limits = std::numeric_limits<int32_t>;
  Random random;
  const RandomExperts w(random, kExpertForms[3], 3, 70, 300);
  const Tensor a = random.floats(DType::kBFloat16, 12, 300);
  const ScopedThreads three(3);
  for (const Grouping grouping : {Grouping::kOffsets, Grouping::kEnds, Grouping::kCounts}) {
    EXPECT_TRUE(multiplies(w, {a, {}}, grouping, {Limits::min(), Limits::max(), -1, 13}));
    EXPECT_TRUE(multiplies(w, {a, {}}, grouping, {9, 2, 11, 1}));
    EXPECT_TRUE(multiplies(w, {a, {}}, grouping, {0, 0, 0, 0}));
  }
}

TEST_P(MatmulGrouped, WithoutColumnsGivesTheBias) {
  Random random;
  for (const ExpertForm& form : {kExpertForms[1], kExpertForms[2]}) {
    RandomExperts w(random, form, 2, 20, 0);
    w.add_biases(random);
    EXPECT_TRUE(multiplies(w, {Tensor(DType::kBFloat16, 16, 0), {}}, Grouping::kEnds, {1, 15})) << form.name;
  }
}

// Layers of some of 6 experts, for tokens that choose 3 with repeats.
struct Layer {
  static constexpr int kTopK = 3;

  Layer(Random& random, const ExpertForm& form, DType dtype, int tokens, int hidden, int inner)
      : gate_up(random, form, 4, 2 * inner, hidden),
        down(random, form, 4, hidden, inner),
        x(random.floats(dtype, tokens, hidden, random.pick(kLayouts))),
        weights(random.floats(random.pick(kFloatDTypes), tokens, kTopK)),
        ids(static_cast<size_t>(tokens) * kTopK) {
    for (int pair = 0; pair < tokens * kTopK; ++pair) {
      ids[pair] = pair == 0 ? 1 : random.below(6);
      if (ids[pair] == 0 || ids[pair] == 5) weights.store(pair / kTopK, pair % kTopK, kNan);
    }
  }

  [[nodiscard]] ExpertLayer operands(int64_t first, int64_t count) const {
    const Routing routing{
        {ids.data() + first * kTopK, kTopK, true}, 1, ExpertWeights::rows_of(weights, first, count), 1, 4, 6};
    return {ExpertWeights::rows_of(x, first, count), routing, {gate_up, quantizes, activations},
            {down, quantizes, activations},          gating,  {}};
  }

  [[nodiscard]] testing::AssertionResult is_solved(double tolerance, Layout layout = Layout::kContiguous) const {
    const Tensor exact(x.dtype, x.rows, x.cols);
    ExpertLayer layer = operands(0, x.rows);
    layer.out = exact;
    reference::experts(layer);
    return is_close(run(layer, Tensor(x.dtype, x.rows, x.cols, layout)), exact, tolerance);
  }

  RandomExperts gate_up;
  RandomExperts down;
  Tensor x;
  Tensor weights;
  std::vector<int64_t> ids;
  bool quantizes = false;
  ActivationFormat activations{{.code_dtype = DType::kInt8}};
  Gating gating{};
};

// In 16 bits, a gate, hidden value or result may round the other way, and so may the output.
double tolerance_of(DType dtype) {
  return dtype == DType::kFloat32 ? 0x1p-14 : dtype == DType::kFloat16 ? 0x1p-9 : 0x1p-6;
}

TEST_P(MatmulExperts, EveryForm) {
  Random random;
  for (const ExpertForm& form : kExpertForms) {
    for (int round = 0; round < 4; ++round) {
      const DType dtype = input_dtype(form, round);
      Layer layer(random, form, dtype, round < 2 ? 1 : 27, 20 + random.below(120), 1 + random.below(40));
      if (round % 3 == 0) {
        layer.gate_up.add_biases(random);
        layer.down.add_biases(random);
        layer.gating = {1.5f, 1.702f, 1};
      }
      EXPECT_TRUE(layer.is_solved(tolerance_of(dtype), random.pick(kLayouts))) << form.name << ", " << round;
    }
  }
}

// In bfloat16 nearly all hidden values are the reference's, so their codes are too.
TEST_P(MatmulExperts, QuantizesInt8Activations) {
  Random random;
  const float scale = 0.125f;
  for (const ExpertForm& form : {kExpertForms[5], kExpertForms[6]}) {
    for (const int block_cols : {kWholeExtent, 32, 0}) {
      Layer layer(random, form, DType::kBFloat16, block_cols == 32 ? 1 : 22, 150, 70);
      const Tensor unquantized = run(layer.operands(0, 1), Tensor(DType::kBFloat16, 1, 150));
      layer.quantizes = true;
      layer.activations.block_cols = block_cols == 0 ? kWholeExtent : block_cols;
      layer.activations.is_static = block_cols == 0;
      layer.activations.scale = &scale;
      EXPECT_TRUE(layer.is_solved(0x1p-8)) << form.name << ", " << block_cols;
      EXPECT_NE(run(layer.operands(0, 1), Tensor(DType::kBFloat16, 1, 150)).bits(), unquantized.bits());
    }
  }
}

TEST_P(MatmulExperts, OneExpertOrNoneForAllTokens) {
  Random random;
  Layer layer(random, kExpertForms[7], DType::kFloat32, cpu::kMaxTaskTokens / 2, 24, 10);
  layer.weights.fill(0.5f);
  for (const int64_t id : {int64_t{2}, int64_t{-1}, (int64_t{1} << 32) + 2}) {
    std::ranges::fill(layer.ids, id);
    EXPECT_TRUE(layer.is_solved(0x1p-14)) << id;
  }
}

TEST_P(MatmulExperts, NanStaysInItsTokenAndTheOutputMayBeTheInput) {
  Random random;
  Layer layer(random, kExpertForms[3], DType::kFloat32, 4, 1100, 5);
  layer.gating.limit = 1;
  layer.x.store(0, 1099, kNan);
  EXPECT_TRUE(layer.is_solved(0x1p-14));
  const Tensor apart = run(layer.operands(0, 4), Tensor(DType::kFloat32, 4, 1100));
  EXPECT_EQ(run(layer.operands(0, 4), layer.x).bits(), apart.bits());
}

TEST_P(MatmulExperts, BitsDependNeitherOnThreadsNorOnOtherTokens) {
  Random random;
  for (const ExpertForm& form : kExpertForms) {
    Layer layer(random, form, input_dtype(form, 1), 28, 144, 48);
    layer.quantizes = form.dtype == DType::kInt8;
    const auto bits_of_last = [&](int count, int threads) {
      const ScopedThreads limit(threads);
      return run(layer.operands(28 - count, count), Tensor(layer.x.dtype, count, 144), true).bits();
    };
    const std::vector<uint32_t> all = bits_of_last(28, 1);
    for (const int count : {1, 2, 9, 28}) {
      EXPECT_EQ(bits_of_last(count, 5), std::vector(all.end() - count * 144, all.end())) << form.name << ", " << count;
    }
  }
}

TEST_P(MatmulExperts, WorkspaceGrowsWithPairsAndNotWithExpertsOrThreads) {
  Random random;
  const Layer layer(random, kExpertForms[3], DType::kBFloat16, 1, 256, 128);
  const auto bytes = [&](int64_t tokens, int experts, int threads) {
    const ScopedThreads limit(threads);
    ExpertLayer operands = layer.operands(0, tokens);
    operands.routing.experts = experts;
    return static_cast<int64_t>(cpu::experts_workspace_bytes(GetParam(), operands, {}));
  };
  EXPECT_EQ(bytes(1024, 32, 1), bytes(1024, 32, 64));
  EXPECT_EQ(bytes(1024, 64, 1) - bytes(1024, 32, 1), 32 * 4);
  // A pair has its gate and up values, its result, and two indices.
  EXPECT_EQ(bytes(2048, 32, 1) - bytes(1024, 32, 1), 1024 * Layer::kTopK * ((256 + 256) * 2 + 8));
}

}  // namespace
}  // namespace octad::test

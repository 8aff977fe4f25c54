// Random weights of several experts, in each form that the CPU back end takes.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "cpu/backend.h"
#include "cpu/views.h"
#include "formats/cpu_groups.h"
#include "formats/packed_layout.h"
#include "support/random.h"

namespace octad::test {

struct ExpertForm {
  const char* name;
  /// Of floats or codes. `kUInt8` stands for weight-only weights, which the members from `coding` on describe.
  DType dtype;
  int block_cols = kWholeExtent;
  bool packs = false;
  Coding coding = Coding::kUInt4;
  DType scale_dtype = DType::kFloat32;
  bool has_act_order = false;

  [[nodiscard]] bool holds_floats() const { return Matrix{nullptr, dtype}.holds_floats(); }
};

constexpr ExpertForm kExpertForms[] = {
    {"float16", DType::kFloat16},
    {"bfloat16", DType::kBFloat16},
    {"e4m3", DType::kE4M3, 128},
    {"packed e4m3", DType::kE4M3, 128, true},
    {"packed e4m3fnuz", DType::kE4M3Fnuz, 37, true},
    {"int8", DType::kInt8, 64},
    {"packed int8", DType::kInt8, kWholeExtent, true},
    {"uint4", DType::kUInt8, 128, true, Coding::kUInt4, DType::kFloat16},
    {"uint4 in act-order", DType::kUInt8, 32, true, Coding::kUInt4, DType::kBFloat16, true},
    {"uint8", DType::kUInt8, kWholeExtent, true, Coding::kUInt8},
    {"mxfp4", DType::kUInt8, 32, true, Coding::kE2M1, DType::kUInt8},
    {"nvfp4", DType::kUInt8, 16, true, Coding::kE2M1, DType::kE4M3},
    {"mxfp8", DType::kUInt8, 32, true, Coding::kE4M3, DType::kUInt8},
};

/// Owns its memory. A product with them has about the magnitude of its input.
class RandomExperts : public ExpertWeights {
 public:
  RandomExperts(Random& random, const ExpertForm& form, int count, int n, int k, Layout layout = Layout::kContiguous) {
    experts = count;
    if (form.dtype == DType::kUInt8) {
      make_weight_only(random, form, n, k);
    } else {
      form.holds_floats() ? make_floats(random, form.dtype, n, k, layout) : make_codes(random, form, n, k, layout);
    }
  }

  void add_biases(Random& random) { biases = biases_ = random.floats(random.pick(kFloatDTypes), experts, n()); }

 private:
  static float typical(int k) { return 0.5f / std::sqrt(static_cast<float>(k + 1)); }

  void make_floats(Random& random, DType dtype, int n, int k, Layout layout) {
    values_ = Tensor(dtype, int64_t{experts} * n, k, layout);
    for (int64_t i = 0; i < values_.rows * k; ++i) values_.store(i / k, i % k, random.value() * typical(k));
    matrix.values = rows_of(values_, 0, n);
    stride_bytes = n * values_.row_stride * values_.element_bytes();
  }

  void make_codes(Random& random, const ExpertForm& form, int n, int k, Layout layout) {
    values_ = Tensor(form.dtype, int64_t{experts} * n, k, layout);
    scales_ = Tensor(DType::kFloat32, values_.rows, ceil_div(int64_t{k}, form.block_cols), layout);
    for (int64_t row = 0; row < values_.rows; ++row) {
      for (int col = 0; col < k; ++col) *values_.at<uint8_t>(row, col) = random.code(form.dtype);
      for (int col = 0; col < scales_.cols; ++col) scales_.store(row, col, random.value() * typical(k) / 64);
    }
    matrix = {rows_of(values_, 0, n), rows_of(scales_, 0, n), 1, form.block_cols};
    stride_bytes = n * values_.row_stride;
    scales_stride = n * scales_.row_stride;
    if (!form.packs || k == 0) return;
    const int64_t scales_offset = packed_scales_offset(Packing::kCpuPanels, n, k);
    const int64_t blocks = scales_.cols;
    allocate(scales_offset + n * blocks * int64_t{sizeof(float)});
    matrix.values.data = packed_.data();
    matrix.scales = {packed_.data() + scales_offset, DType::kFloat32, n, blocks, blocks};
    matrix.packing = Packing::kCpuPanels;
    scales_stride = stride_bytes / int64_t{sizeof(float)};
    for (int expert = 0; expert < experts; ++expert) {
      const ScaledMatrix own = product(expert, {}, {}).w;
      cpu::pack_codes(rows_of(values_, int64_t{expert} * n, n), own);
      cpu::copy(rows_of(scales_, int64_t{expert} * n, n), own.scales);
    }
  }

  void make_weight_only(Random& random, const ExpertForm& form, int n, int k) {
    is_weight_only = true;
    grouped = {nullptr, n, k, form.coding, form.block_cols, form.scale_dtype, middle_of(form.coding) != 0};
    const int64_t table_offset = round_up(cpu_groups::Layout(grouped).bytes(), sizeof(int32_t));
    allocate(table_offset + int64_t{k} * int64_t{sizeof(int32_t)});
    grouped.data = packed_.data();
    order = {.source_cols = k, .has_tables = form.has_act_order};
    if (order.has_tables) order.columns = advanced(static_cast<int32_t*>(grouped.data), table_offset);
    for (int expert = 0; expert < experts; ++expert) {
      fill(random, cpu_groups::Layout(weight_only_product(expert, {}, {}).w));
      if (!order.has_tables) continue;
      auto* columns = const_cast<int32_t*>(order_of(expert).columns);
      std::iota(columns, columns + k, 0);
      for (int i = 1; i < k; ++i) std::swap(columns[i], columns[random.below(i + 1)]);
    }
  }

  static void fill(Random& random, const cpu_groups::Layout& layout) {
    using cpu_groups::kPanelRows;
    const int bits = bits_of(layout.w.coding);
    const DType byte_dtype = layout.w.coding == Coding::kE4M3 ? DType::kE4M3 : DType::kInt8;
    const float unit = typical(static_cast<int>(layout.w.cols)) / (bits == 4 ? 4.0f : 64.0f);
    for (int64_t panel = 0; panel < layout.panels; ++panel) {
      std::generate_n(layout.codes(panel), layout.panel_bytes - layout.head_bytes,
                      [&] { return random.code(byte_dtype); });
      for (int64_t i = 0; i < layout.groups * kPanelRows; ++i) {
        layout.scales(panel).store(0, i % kPanelRows, i / kPanelRows, std::ldexp(1.0f, -random.below(3)));
        if (layout.w.has_zeros) layout.zeros(panel)[i] = static_cast<uint8_t>(random.below(1 << bits));
      }
      std::generate_n(layout.global_scales(panel), kPanelRows, [&] { return random.value() * unit; });
      layout.nan_rows()[panel] = 0;
    }
  }

  void allocate(int64_t bytes_each) {
    stride_bytes = round_up(bytes_each, sizeof(float));
    packed_ = GuardedBuffer(experts * stride_bytes, sizeof(float));
  }

  Tensor values_;
  Tensor scales_;
  Tensor biases_;
  GuardedBuffer packed_;
};

}  // namespace octad::test

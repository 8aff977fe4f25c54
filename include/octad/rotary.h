#pragma once

#include <cstdint>
#include <optional>

#include "octad/context.h"
#include "octad/tensor_view.h"

namespace octad {

/// Which two of a head's first `d` elements turn together: i and i + d / 2 (NeoX), or 2i and 2i + 1 (GPT-J).
enum class Pairing : uint8_t { kHalves, kNeighbours };

struct RotaryArgs {
  /// int32 or int64 `[tokens]`. A position outside the table makes its token's turned elements NaN.
  TensorView positions{};
  /// `[tokens, heads, head size]`, float32, float16 or bfloat16, changed in place. Both have one type.
  TensorView query{};
  std::optional<TensorView> key{};
  /// `[positions, d]` of any float type: d / 2 cosines, then the sines. Elements from `d` on are left alone.
  TensorView table{};
  Pairing pairing = Pairing::kHalves;
  /// As `positions`, and added to them.
  std::optional<TensorView> offsets{};
};

/// Maps each pair (u, v) to `(u * cos - v * sin, v * cos + u * sin)`, in float32.
void rotary(const RotaryArgs& args, const Context& context = {});

/// DeepSeek's YaRN. With a `factor` of 1 it is the plain rotary embedding.
struct Yarn {
  double base = 10000;
  /// The length that the model was trained for, before it was stretched by `factor`.
  int64_t original_positions = 4096;
  double factor = 1;
  double extrapolation_factor = 1;
  double attention_factor = 1;
  double beta_fast = 32;
  double beta_slow = 1;
  double mscale = 1;
  double mscale_all_dim = 0;
};

/// Fills a table for `rotary` with the positions from 0 on. `out` is on the CPU.
void fill_rotary_table(const Yarn& yarn, const TensorView& out);

}  // namespace octad

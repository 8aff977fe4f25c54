#pragma once

#include <cstddef>
#include <limits>
#include <optional>
#include <variant>

#include "octad/context.h"
#include "octad/rms_norm.h"
#include "octad/tensor_view.h"

namespace octad {

/// `silu(gate) * up` of an input `[..., 2H]` that holds the gate first. Both steps are rounded to the input's type.
struct SiluMul {};

/// For formats other than e4m3, e4m3fnuz and int8, only `amax_cap` and `clips` apply.
struct QuantizeOptions {
  /// What is computed from `x` on the way. The result is rounded to the type of `x`, and then quantized.
  std::variant<std::monostate, SiluMul, RmsNorm> producer{};

  /// Makes the quantizer static: float32 scales that broadcast to `[..., row blocks, column blocks]`.
  std::optional<TensorView> scale{};
  /// Caps the largest magnitude from which a block's dynamic scale comes.
  float amax_cap = std::numeric_limits<float>::infinity();

  /// int32 or int64 `[E]` for `x` of `[E, M, K]`, or `[1]` for `[M, K]`: only that many rows of each matrix are read
  /// and written. The scale of a block of several rows, none of which counts, is unspecified.
  std::optional<TensorView> row_counts{};

  /// Searches each block for the narrower range that has the least squared error. It takes no other option.
  bool clips = false;
};

/// The workspace that `quantize` needs. Only dynamic scales for blocks of several rows can need any.
size_t quantize_workspace_bytes(const TensorView& x, const QuantizedView& out, const QuantizeOptions& options = {});

/// Writes the codes and scales of `x` (float32, float16 or bfloat16) to `out`, which has no origin or group index.
///
/// In IEEE float32, a block's scale is `s = max(amax, 1e-10) / Q`, with Q = 448, 224, 6 or 2^(bits - 1) - 1, and is
/// then rounded to the type that stores it. A code is `x * (1 / s)` rounded to nearest even, saturating. A NaN or
/// infinity makes its block's dynamic scale NaN. Without a producer, every device gives the same bits. Zero points, and
/// a global scale for each matrix, are written too: docs/formats.md has their rules.
void quantize(const TensorView& x, const QuantizedView& out, const Context& context = {},
              const QuantizeOptions& options = {});

/// Writes each value to `out` (float32, float16 or bfloat16): a float32 product, then rounded.
void dequantize(const QuantizedView& q, const TensorView& out, const Context& context = {});

/// Writes the same values in another form: another scale layout, float32 scales, blocks that divide those of `q`, or
/// e4m3fnuz for e4m3. Refuses whatever would round. The codes of `out` may be those of `q`. Its zero points, group
/// index and global scale must be, and with any of them the format and origin stay.
void convert(const QuantizedView& q, const QuantizedView& out, const Context& context = {});

/// Looks for codes, zero points and group indices that are out of range. For each of the three, it writes the row-major
/// index of the first, or -1, to `findings`: contiguous int64 `[3]` on the same device. Other operations do not look;
/// such values give them wrong results, but reach no memory outside their operands.
void find_out_of_range(const QuantizedView& q, const TensorView& findings, const Context& context = {});

}  // namespace octad

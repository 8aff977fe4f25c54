#pragma once

#include <cstdint>

#include "octad/context.h"
#include "octad/tensor_view.h"

namespace octad {

/// How a checkpoint packs codes into words. Along the packed dimension, field i fills `bits` bits from `i * bits` on,
/// counted from the lowest bit of the first word. For codes `[N, K]` and zero points `[N, groups]`:
///
///     tensor                      view of it    layout
///     GPTQ qweight                transposed    {bits}
///     GPTQ qzeros                 transposed    {bits, kRows, .stores_one_less = is_v1}
///     AWQ qweight and qzeros      transposed    {4, kRows, kEvenFirst}
///     compressed-tensors weight   as it is      {bits, .offset = 2^(bits - 1) for int8 codes}
///     its zero points             as it is      {bits, kRows}
///     MXFP4 and NVFP4, uint8      as it is      {4}
struct BitLayout {
  /// The dimension that shrinks: the last, or the one before it.
  enum class Dimension : uint8_t { kCols, kRows };
  /// With `kEvenFirst`, the nibbles of an int32 word hold its codes 0, 2, 4, 6, 1, 3, 5, 7.
  enum class Order : uint8_t { kAscending, kEvenFirst };

  /// From 1 to 8.
  int bits = 4;
  Dimension dimension = Dimension::kCols;
  Order order = Order::kAscending;
  /// A field is its code plus this, modulo `2^bits`. From 0 to `2^bits - 1`.
  int offset = 0;
  /// GPTQ v1's zero points, in int32 words. Where `bits` divides 32, a word of ones is taken from the word as a whole,
  /// so a field of 0 borrows from the next. At other widths each field wraps on its own.
  bool stores_one_less = false;
};

/// How many words of that type (int32 or uint8) hold `count` codes. A last word's spare fields count as 0.
int64_t packed_extent(int64_t count, int bits, DType word);

/// Packs `codes` (int8 or uint8, one to a byte) into `words` (int32 or uint8), which have the same shape but for the
/// `packed_extent`. Both may have any strides. A code that does not fit in `bits` loses its upper bits.
void pack_bits(const TensorView& codes, const TensorView& words, const BitLayout& layout, const Context& context = {});

/// The reverse. int8 codes come back from `-2^(bits - 1)` on, and uint8 ones from 0 on.
void unpack_bits(const TensorView& words, const TensorView& codes, const BitLayout& layout,
                 const Context& context = {});

}  // namespace octad

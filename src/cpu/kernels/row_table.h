// Instantiates every row kernel for one vector type.
#pragma once

#include "cpu/kernels/amax.h"
#include "cpu/kernels/codes.h"
#include "cpu/kernels/fields.h"
#include "cpu/kernels/levels.h"
#include "cpu/kernels/producers.h"
#include "cpu/kernels/rotate.h"
#include "cpu/row_kernels.h"

namespace octad::cpu::kernels {

template <class V>
consteval RowKernels make_row_table() {
  static_assert(V::kLanes <= kSpareEntries);
  return {.scale = scale<V>,
          .raise_group_amax = raise_group_amax<V>,
          .make_scales = make_scales<V>,
          .invert = invert<V>,
          .encode = encode<V>,
          .recode = recode<V>,
          .widen_reaches = widen_reaches<V>,
          .add_errors = add_errors<V>,
          .divide = divide<V>,
          .encode_levels = encode_levels<V>,
          .decode_levels = decode_levels<V>,
          .any_above = any_above<V>,
          .pack_fields = pack_fields<V>,
          .unpack_fields = unpack_fields<V>,
          .insert_field = insert_field<V>,
          .extract_field = extract_field<V>,
          .apply_gating = apply_gating<V>,
          .add_weighted = add_weighted<V>,
          .sum_squares = sum_squares<V>,
          .normalize = normalize<V>,
          .rotate_halves = rotate_halves<V>,
          .rotate_neighbours = rotate_neighbours<V>};
}

}  // namespace octad::cpu::kernels

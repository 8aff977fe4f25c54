#pragma once

#include "cuda/runtime.h"
#include "formats/weight_only.h"

namespace octad::cuda {

/// From the plain form to the packed one, or back.
void launch_repack(const Repacking& repacking, bool packs, const Queue& queue);

/// Floats or codes of one type. Padding becomes 0.
void launch_gather_columns(const Matrix& from, const ColumnOrder& order, const Matrix& to, const Queue& queue);

}  // namespace octad::cuda

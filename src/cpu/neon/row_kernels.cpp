#include "cpu/kernels/row_table.h"
#include "cpu/neon/vector.h"

namespace octad::cpu::neon {

constinit const RowKernels kRowKernels = kernels::make_row_table<Vector>();

}  // namespace octad::cpu::neon

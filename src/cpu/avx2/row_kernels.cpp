#include "cpu/avx2/vector.h"
#include "cpu/kernels/row_table.h"

namespace octad::cpu::avx2 {

constinit const RowKernels kRowKernels = kernels::make_row_table<Vector>();

}  // namespace octad::cpu::avx2

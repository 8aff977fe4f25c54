#include "cpu/avx512/vector.h"
#include "cpu/kernels/row_table.h"

namespace octad::cpu::avx512 {

constinit const RowKernels kRowKernels = kernels::make_row_table<Vector>();

}  // namespace octad::cpu::avx512

// Linked ahead of the library, this takes the place of its file of the same name.
#include "cpu/avx512_model/intrinsics.h"
// After the model, whose macros it needs.
#include "cpu/avx512/row_kernels.cpp"  // NOLINT(bugprone-suspicious-include)

#include "cpu/isa.h"

namespace octad::cpu {

std::string_view name(Isa /*isa*/) { return "scalar"; }

Isa selected_isa() { return Isa::kScalar; }

}  // namespace octad::cpu

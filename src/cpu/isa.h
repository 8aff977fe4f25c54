#pragma once

#include <cstdint>
#include <string_view>

namespace octad::cpu {

/// `kScalar` is the reference; the others have kernels in this back end.
enum class Isa : uint8_t { kScalar, kAvx2, kAvx512 };

std::string_view name(Isa isa);

/// The best instruction set of this processor, or the one that `OCTAD_CPU_ISA` names at this moment.
/// Throws ArgumentError if that is unknown or cannot run here.
Isa selected_isa();

}  // namespace octad::cpu

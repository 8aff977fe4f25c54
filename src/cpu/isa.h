#pragma once

#include <cstdint>
#include <string_view>

namespace octad::cpu {

struct Kernels;
struct RowKernels;

/// `kScalar` is the reference; the others have kernels in this back end.
enum class Isa : uint8_t { kScalar, kAvx2, kAvx512, kAmx, kNeon };

std::string_view name(Isa isa);

/// Whether this processor and its operating system run the instructions.
bool processor_runs(Isa isa);

/// The micro-kernels of an instruction set. Null for `kScalar`, and for a set that is not in this build.
const Kernels* kernels_of(Isa isa);

/// Likewise, of a set that has them.
const RowKernels& row_kernels_of(Isa isa);

/// The best instruction set of this processor, or the one that `OCTAD_CPU_ISA` names at this moment.
/// Throws ArgumentError if that is unknown or cannot run here.
Isa selected_isa();

}  // namespace octad::cpu

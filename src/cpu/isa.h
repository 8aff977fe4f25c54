#pragma once

#include <cstdint>
#include <string_view>

namespace octad::cpu {

struct Kernels;
struct Multipliers;
struct RowKernels;

/// `kScalar` is the reference; the others have kernels in this back end.
enum class Isa : uint8_t { kScalar, kAvx2, kAvx512, kAmx, kNeon };

std::string_view name(Isa isa);

/// Whether this processor and its operating system run the instructions.
bool processor_runs(Isa isa);

/// Whether it also has int8 dot products: AVX-512 VNNI, or Arm's `sdot`.
bool processor_has_dot_products();

/// Whether it is known to multiply subnormal floats as fast as normal ones.
bool processor_multiplies_subnormals();

/// Asks the operating system to let this process use AMX's registers, and says whether it may.
bool enable_matrix_registers();

/// The micro-kernels of an instruction set. Null for `kScalar`, and for a set that is not in this build.
const Kernels* kernels_of(Isa isa);

/// Likewise, of a set that has them.
const RowKernels& row_kernels_of(Isa isa);

/// Its products on matrix registers, or null if it has none.
const Multipliers* matrix_multipliers_of(Isa isa);

/// The one that `OCTAD_CPU_ISA` names at this moment, or else the best of this processor other than `kAmx`.
/// Throws ArgumentError if that is unknown or cannot run here.
Isa selected_isa();

}  // namespace octad::cpu

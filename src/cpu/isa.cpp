#include "cpu/isa.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>
#include <string>

#include "cpu/kernels.h"
#include "octad/error.h"

namespace octad::cpu {
namespace {

constexpr std::array kBestFirst{Isa::kAmx, Isa::kAvx512, Isa::kAvx2, Isa::kNeon, Isa::kScalar};

bool is_built(Isa isa) { return isa == Isa::kScalar || kernels_of(isa) != nullptr; }
bool is_usable(Isa isa) { return is_built(isa) && processor_runs(isa); }

// AMX has run only on a software model, so nobody gets it without asking.
bool is_default(Isa isa) { return isa != Isa::kAmx && is_usable(isa); }

bool spells(std::string_view text, Isa isa) {
  return std::ranges::equal(text, name(isa), [](unsigned char c, char lower) { return std::tolower(c) == lower; });
}

[[noreturn]] void refuse(std::string_view request, std::string_view why) {
  std::string usable;
  for (const Isa isa : kBestFirst) {
    if (is_usable(isa)) usable += (usable.empty() ? "" : ", ") + std::string(name(isa));
  }
  throw ArgumentError("OCTAD_CPU_ISA: expected one of " + usable + ", got '" + std::string(request) + "', which " +
                      std::string(why));
}

}  // namespace

std::string_view name(Isa isa) {
  switch (isa) {
    case Isa::kAvx2: return "avx2";
    case Isa::kAvx512: return "avx512";
    case Isa::kAmx: return "amx";
    case Isa::kNeon: return "neon";
    default: return "scalar";
  }
}

const Kernels* kernels_of([[maybe_unused]] Isa isa) {
#ifdef __x86_64__
  if (isa == Isa::kAvx2) return &avx2::kKernels;
  if (isa == Isa::kAvx512 || isa == Isa::kAmx) return &avx512::kKernels;
#elif defined(__aarch64__)
  if (isa == Isa::kNeon) return &neon::kKernels;
#endif
  return nullptr;
}

const RowKernels& row_kernels_of(Isa isa) { return *kernels_of(isa)->rows; }

const Multipliers* matrix_multipliers_of([[maybe_unused]] Isa isa) {
#ifdef __x86_64__
  if (isa == Isa::kAmx) return &amx::kMultipliers;
#endif
  return nullptr;
}

Isa selected_isa() {
  const char* request = std::getenv("OCTAD_CPU_ISA");
  if (request == nullptr || *request == '\0') return *std::ranges::find_if(kBestFirst, is_default);
  for (const Isa isa : kBestFirst) {
    if (!spells(request, isa)) continue;
    if (!is_built(isa)) break;
    if (!processor_runs(isa)) refuse(request, "this processor does not run");
    if (isa == Isa::kAmx && !enable_matrix_registers()) refuse(request, "the operating system does not permit");
    return isa;
  }
  refuse(request, "is not an instruction set of this build");
}

}  // namespace octad::cpu

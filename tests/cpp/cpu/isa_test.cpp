#include "cpu/isa.h"

#include <gtest/gtest.h>

#include "support/refusal.h"
#include "support/settings.h"

namespace octad::test {
namespace {

using cpu::Isa;

std::string family_with(const char* request) {
  const ScopedIsa isa(request);
  return kernel_family({});
}

TEST(Isa, IsTheBestOneButAmxWhenUnsetOrEmpty) {
  std::string_view best;
  for (const Isa isa : kIsas) {
    if (isa != Isa::kAmx && cpu::processor_runs(isa)) best = cpu::name(isa);
  }
  EXPECT_EQ(family_with(nullptr), best);
  EXPECT_EQ(family_with(""), best);
}

TEST(Isa, IsReadAtEachCallInAnyLetterCase) {
  EXPECT_EQ(family_with("Scalar"), "scalar");
  if (!cpu::processor_runs(Isa::kAvx2)) GTEST_SKIP() << "this processor does not run avx2";
  EXPECT_EQ(family_with("AVX2"), "avx2");
}

TEST(Isa, UnknownOrUnbuiltIsRefusedByName) {
  for (const std::string request : {"sse9", "avx", "avx2 ", cpu::processor_runs(Isa::kNeon) ? "avx2" : "neon"}) {
    EXPECT_TRUE(refuses([&] { family_with(request.c_str()); }, "OCTAD_CPU_ISA", "scalar", "'" + request + "'"));
  }
}

TEST(Isa, UnsupportedIsRefusedByName) {
  if (cpu::processor_runs(Isa::kAmx)) GTEST_SKIP() << "this processor runs every instruction set";
  EXPECT_TRUE(refuses([] { family_with("amx"); }, "OCTAD_CPU_ISA", "scalar", "'amx'"));
  if (cpu::processor_runs(Isa::kAvx512)) return;
  EXPECT_TRUE(refuses([] { family_with("avx512"); }, "OCTAD_CPU_ISA", "scalar", "'avx512'"));
}

}  // namespace
}  // namespace octad::test

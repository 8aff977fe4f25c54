// The process-wide settings that choose kernels, changed for the length of a test.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <optional>
#include <string>

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __x86_64__
#include <pmmintrin.h>
#endif

#include "cpu/isa.h"

namespace octad::test {

/// Sets `OCTAD_CPU_ISA`, or removes it for a null value.
class ScopedIsa {
 public:
  explicit ScopedIsa(const char* value) {
    if (const char* old = std::getenv(kVariable)) old_ = old;
    set(value);
  }
  ~ScopedIsa() { set(old_ ? old_->c_str() : nullptr); }
  ScopedIsa(const ScopedIsa&) = delete;
  ScopedIsa& operator=(const ScopedIsa&) = delete;

 private:
  static constexpr const char* kVariable = "OCTAD_CPU_ISA";

  static void set(const char* value) { value != nullptr ? setenv(kVariable, value, 1) : unsetenv(kVariable); }

  std::optional<std::string> old_;
};

/// Sets OpenMP's limit, as `torch.set_num_threads` does.
class ScopedThreads {
 public:
#ifdef _OPENMP
  explicit ScopedThreads(int threads) { omp_set_num_threads(threads); }
  ~ScopedThreads() { omp_set_num_threads(old_); }
  ScopedThreads(const ScopedThreads&) = delete;
  ScopedThreads& operator=(const ScopedThreads&) = delete;

 private:
  int old_ = omp_get_max_threads();
#else
  explicit ScopedThreads(int /*threads*/) {}
#endif
};

#if defined(__x86_64__) || defined(__aarch64__)
/// Makes this thread treat subnormal floats as zero, as `torch.set_flush_denormal` does.
class ScopedFlushToZero {
 public:
  ScopedFlushToZero() { set_mode(old_ | kFlush); }
  ~ScopedFlushToZero() { set_mode(old_); }
  ScopedFlushToZero(const ScopedFlushToZero&) = delete;
  ScopedFlushToZero& operator=(const ScopedFlushToZero&) = delete;

 private:
#ifdef __x86_64__
  static constexpr uint64_t kFlush = _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON;
  static uint64_t mode() { return _mm_getcsr(); }
  static void set_mode(uint64_t bits) { _mm_setcsr(bits); }
#else
  static constexpr uint64_t kFlush = 1 << 24;
  static uint64_t mode() {
    uint64_t bits = 0;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void set_mode(uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits) : "memory"); }
#endif

  uint64_t old_ = mode();
};
#endif

inline std::string name_of_isa(const testing::TestParamInfo<cpu::Isa>& test) {
  return std::string(cpu::name(test.param));
}

/// Runs a test once for each instruction set, and skips those that this processor lacks.
class EveryIsa : public testing::TestWithParam<cpu::Isa> {
 protected:
  void SetUp() override {
    if (!cpu::processor_runs(GetParam())) GTEST_SKIP() << "this processor does not run " << isa_name();
  }

  static std::string isa_name() { return std::string(cpu::name(GetParam())); }

 private:
  ScopedIsa isa_{isa_name().c_str()};
};

/// Those of this architecture, the best last.
#ifdef __x86_64__
constexpr cpu::Isa kIsas[] = {cpu::Isa::kScalar, cpu::Isa::kAvx2, cpu::Isa::kAvx512, cpu::Isa::kAmx};
#else
constexpr cpu::Isa kIsas[] = {cpu::Isa::kScalar, cpu::Isa::kNeon};
#endif

/// `Suite` is another name for `EveryIsa`.
#define OCTAD_TEST_EVERY_ISA(Suite) INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(kIsas), name_of_isa)

}  // namespace octad::test

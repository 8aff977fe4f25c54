#include "cpu/parallel.h"

#include <algorithm>
#include <atomic>

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace octad::cpu {
namespace {

// Several times the cost of handing work to a spinning thread and waiting for it.
constexpr double kLeastCyclesPerThread = 12'000;

// A thread that has less than this part of its share left no longer splits it.
constexpr int64_t kMostRangesPerThread = 32;

// The control bits of the floating-point unit.
#ifdef __x86_64__
constexpr uint64_t kDefaultMode = _MM_MASK_MASK;
uint64_t float_mode() { return _mm_getcsr() & ~_MM_EXCEPT_MASK; }
void set_float_mode(uint64_t mode) { _mm_setcsr((_mm_getcsr() & _MM_EXCEPT_MASK) | mode); }
#elif defined(__aarch64__)
constexpr uint64_t kDefaultMode = 0;
uint64_t float_mode() {
  uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
constexpr uint64_t kDefaultMode = 0;
uint64_t float_mode() { return kDefaultMode; }
void set_float_mode(uint64_t /*mode*/) {}
#endif

// `torch.set_flush_denormal` changes the mode of the calling thread only, and not that of OpenMP's workers.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    if (saved_ != kDefaultMode) set_float_mode(kDefaultMode);
  }
  ~DefaultFloatMode() {
    if (saved_ != kDefaultMode) set_float_mode(saved_);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

 private:
  uint64_t saved_ = float_mode();
};

int thread_limit() {
#ifdef _OPENMP
  return omp_in_parallel() != 0 ? 1 : omp_get_max_threads();
#else
  return 1;
#endif
}

}  // namespace

int threads_for(double cycles) {
  return static_cast<int>(std::clamp<double>(cycles / kLeastCyclesPerThread, 1, thread_limit()));
}

void run_ranges(int64_t count, int threads, RangeFunction function, const void* closure) {
  if (threads <= 1 || count <= 1) {
    const DefaultFloatMode mode;
    return function(closure, 0, count);
  }

  // Long ranges first, so that reads run on, then shorter ones, so that a slow or late thread holds nobody up.
  const int64_t shortest = std::max<int64_t>(count / (threads * kMostRangesPerThread), 1);
  std::atomic<int64_t> next = 0;
  std::atomic<int> joined = 0;
  // The whole team comes even if only some of it works: libgomp ends the threads that a smaller team leaves out, and
  // starts new ones for the next larger team.
#ifdef _OPENMP
#pragma omp parallel default(none) shared(count, threads, function, closure, next, joined) firstprivate(shortest)
#endif
  if (joined.fetch_add(1, std::memory_order_relaxed) < threads) {
    const DefaultFloatMode mode;
    for (int64_t begin = next.load(std::memory_order_relaxed); begin < count;) {
      const int64_t end = std::min(begin + std::max((count - begin) / 2 / threads, shortest), count);
      if (!next.compare_exchange_weak(begin, end, std::memory_order_relaxed)) continue;
      function(closure, begin, end);
      begin = end;
    }
  }
}

}  // namespace octad::cpu

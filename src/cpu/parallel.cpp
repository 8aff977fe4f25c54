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

// `torch.set_flush_denormal` changes the mode of the calling thread only, and not that of OpenMP's workers.
class DefaultFloatMode {
#ifdef __x86_64__
 public:
  DefaultFloatMode() {
    if (differs()) _mm_setcsr(kDefault);
  }
  ~DefaultFloatMode() {
    if (differs()) _mm_setcsr(saved_);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

 private:
  static constexpr unsigned kDefault = _MM_MASK_MASK;

  [[nodiscard]] bool differs() const { return (saved_ & ~_MM_EXCEPT_MASK) != kDefault; }

  unsigned saved_ = _mm_getcsr();
#endif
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
    [[maybe_unused]] const DefaultFloatMode mode;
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
    [[maybe_unused]] const DefaultFloatMode mode;
    for (int64_t begin = next.load(std::memory_order_relaxed); begin < count;) {
      const int64_t end = std::min(begin + std::max((count - begin) / 2 / threads, shortest), count);
      if (!next.compare_exchange_weak(begin, end, std::memory_order_relaxed)) continue;
      function(closure, begin, end);
      begin = end;
    }
  }
}

}  // namespace octad::cpu

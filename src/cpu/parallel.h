// The one place where the CPU back end uses threads.
#pragma once

#include <atomic>
#include <cstdint>

namespace octad::cpu {

/// How many threads work of about that many processor cycles gets: OpenMP's limit, or fewer if waking them would cost
/// more than it saves.
int threads_for(double cycles);

/// Steps that take about equally long.
struct Work {
  int64_t steps;
  /// Above 0.
  int64_t cycles_per_step;

  static Work of(int64_t steps, double cycles) {
    return {steps, steps == 0 ? 1 : static_cast<int64_t>(cycles) / steps + 1};
  }
};

using RangeFunction = void (*)(const void* closure, int64_t begin, int64_t end);
void run_ranges(int64_t count, int threads, RangeFunction function, const void* closure);

/// Calls `body(begin, end)`, which may not throw, on ranges that together cover `[0, count)` once.
///
/// Which thread gets which range is not fixed. Each runs in the default floating-point mode (round to nearest, keep
/// subnormals) whatever its own is, so results do not depend on that.
template <class Body>
void parallel_for(int64_t count, int threads, const Body& body) {
  const auto call = [](const void* closure, int64_t begin, int64_t end) {
    (*static_cast<const Body*>(closure))(begin, end);
  };
  run_ranges(count, threads, call, &body);
}

/// Replaces a value that threads share by `update` of it. They see the result once `parallel_for` has returned.
template <class T, class Update>
void update_atomically(T& shared, const Update& update) {
  const std::atomic_ref value(shared);
  T seen = value.load(std::memory_order_relaxed);
  while (update(seen) != seen && !value.compare_exchange_weak(seen, update(seen), std::memory_order_relaxed)) {
  }
}

}  // namespace octad::cpu

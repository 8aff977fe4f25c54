#include "cpu/parallel.h"

#include <gtest/gtest.h>

#include <atomic>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "support/settings.h"

namespace octad::test {
namespace {

TEST(Parallel, CoversEachIndexOnce) {
  const ScopedThreads limit(4);
  for (const int threads : {1, 2, 4, 9}) {
    for (const int count : {0, 1, 2, 7, 1000}) {
      std::vector<std::atomic<int>> visits(count);
      cpu::parallel_for(count, threads, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) ++visits[i];
      });
      for (const auto& visited : visits) ASSERT_EQ(visited, 1) << count << " on " << threads;
    }
  }
}

TEST(Parallel, UsesNoMoreThreadsThanAsked) {
  const ScopedThreads limit(6);
  std::mutex mutex;
  std::set<std::thread::id> workers;
  cpu::parallel_for(1000, 2, [&](int64_t, int64_t) {
    std::this_thread::yield();
    const std::lock_guard lock(mutex);
    workers.insert(std::this_thread::get_id());
  });
  EXPECT_LE(workers.size(), 2U);
}

TEST(Parallel, TinyWorkGetsOneThread) {
  const ScopedThreads limit(8);
  EXPECT_EQ(cpu::threads_for(0), 1);
  EXPECT_EQ(cpu::threads_for(1000), 1);
}

#ifdef _OPENMP
TEST(Parallel, LargeWorkGetsOpenMpsLimit) {
  for (const int threads : {1, 3, 8}) {
    const ScopedThreads limit(threads);
    EXPECT_EQ(cpu::threads_for(1e18), threads);
  }
}

TEST(Parallel, StaysOnItsThreadInsideAParallelRegion) {
  const ScopedThreads limit(2);
  cpu::parallel_for(2, 2, [](int64_t, int64_t) { EXPECT_EQ(cpu::threads_for(1e18), 1); });
}
#endif

#if defined(__x86_64__) || defined(__aarch64__)
TEST(Parallel, KeepsSubnormalsAndGivesTheCallersModeBack) {
  const auto keeps_subnormals = [] {
    const volatile float tiny = 1e-40f;
    return tiny * 2 != 0;
  };
  const ScopedThreads limit(2);
  cpu::parallel_for(2, 2, [](int64_t, int64_t) {});  // New workers would inherit the mode below, and keep it.
  const ScopedFlushToZero mode;
  for (const int threads : {1, 2}) {
    cpu::parallel_for(64, threads, [&](int64_t, int64_t) { EXPECT_TRUE(keeps_subnormals()); });
    EXPECT_FALSE(keeps_subnormals());
  }
}
#endif

}  // namespace
}  // namespace octad::test

// Which panels of weights each task of a thread takes.
#pragma once

#include <algorithm>
#include <cstdint>

#include "formats/portable.h"

namespace octad::cpu {

/// The panels in the slots of one task.
struct TaskPanels {
  int64_t first = 0;
  int count = 0;
  /// From one slot's panel to the next slot's.
  int64_t step = 1;
  /// From a panel to the one that the thread's next task has in that slot.
  int64_t ahead = 1;

  /// Task number `task` takes `width` neighbours of `all` panels.
  static TaskPanels side_by_side(int64_t task, int width, int64_t all) {
    return {task * width, static_cast<int>(std::min<int64_t>(width, all - task * width)), 1, width};
  }

  /// The tasks from `begin` to `end` cover the same panels as they do side by side, but each slot goes down a part of
  /// its own. A panel is too short a stream for the processor's prefetcher: on Zen 5, streams of 6 or 16 KB reach two
  /// thirds or three quarters of the speed of long ones.
  static TaskPanels in_streams(int64_t task, int64_t begin, int64_t end, int width, int64_t all) {
    const int64_t first = begin * width + (task - begin);
    return {first, static_cast<int>(ceil_div(std::min(end * width, all) - first, end - begin)), end - begin, 1};
  }

  /// A slot past the last one repeats the first panel. Its sums are never stored.
  [[nodiscard]] int64_t operator[](int slot) const { return first + (slot < count ? slot * step : 0); }
};

}  // namespace octad::cpu

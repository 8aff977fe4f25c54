// How the memory-bound operations cut a stack of matrices into the work of threads.
//
// Along each dimension, a patch is some whole blocks or lies within one. Micro-kernels take it a tile at a time; a
// patch of several blocks across is one tile wide.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/parallel.h"
#include "cpu/views.h"
#include "formats/row_operands.h"

namespace octad::cpu {

/// A rectangle in one matrix of a stack, or in its grid of scales.
struct Window {
  int64_t batch = 0;
  int64_t row = 0;
  int64_t col = 0;
  int64_t rows = 0;
  int64_t cols = 0;

  [[nodiscard]] Matrix in(const Stack& stack) const { return window(stack[batch], row, col, rows, cols); }
  [[nodiscard]] Window moved(int64_t down, int64_t across) const {
    return {batch, row + down, col + across, rows, cols};
  }
};

/// The most blocks that a patch touches, and the most rows of one that may cut blocks or has blocks of one row.
constexpr int kMaxPatchBlocks = 512;
constexpr int kMaxPatchRows = 128;

/// Operands whose rows are not contiguous are copied in tiles this wide, and tall, which suits a transposed matrix.
constexpr int kStagedCols = 128;
constexpr int kStagedElements = kMaxPatchRows * kStagedCols;

/// Quantizing reads a patch twice, so one of single rows fits in L1. No patch that may cut blocks is wider.
constexpr int64_t kPatchElements = 8192;
static_assert(kPatchElements <= kStagedElements / 2);

struct Patching {
  int64_t batches = 1;
  int64_t rows = 0;
  int64_t cols = 0;
  int block_rows = 1;
  int block_cols = kWholeExtent;
  /// Whether an operand has to be copied.
  bool is_staged = false;
  bool keeps_blocks_whole = false;
  /// Gives all patches of the same rows to one thread, from left to right.
  bool keeps_rows_whole = false;

  /// If not null, only the rows that this quantizes are live. Each row here stands for `rows_per_row` of its rows.
  const Quantization* live_in = nullptr;
  int rows_per_row = 1;
};

/// The worker of patches that need nothing of their own.
struct NoBuffers {};

/// The live rows of a stack, in patches.
class Patches {
 public:
  explicit Patches(const Patching& patching);

  /// Makes a worker for each of a thread's ranges, and calls `body(worker, patch)` for the patches in it.
  template <class MakeWorker, class Body>
  void share_out(double cycles_per_element, const MakeWorker& make_worker, const Body& body) const {
    const int threads = threads_for(cycles_per_element * static_cast<double>(live_rows_ * patching_.cols));
    parallel_for(patching_.batches * down_.count * tasks_across(), threads, [&](int64_t begin, int64_t end) {
      auto worker = make_worker();
      for (Cursor cursor{begin, end}; advance(cursor);) body(worker, cursor.patch);
    });
  }

  /// The blocks that a patch touches.
  [[nodiscard]] Window blocks_of(const Window& patch) const;

  /// Calls `body(tile)` for tiles of at most that many elements, which is at least half of `kStagedElements`.
  template <class Body>
  void for_each_tile(const Window& patch, int64_t elements, const Body& body) const {
    const int64_t cols = std::min(patch.cols, patching_.is_staged ? kStagedCols : elements);
    const int64_t rows = patch.rows * cols <= elements ? patch.rows : elements / cols;
    for (int64_t row = 0; row < patch.rows; row += rows) {
      for (int64_t col = 0; col < patch.cols; col += cols) {
        body(Window{patch.batch, patch.row + row, patch.col + col, std::min(rows, patch.rows - row),
                    std::min(cols, patch.cols - col)});
      }
    }
  }

 private:
  // One dimension: segments of whole blocks, each of which may be cut into parts.
  struct Cut {
    Cut() = default;
    Cut(int64_t whole, int64_t block, int64_t wanted, int64_t most_blocks, bool keeps_blocks_whole);

    [[nodiscard]] int64_t start(int64_t index) const;

    int64_t extent = 0;
    int64_t segment = 1;
    int64_t length = 1;
    int64_t parts = 1;
    int64_t count = 0;
  };

  struct Cursor {
    int64_t next_task;
    int64_t end_task;
    // What is left of the present task: rows up to `end_row`, and for the patch's rows the columns up to `end_index`.
    int64_t end_row = 0;
    int64_t first_index = 0;
    int64_t next_index = 0;
    int64_t end_index = 0;
    Window patch{};
  };

  [[nodiscard]] int64_t tasks_across() const { return patching_.keeps_rows_whole ? 1 : across_.count; }
  [[nodiscard]] int64_t live_rows(int64_t batch) const;
  bool advance(Cursor& cursor) const;
  bool advance_rows(Cursor& cursor) const;

  Patching patching_;
  int64_t live_rows_ = 0;
  Cut down_;
  Cut across_;
};

}  // namespace octad::cpu

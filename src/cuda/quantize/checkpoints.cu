// What loading or saving a checkpoint needs: its bit streams, and the check of its ranges. Threads take the steps that
// formats/ defines for one element.
#include "cuda/backend.h"
#include "cuda/device.h"
#include "cuda/quantize/tiling.h"

namespace octad::cuda {
namespace {

// Deals the elements of a stack to threads, so that a warp takes neighbours in memory.
class Elements {
 public:
  // Enough loads in flight to hide a thread's cost of finding its place.
  static constexpr int kLinesPerThread = 4;

  Elements(int64_t batches, int64_t rows, int64_t cols, bool is_transposed)
      : lines_(is_transposed ? cols : rows),
        length_(is_transposed ? rows : cols),
        is_transposed_(is_transposed),
        tiling_(batches, ceil_div(lines_, kLinesPerThread), length_) {}

  explicit Elements(const Stack& stack)
      : Elements(stack.batches, stack.rows, stack.cols, stack.row_stride < stack.col_stride) {}

  [[nodiscard]] LaunchShape shape() const { return {tiling_.blocks(), tiling_.threads()}; }

  // Calls `visit(batch, row, col)` for this thread's.
  template <class Visit>
  __device__ __forceinline__ void for_each(const Visit& visit) const {
    const auto [batch, band, place] = tiling_.cell(blockIdx.x, threadIdx.x);
    if (place >= length_) return;
    const int64_t first = int64_t{band} * kLinesPerThread;
    for (int64_t line = first; line < first + kLinesPerThread && line < lines_; ++line) {
      visit(batch, is_transposed_ ? place : line, is_transposed_ ? line : place);
    }
  }

 private:
  int64_t lines_;
  int64_t length_;
  bool is_transposed_;
  Tiling tiling_;
};

struct StreamParams {
  Elements elements;
  BitStreams streams;
};

__global__ void pack_words(const __grid_constant__ StreamParams p) {
  p.elements.for_each([&](int64_t batch, int64_t row, int64_t col) { p.streams.pack_word(batch, row, col); });
}

__global__ void unpack_codes(const __grid_constant__ StreamParams p) {
  p.elements.for_each([&](int64_t batch, int64_t row, int64_t col) { p.streams.unpack_code(batch, row, col); });
}

struct CheckParams {
  Elements elements;
  RangeCheck check;
  int part;
};

__global__ void find_faults(const __grid_constant__ CheckParams p) {
  // As an unsigned number, the finding of no fault is above every index.
  using Finding = unsigned long long;
  Finding first = UINT64_MAX;
  p.elements.for_each([&](int64_t batch, int64_t row, int64_t col) {
    if (p.check.is_in_range(p.part, batch, row, col)) return;
    first = min(first, static_cast<Finding>(p.check.index(p.part, batch, row, col)));
  });
  if (first != UINT64_MAX) atomicMin(reinterpret_cast<Finding*>(p.check.findings + p.part), first);
}

void transfer(void (*kernel)(StreamParams), const Stack& written, const BitStreams& streams, int device,
              const Context& context) {
  const DeviceGuard guard(device);
  const Elements elements(written);
  launch(kernel, elements.shape(), StreamParams{elements, streams}, queue_of(device, context));
}

}  // namespace

void pack_bits(int device, const BitStreams& streams, const Context& context) {
  transfer(pack_words, streams.words, streams, device, context);
}

void unpack_bits(int device, const BitStreams& streams, const Context& context) {
  transfer(unpack_codes, streams.codes, streams, device, context);
}

void check_ranges(int device, const RangeCheck& ranges, const Context& context) {
  const DeviceGuard guard(device);
  const Queue queue = queue_of(device, context);
  check(cudaMemsetAsync(ranges.findings, 0xff, RangeCheck::kParts * sizeof(int64_t),
                        static_cast<cudaStream_t>(queue.stream)),
        "clear the findings");
  for (int part = 0; part < RangeCheck::kParts; ++part) {
    const auto [batches, rows, cols] = ranges.extents(part);
    if (batches == 0 || rows == 0 || cols == 0) continue;
    const Elements elements =
        part == RangeCheck::kGroupIndex ? Elements(1, 1, cols, false) : Elements(ranges.bytes(part));
    launch(find_faults, elements.shape(), CheckParams{elements, ranges, part}, queue);
  }
}

}  // namespace octad::cuda

// For each task that a thread takes:
//
//   for each segment of K                the task's sums stay in L1 or L2
//     for each tile of panels            the segment's activations stay in L2
//       streaming: multiply all tokens
//       blocked:   multiply a first tile of tokens, keep the decoded weights in L1, then multiply the other tiles
//       matrix:    decode the weights into L1, then multiply all tokens
//   add the bias, round and store
//
// One thread sums an output over all of K, in the same order for the first two methods and any tile. So the bits depend
// neither on the number of threads nor on the other tokens. `Method::kDot` and `Method::kMatrix` have orders of their
// own, and in batch-invariant mode are planned only for integers.
#include "cpu/passes.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <type_traits>

#include "cpu/parallel.h"
#include "cpu/task_groups.h"
#include "cpu/task_weights.h"
#include "cpu/views.h"

namespace octad::cpu {
namespace {

// One thread's tiles, which live on its stack so that the workspace does not depend on the number of threads.
template <class Weights>
class Worker {
 public:
  template <class Source>
  Worker(const Kernels& kernels, const Pass& pass, const Source& w)
      : pass_(pass),
        kernels_(kernels),
        plan_(pass.plan),
        multiplier_(*pass.plan.multiplier),
        activations_(*pass.activations),
        w_(pass.product.w),
        weights_(kernels, w, plan_) {}

  void run_task(int64_t first_token, const TaskPanels& panels) {
    first_token_ = first_token;
    panels_ = panels;
    tokens_ = static_cast<int>(std::min<int64_t>(plan_.task_tokens, pass_.out_rows.count - first_token));
    std::fill_n(sums_, tokens_ * kSumsStride, 0.0f);
    if (multiplier_.operand == DType::kInt8) std::fill_n(carried_, tokens_ * kSumsStride, 0);
    weights_.start_task(panels);
    if (plan_.method == Method::kDot) {
      dot_rows();
    } else {
      for (const Segment& segment : activations_.segments()) multiply_segment(segment);
    }
    if constexpr (std::is_same_v<Weights, TaskGroups>) weights_.apply_global_scales(sums_, tokens_);
    const int neighbours = panels.step == 1 ? panels.count : 1;
    for (int slot = 0; slot < panels.count; slot += neighbours) store_results(slot, neighbours);
  }

 private:
  void multiply_segment(const Segment& segment) {
    weights_.move_to(segment);
    // Spills wait until the codes have arrived in L1, except that integer ones must be in before a run ends.
    const bool spills_first = multiplier_.operand != kFixedPoint && segment.ends_run;
    if (multiplier_.add_spills != nullptr && spills_first) add_spills(segment);
    for (int panel = 0; panel < panels_.count; panel += plan_.tile_panels) {
      Tile tile;
      describe(segment, panel, tile);
      multiply_tile(tile);
    }
    if (multiplier_.add_spills != nullptr && !spills_first) add_spills(segment);
  }

  OCTAD_INLINE void describe(const Segment& segment, int panel, Tile& tile) {
    weights_.describe(segment, panel, tile);
    tile.activations = activations_.words(segment, first_token_);
    tile.decoded = decoded_;
    tile.prefetch_shift = 0;
    tile.token_scales = activations_.token_scales(segment, first_token_);
    tile.token_scale_stride = static_cast<int>(pass_.out_rows.count);
    tile.sums = sums_ + panel * kPanelRows;
    tile.carried = carried_ + panel * kPanelRows;
  }

  void add_spills(const Segment& segment) {
    const Spills spills = activations_.spills(segment, first_token_, tokens_, panels_.count);
    if (spills.begin == spills.end) return;
    Tile tile;
    describe(segment, 0, tile);
    if constexpr (std::is_same_v<Weights, TaskGroups>)
      tile.prefetch_offset_bytes = weights_.prefetch_offset_after(segment);
    multiplier_.add_spills(tile, spills);
  }

  void multiply_tile(Tile& tile) const {
    if (activations_.suit_subnormals()) return multiplier_.subnormal(tile);
    if (plan_.method == Method::kStreaming) return multiplier_.streaming[tokens_ - 1].run(tile);
    if (plan_.method == Method::kMatrix) return multiplier_.matrix(tile, tokens_);

    // Tiles share the tokens evenly: a short one has too few sums to keep the FMA units busy.
    const int tiles = ceil_div(tokens_, multiplier_.blocked_tokens);
    const int height = tokens_ / tiles;
    const int short_tiles = tiles - tokens_ % tiles;
    // They also share the fetching of the next codes. If the first did it all, memory would idle during the others.
    tile.prefetch_shift = std::bit_width(static_cast<uint32_t>(tiles)) - 1;
    for (int i = 0; i < tiles; ++i) {
      const int tokens = i < short_tiles ? height : height + 1;
      (i == 0 ? multiplier_.blocked_first : multiplier_.blocked_rest)[tokens - 1].run(tile);
      if ((i + 1) >> tile.prefetch_shift == 0)
        tile.prefetch_offset_bytes += tile.depth * tile.col_bytes >> tile.prefetch_shift;
      tile.activations += tokens * kChunkWords;
      tile.sums += tokens * kSumsStride;
      tile.carried += tokens * kSumsStride;
      if (tile.token_scales != nullptr) tile.token_scales += tokens;
    }
  }

  // Each slot of the kernel goes down its own part of the rows: memory is fastest with several long streams.
  void dot_rows() {
    const Matrix& codes = w_.values;
    const int64_t first_row = panels_.first * kPanelRows;
    DotTile tile = activations_.dot_tile();
    tile.scale_stride = w_.scales.col_stride;
    tile.cols = codes.cols;
    const int64_t rows = std::min<int64_t>(panels_.count * kPanelRows, codes.rows - first_row);
    tile.row_step = ceil_div(rows, kDotRows);
    bool saw_nan = false;
    for (int64_t done = 0; done < tile.row_step; ++done) {
      // The next row, or after the last one the first that the next task has in this slot.
      const int64_t rows_ahead = done + 1 < tile.row_step ? 1 : rows - done;
      tile.prefetch_offset_bytes = rows_ahead * codes.row_stride * codes.element_bytes();
      for (int slot = 0; slot < kDotRows; ++slot) {
        const int64_t row = std::min(first_row + done + slot * tile.row_step, codes.rows - 1);
        tile.codes[slot] = static_cast<const uint8_t*>(address(codes, row, 0));
        tile.scales[slot] = w_.scale_at(row, 0);
      }
      tile.sums = sums_ + done;
      saw_nan |= multiplier_.dot[tokens_ - 1](tile);
    }
    if (!saw_nan) return;
    // Packing finds the rows that it was in.
    for (const Segment& segment : activations_.segments()) weights_.move_to(segment);
  }

  // The panels in those slots are neighbours.
  void store_results(int first_slot, int slots) const {
    const int64_t first_col = panels_[first_slot] * kPanelRows;
    const Matrix& out = pass_.product.out;
    const int cols = static_cast<int>(std::min<int64_t>(int64_t{slots} * kPanelRows, out.cols - first_col));
    const float* sums = sums_ + first_slot * kPanelRows;
    float staging[kSumsStride];
    float addends[kSumsStride];
    for (int slot = 0; slot < slots; ++slot) std::fill_n(addends + slot * kPanelRows, kPanelRows, 0.0f);
    if (pass_.product.has_bias()) {
      const Matrix bias = with_contiguous_rows(window(pass_.product.bias, 0, first_col, 1, cols), staging);
      kernels_.rows->convert(bias.data, bias.dtype, addends, DType::kFloat32, bias.cols, 1.0f);
    }
    for (int panel = 0; panel < slots; ++panel) {
      const RowMask nan_rows = weights_.nan_rows(first_slot + panel);
      for (int row = 0; nan_rows >> row != 0; ++row) {
        if ((nan_rows >> row & 1) != 0) addends[panel * kPanelRows + row] = float_from_bits(kFloatNanBits);
      }
    }
    for (int64_t token = 0; token < tokens_; ++token) {
      const int64_t row = pass_.out_rows[first_token_ + token];
      void* to = out.col_stride == 1 ? address(out, row, first_col) : staging;
      kernels_.finish(sums + token * kSumsStride, activations_.factor(first_token_ + token), addends, to, out.dtype,
                      cols);
      if (to == staging) copy({staging, out.dtype, 1, cols, cols}, window(out, row, first_col, 1, cols));
    }
  }

  const Pass& pass_;
  const Kernels& kernels_;
  const Plan& plan_;
  const Multiplier& multiplier_;
  const Activations& activations_;
  const ScaledMatrix& w_;

  int64_t first_token_ = 0;
  int tokens_ = 0;
  TaskPanels panels_;

  Weights weights_;
  alignas(kCacheLineBytes) Word decoded_[kMaxDecodedPanels * kPanelRows * kChunkWords];
  alignas(kCacheLineBytes) float sums_[kMaxTaskTokens * kSumsStride];
  alignas(kCacheLineBytes) uint32_t carried_[kMaxTaskTokens * kSumsStride];
};

int64_t tasks_across(const Pass& pass) {
  return ceil_div(ceil_div(pass.product.n(), kPanelRows), pass.plan.task_panels);
}

template <class Weights, class Source>
void run_tasks(const Kernels& kernels, const Pass& pass, const Source& w, int64_t begin, int64_t end) {
  const Plan& plan = pass.plan;
  const int64_t across = tasks_across(pass);
  const int64_t panels = ceil_div(pass.product.n(), kPanelRows);
  // Such a pass has one row of tasks.
  const bool takes_streams = plan.method == Method::kStreaming && pass.product.w.packing == Packing::kCpuPanels;
  Worker<Weights> worker(kernels, pass, w);
  if (plan.method == Method::kMatrix) plan.multiplier->claim();
  for (int64_t task = begin; task < end; ++task) {
    worker.run_task(task / across * plan.task_tokens,
                    takes_streams ? TaskPanels::in_streams(task, begin, end, plan.task_panels, panels)
                                  : TaskPanels::side_by_side(task % across, plan.task_panels, panels));
  }
  if (plan.method == Method::kMatrix) plan.multiplier->release();
}

// Calls `body(item, begin, end)` on ranges that cover the `work_of(item)` of every item, all in one parallel region.
// Threads share out cycles rather than steps, since a step of one item may take a hundred times as long as another's.
template <class Item, class WorkOf, class Body>
void share_among_threads(std::span<Item> items, const WorkOf& work_of, const Body& body) {
  Work works[kMostPasses];
  int64_t all_steps = 0;
  int64_t cycles = 0;
  for (size_t i = 0; i < items.size(); ++i) {
    works[i] = work_of(items[i]);
    all_steps += works[i].steps;
    cycles += works[i].steps * works[i].cycles_per_step;
  }
  if (all_steps == 0) return;
  const auto threads = static_cast<int>(std::min<int64_t>(threads_for(static_cast<double>(cycles)), all_steps));
  parallel_for(cycles, threads, [&](int64_t begin, int64_t end) {
    // A step belongs to the range in which it starts.
    for (size_t i = 0; end > 0; ++i) {
      const auto [steps, cycles_per_step] = works[i];
      const int64_t own_cycles = steps * cycles_per_step;
      if (begin < own_cycles) {
        const int64_t first = ceil_div(std::max<int64_t>(begin, 0), cycles_per_step);
        const int64_t last = std::min(ceil_div(end, cycles_per_step), steps);
        if (first < last) body(items[i], first, last);
      }
      begin -= own_cycles;
      end -= own_cycles;
    }
  });
}

}  // namespace

void run_passes(const Kernels& kernels, std::span<Activations> activations, std::span<Pass> passes) {
  share_among_threads(activations, std::mem_fn(&Activations::token_work), std::mem_fn(&Activations::convert_tokens));
  share_among_threads(activations, std::mem_fn(&Activations::segment_work), std::mem_fn(&Activations::finish_segments));

  double cycles = 0;
  for (const Pass& pass : passes) cycles += estimate_cycles(pass.product, pass.plan);
  const int threads = threads_for(cycles);
  for (Pass& pass : passes) {
    pass.plan = share_out(pass.product, pass.plan, threads, estimate_cycles(pass.product, pass.plan) / cycles);
  }
  const auto work_of = [](const Pass& pass) {
    const int64_t tasks = ceil_div(pass.out_rows.count, pass.plan.task_tokens) * tasks_across(pass);
    return Work::of(tasks, estimate_cycles(pass.product, pass.plan));
  };
  share_among_threads(passes, work_of, [&](const Pass& pass, int64_t begin, int64_t end) {
    const AnyProduct& product = pass.product;
    product.grouped ? run_tasks<TaskGroups>(kernels, pass, *product.grouped, begin, end)
                    : run_tasks<TaskWeights>(kernels, pass, product.w, begin, end);
  });
}

Choices choices_here(Isa isa, const AnyProduct& product) {
  return choices_for(isa, product, {processor_has_dot_products(), processor_multiplies_subnormals()});
}

std::string explain_passes(Isa isa, const AnyProduct& product, const Plan& plan, int64_t count) {
  const auto passes = static_cast<double>(count);
  const Plan shared = share_out(product, plan, threads_for(passes * estimate_cycles(product, plan)), 1 / passes);
  return std::string(name(isa)) + " " + describe(choices_here(isa, product), product, shared) +
         (product.order.is_identity() ? "" : "; activations rearranged first");
}

}  // namespace octad::cpu

// Turns a quantization into launches.
#include "cuda/quantize/kernels.h"
#include "cuda/quantize/launches.h"

namespace octad::cuda {
namespace {

using enum QuantizeKernel;

bool is_plain(const Job& job) {
  const Quantization& q = job.quantization;
  const QuantizedStack& out = q.out;
  return q.source.producer == Producer::kNone && q.rule == QuantizeRule{} && q.given == Given::kNothing &&
         out.block_rows == 1 && out.block_cols == kBlockSize && out.codes.cols % kBlockSize == 0 &&
         out.codes.batches == 1 && job.is_aligned && !job.has_dead_rows;
}

void launch_job(const QuantizePlan& plan, const Queue& queue) {
  const Source& source = plan.job.quantization.source;
  const Spans& spans = plan.job.spans;
  const int threads = spans.tiling.threads();
  const int64_t padding_threads = plan.job.pass == Pass::kMeasure ? 0 : plan.job.padded_tiles * ScaleGrid::kTileRows;
  launch(
      plan.kernel == kWalking ? walking_kernel(source.x.dtype)
                              : spans_kernel(plan.kernel, source.x.dtype, source.producer),
      {.blocks = spans.tiling.blocks() + ceil_div(padding_threads, threads), .threads = threads, .starts_early = true},
      plan.job, queue);
}

// In the second pass many teams read a block's floor while one writes its scale, so the two must lie apart.
ScaleGrid copy_floors(const Quantization& q, void* target, const Queue& queue) {
  QuantizedStack floors = q.out;
  floors.codes.batches = scale_batches(q.out);
  floors.scales = q.given_scales;
  QuantizedStack copy = floors;
  const int64_t rows = q.out.scales.rows;
  const int64_t cols = q.out.scales.cols;
  copy.scales = {target, DType::kFloat32, ScaleLayout::kStrided, rows, cols, cols, 1, rows * cols};
  launch_convert({floors, copy}, queue);
  return copy.scales;
}

}  // namespace

void prepare_quantizer_for_products() {
  prefer_shared_memory(clearing_kernel());
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    prefer_shared_memory(plain_kernel(dtype));
    for (const Producer producer : {Producer::kNone, Producer::kSiluMul, Producer::kRmsNorm}) {
      for (const QuantizeKernel kernel : {kAnySpans, kAlignedNorm, kUsual, kUsualNarrow}) {
        prefer_shared_memory(reinterpret_cast<const void*>(spans_kernel(kernel, dtype, producer)));
      }
    }
  }
}

void launch_quantize(const Quantization& quantization, void* workspace, const Counters& counters, const Queue& queue) {
  const Stack& codes = quantization.out.codes;
  const ScaleGrid& scales = quantization.out.scales;
  if (codes.batches * codes.rows * codes.cols == 0) {
    if (scales.rows * scales.cols != 0) launch_scales_of_zeros(quantization, queue);
    return launch_clear(counters.data, counters.count, queue);
  }
  QuantizePlan plan = plan_quantizer(quantization);
  Job& job = plan.job;
  if (is_plain(job)) {
    const Matrix grid{scales.data, scales.dtype, scales.rows, scales.cols, scales.row_stride, scales.col_stride};
    return launch_plain(quantization.source.x, codes, grid, counters, queue);
  }
  launch_clear(counters.data, counters.count, queue);
  if (job.pass == Pass::kMeasure) {
    job.amax_bits = static_cast<uint32_t*>(workspace);
    if (quantization.given == Given::kScaleFloor && quantization.given_scales.data == scales.data) {
      job.quantization.given_scales = copy_floors(quantization, job.amax_bits + plan.amax_words, queue);
    }
    if (job.partial_maxima == 0) launch_clear(job.amax_bits, plan.amax_words, queue);
    launch_job(plan, queue);
    job.pass = Pass::kEncode;
  }
  launch_job(plan, queue);
}

void launch_rms_norm(const Source& source, const Stack& out, const Queue& queue) {
  QuantizePlan plan =
      plan_quantizer({source, {out, {.rows = out.rows, .cols = 1, .batch_stride = out.rows}, 1, kWholeExtent}});
  // There is nothing to measure.
  if (plan.kernel == kWalking) plan.job.pass = Pass::kEncode;
  launch_job(plan, queue);
}

}  // namespace octad::cuda

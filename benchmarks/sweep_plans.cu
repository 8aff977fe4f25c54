// Times every legal Hopper plan, to judge and to fit the cost model (fit_cost_model.py).
//
// Reads lines of `M N K KIND` and writes one CSV row per plan. KIND is `layer` (bf16 activations, packed weights) or
// `product` (codes, plain weights). The method is that of timing.py, and each plan's result is checked first.
#include <cuda_bf16.h>
#include <cuda_profiler_api.h>

#include <algorithm>
#include <cstdio>
#include <iostream>
#include <string>
#include <vector>

#include "cuda/device.h"
#include "cuda/sm80/general.h"
#include "cuda/sm90/cost.h"
#include "cuda/sm90/matmul.h"
#include "cuda/staging.h"
#include "formats/gpu_tiles.h"

namespace octad::cuda {
namespace {

__global__ void fill_normal(__nv_bfloat16* values, int64_t count) {
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  uint64_t bits = (i + count) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  if (i < count) values[i] = sqrtf(-2 * logf(((bits >> 40) + 1) * 0x1p-24f)) * cospif((bits & 0xffffff) * 0x1p-23f);
}

__global__ void count_wrong(const __nv_bfloat16* got, const __nv_bfloat16* expected, int64_t count, float rms,
                            int* wrong) {
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i >= count) return;
  const float value = expected[i];
  if (!(fabsf(static_cast<float>(got[i]) - value) <= (fabsf(value) + rms) / 64)) atomicAdd(wrong, 1);
}

__global__ void spin(int64_t cycles) {
  for (const int64_t start = clock64(); clock64() - start < cycles;) {
  }
}

__global__ void between(float* p) { p[threadIdx.x + blockIdx.x * 256] += 1; }

// One large allocation, dealt out anew for each shape.
class Arena {
 public:
  Arena() { check(cudaMalloc(&start_, kBytes), "allocate"); }

  void reset() { used_ = 0; }

  void* take(size_t bytes) {
    used_ += round_up(bytes, 1024);
    if (used_ > kBytes) check(cudaErrorMemoryAllocation, "fit the operands");
    return start_ + used_ - round_up(bytes, 1024);
  }

  Matrix matrix(DType dtype, int64_t rows, int64_t cols) {
    return {take(rows * cols * size_bytes(dtype)), dtype, rows, cols, cols};
  }

 private:
  static constexpr size_t kBytes = size_t{24} << 30;
  char* start_ = nullptr;
  size_t used_ = 0;
};

class Bench {
 public:
  Bench(Arena& arena, cudaStream_t stream, int m, int n, int k, bool is_layer) : stream_(stream), queue_{stream, true} {
    const Matrix x = random(arena, m, k);
    const ScaledMatrix a = quantized(arena, x, 1);
    const ScaledMatrix w = quantized(arena, random(arena, n, k), kBlockSize);
    expected_ = arena.matrix(DType::kBFloat16, m, n);
    sm80::launch_general({a, w, {}, expected_}, queue_);

    const Matrix out = arena.matrix(DType::kBFloat16, m, n);
    const int64_t calls = std::max<int64_t>(m < 2048 ? 32 : 8, ceil_div(int64_t{200'000'000}, int64_t{n} * k));
    for (int64_t call = 0; call < calls; ++call) {
      ScaledMatrix copy = w;
      copy.values.data = arena.take(gpu_tiles::code_bytes(n, k));
      copy.scales = arena.matrix(DType::kFloat32, w.scales.rows, w.scales.cols);
      copy.packing = is_layer ? Packing::kGpuTiles : Packing::kStrided;
      launch_copy_codes(w, copy, queue_);
      launch_copy_scales(w.scales, copy.scales, queue_);
      calls_.push_back({is_layer ? ScaledMatrix{x, {}} : a, copy, {}, out, is_layer});
    }
    launch_fence(queue_);
    context_ = {stream, arena.take(staging_bytes(calls_[0].a))};
    wrong_ = static_cast<int*>(arena.take(sizeof(int)));
    scratch_ = static_cast<float*>(arena.take(1 << 20));
  }

  [[nodiscard]] sm90::Problem problem() const { return sm90::problem_of(calls_[0], false); }

  void run_once(const sm90::Plan& plan) const { sm90::run(calls_[0], plan, context_); }

  // One replay is enough for a plan that takes longer than `hopeless_us`.
  double time_us(const sm90::Plan& plan, double hopeless_us, bool with_between = false) const {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t runnable = nullptr;
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal), "capture");
    for (const Product& call : calls_) {
      sm90::run(call, plan, context_);
      if (with_between) between<<<16, 256, 0, stream_>>>(scratch_);
    }
    check(cudaStreamEndCapture(stream_, &graph), "capture");
    check(cudaGraphInstantiate(&runnable, graph, 0), "instantiate");
    check(cudaGraphUpload(runnable, stream_), "upload");

    const Matrix& out = calls_[0].out;
    check(cudaMemsetAsync(out.data, 0xff, out.rows * out.cols * 2, stream_), "fill");
    std::vector<double> times{replay_us(runnable)};
    check_result(plan);
    while (times.size() < 3 && times[0] < hopeless_us) times.push_back(replay_us(runnable));
    cudaGraphExecDestroy(runnable);
    cudaGraphDestroy(graph);
    std::sort(times.begin(), times.end());
    return times[times.size() / 2];
  }

 private:
  static unsigned blocks_for(int64_t threads) { return static_cast<unsigned>(ceil_div(threads, 256)); }

  Matrix random(Arena& arena, int rows, int cols) const {
    const Matrix values = arena.matrix(DType::kBFloat16, rows, cols);
    fill_normal<<<blocks_for(values.rows * cols), 256, 0, stream_>>>(values.at<__nv_bfloat16>(0, 0),
                                                                     values.rows * cols);
    return values;
  }

  ScaledMatrix quantized(Arena& arena, const Matrix& x, int block_rows) const {
    const ScaledMatrix q{arena.matrix(DType::kE4M3, x.rows, x.cols),
                         arena.matrix(DType::kFloat32, ceil_div(x.rows, block_rows), ceil_div(x.cols, kBlockSize)),
                         block_rows};
    launch_quantize(x, q, {}, queue_);
    return q;
  }

  double replay_us(cudaGraphExec_t runnable) const {
    cudaEvent_t start = nullptr;
    cudaEvent_t end = nullptr;
    cudaEventCreate(&start);
    cudaEventCreate(&end);
    // Long enough to hide the launch, and for large products to let the GPU's power settle as in the benchmark.
    spin<<<1, 1, 0, stream_>>>(expected_.rows > 256 ? 4'000'000 : 300'000);
    cudaEventRecord(start, stream_);
    cudaGraphLaunch(runnable, stream_);
    cudaEventRecord(end, stream_);
    check(cudaEventSynchronize(end), "run a plan");
    float ms = 0;
    cudaEventElapsedTime(&ms, start, end);
    cudaEventDestroy(start);
    cudaEventDestroy(end);
    return ms * 1e3 / static_cast<double>(calls_.size());
  }

  void check_result(const sm90::Plan& plan) const {
    const int64_t count = expected_.rows * expected_.cols;
    int wrong = 0;
    cudaMemsetAsync(wrong_, 0, sizeof wrong, stream_);
    count_wrong<<<blocks_for(count), 256, 0, stream_>>>(calls_[0].out.at<__nv_bfloat16>(0, 0),
                                                        expected_.at<__nv_bfloat16>(0, 0), count,
                                                        sqrtf(static_cast<float>(calls_[0].k())), wrong_);
    check(cudaMemcpy(&wrong, wrong_, sizeof wrong, cudaMemcpyDeviceToHost), "check a result");
    if (wrong != 0) fprintf(stderr, "%d wrong values from %s\n", wrong, sm90::describe(plan).c_str());
  }

  cudaStream_t stream_;
  Queue queue_;
  Context context_;
  std::vector<Product> calls_;
  Matrix expected_;
  int* wrong_;
  float* scratch_;
};

void report(const sm90::Problem& problem, const sm90::Plan& plan, double us, const char* tag, double between_us) {
  printf("%d,%d,%d,%d,%d,%d,%d,%d,%d,%d,%d,%d,%d,%.3f,%s,%d,%d,%d,%d,%d,%.3f\n", problem.m, problem.n, problem.k,
         problem.has_packed_weights, plan.tile().family == sm90::Family::kDecode, plan.tile().tokens, plan.rows,
         plan.splits, static_cast<int>(plan.sharing), plan.stages, plan.blocks, plan.stages_input + plan.tile().rolls,
         plan.blocks_per_sm(properties(0)), us, tag, 0, 2, 0, plan.hint, plan.band_tokens, between_us);
}

void sweep(const Bench& bench, int top) {
  const sm90::Problem problem = bench.problem();
  const DeviceProperties& device = properties(0);
  std::vector<std::pair<double, sm90::Plan>> timed;
  double best = 1e9;
  const double least = sm90::estimate_us(problem, sm90::choose_plan(problem, device), device);
  for (const sm90::Plan& plan : sm90::legal_plans(problem, device)) {
    if (plan.blocks < (plan.splits == 1 ? 30 : 60) ||
        sm90::estimate_us(problem, plan, device) > least * (problem.m > 256 ? 1.6 : 2.4))
      continue;
    timed.emplace_back(bench.time_us(plan, 1.15 * best), plan);
    best = std::min(best, timed.back().first);
    report(problem, plan, timed.back().first, "all", 0);
  }
  std::sort(timed.begin(), timed.end(), [](auto& a, auto& b) { return a.first < b.first; });
  if (top < 0) {
    cudaProfilerStart();
    bench.run_once(timed[0].second);
    cudaDeviceSynchronize();
    cudaProfilerStop();
    return;
  }
  std::vector<int> seen;
  for (auto [us, plan] : timed) {
    const int kind = (plan.tile().family == sm90::Family::kDecode) * 4 + plan.stages_input * 2 + plan.tile().rolls * 8 +
                     (plan.blocks_per_sm(device) > 1);
    if (us > 1.25 * best || std::count(seen.begin(), seen.end(), kind) >= top) continue;
    seen.push_back(kind);
    const auto go = [&](sm90::Plan p) {
      report(problem, p, bench.time_us(p, 1e9), "knob", problem.m <= 256 ? bench.time_us(p, 0, true) : 0);
    };
    if (problem.has_packed_weights)
      for (int hint : {0, 13, 14, 15, 5, 6, 7}) {
        sm90::Plan p = plan;
        p.hint = hint;
        go(p);
      }
    if (problem.m > 1024 && !plan.tile().rolls)
      for (int g : {1024, 4096}) {
        sm90::Plan p = plan;
        p.band_tokens = g;
        go(p);
      }
  }
}

}  // namespace
}  // namespace octad::cuda

int main() {
  using namespace octad::cuda;
  const DeviceProperties& d = properties(0);
  fprintf(stderr, "sms %d smem %d l2 %d bw %.0f clusters", d.sm_count, d.shared_bytes_per_sm, d.l2_bytes,
          d.memory_bytes_per_us);
  for (int c : d.resident_clusters) fprintf(stderr, " %d", c);
  fprintf(stderr, "\n");
  Arena arena;
  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream), "create a stream");
  puts(
      "m,n,k,packed,decode,tokens,rows,splits,sharing,stages,blocks,staged,occ,us,tag,prefetch,trigger,mb,evict,group,"
      "between");
  int m = 0, n = 0, k = 0, top = 0;
  for (std::string kind; std::cin >> m >> n >> k >> kind >> top; arena.reset()) {
    sweep(Bench(arena, stream, m, n, k, kind == "layer"), top);
    fflush(stdout);
  }
}

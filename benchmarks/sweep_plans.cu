// Times every legal Hopper plan, for fit_cost_model to judge the choice among them.
//
//   sweep_plans [WITHIN] < problems.txt > sweep.txt
//
// Reads lines of `M N K KIND` (sweep_format.h). WITHIN leaves out the plans that are estimated to take more than that
// many times as long as the chosen one. The method is that of timing.py, and each plan's result is checked.
#include <cuda_bf16.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

#include "cuda/backend.h"
#include "cuda/device.h"
#include "cuda/sm80/general.h"
#include "cuda/sm80/matmul.h"
#include "cuda/sm90/cost.h"
#include "cuda/sm90/matmul.h"
#include "cuda/sm90/weight_only/mx_staging.h"
#include "cuda/staging.h"
#include "formats/gpu_tiles.h"
#include "sweep_format.h"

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
  Bench(Arena& arena, cudaStream_t stream, const sm90::Problem& problem)
      : stream_(stream),
        queue_{stream, true},
        problem_(problem),
        out_(arena.matrix(DType::kBFloat16, problem.m, problem.n)),
        expected_(arena.matrix(DType::kBFloat16, problem.m, problem.n)),
        wrong_(static_cast<int*>(arena.take(sizeof(int)))) {
    if (is_mx(problem.summing)) {
      add_mx_calls(arena);
    } else if (is_decoding(problem.summing)) {
      add_weight_only_calls(arena);
    } else {
      add_8_bit_calls(arena);
    }
    launch_fence(queue_);
  }

  [[nodiscard]] const sm90::Problem& problem() const { return problem_; }

  // One replay is enough for a plan that takes longer than `hopeless_us`.
  double time_us(const sm90::Plan& plan, double hopeless_us) const {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t runnable = nullptr;
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal), "capture");
    for (const auto& call : calls_) call(plan);
    check(cudaStreamEndCapture(stream_, &graph), "capture");
    check(cudaGraphInstantiate(&runnable, graph, 0), "instantiate");
    check(cudaGraphUpload(runnable, stream_), "upload");

    check(cudaMemsetAsync(out_.data, 0xff, out_.rows * out_.cols * 2, stream_), "fill");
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

  [[nodiscard]] size_t calls_for(int64_t weight_bytes) const {
    return std::max<int64_t>(problem_.m < 2048 ? 32 : 8, ceil_div(int64_t{200'000'000}, weight_bytes));
  }

  void add_8_bit_calls(Arena& arena) {
    const sm90::Kind& kind = kind_of(problem_);
    const Matrix x = random(arena, problem_.m, problem_.k);
    const ScaledMatrix a = quantized(arena, x, kind, 1);
    const ScaledMatrix w = quantized(arena, random(arena, problem_.n, problem_.k), kind, kind.weight_block_rows);
    sm80::launch_general({a, w, {}, expected_}, queue_);

    Product call{kind.is_layer ? ScaledMatrix{x, {}} : a, w, {}, out_, kind.is_layer};
    call.w.packing = kind.is_layer ? Packing::kGpuTiles : Packing::kStrided;
    const Context context{stream_, arena.take(staging_bytes(call))};
    const int64_t bytes = gpu_tiles::code_bytes(problem_.n, problem_.k);
    while (calls_.size() < calls_for(bytes)) {
      call.w.values.data = arena.take(bytes);
      call.w.scales = arena.matrix(DType::kFloat32, w.scales.rows, w.scales.cols);
      launch_copy_codes(w, call.w, queue_);
      launch_copy_scales(w.scales, call.w.scales, queue_);
      calls_.emplace_back([=](const sm90::Plan& plan) { sm90::run(call, plan, context); });
    }
  }

  void add_mx_calls(Arena& arena) {
    const sm90::Kind& kind = kind_of(problem_);
    const Matrix x = random(arena, problem_.m, problem_.k);
    const Matrix weights = random(arena, problem_.n, problem_.k);
    sm80::launch_general({quantized(arena, x, kind, 1), quantized(arena, weights, kind, 1), {}, expected_}, queue_);
    const auto as_mx = [&](const Matrix& floats) {
      const ScaledMatrix q = quantized(arena, floats, kind, 1, DType::kUInt8);
      return MxMatrix{q.values, ScaleGrid::of(q.scales)};
    };
    MxProduct call{as_mx(x), {weights}, {}, out_};
    const Context context{stream_, arena.take(sm90::MxStaging(call, nullptr).bytes)};
    while (calls_.size() < calls_for(weights.rows * weights.cols)) {
      call.w = as_mx(weights);
      calls_.emplace_back([=](const sm90::Plan& plan) { sm90::run(call, plan, context); });
    }
  }

  // Narrow codes are the low bits of 8-bit ones. One scale brings the weights to about 1.
  void add_weight_only_calls(Arena& arena) {
    sm90::Kind kind = kind_of(problem_);
    WeightOnlyProduct call{random(arena, problem_.m, problem_.k),
                           kind.grouped(problem_.n, problem_.k),
                           {.source_cols = problem_.k, .block_cols = kind.block_cols, .stretch = kind.block_cols},
                           {},
                           out_};
    kind.block_cols = kWholeExtent;
    QuantizedStack plain = quantized(arena, random(arena, problem_.n, problem_.k), kind, 1).stack();
    const struct {
      float scale;
      uint8_t zero;
    } constants{bits_of(call.w.coding) == 4 ? 0x1p-2f : 0x1p-6f, 8};
    auto* uploaded = static_cast<char*>(arena.take(sizeof constants));
    check(cudaMemcpy(uploaded, &constants, sizeof constants, cudaMemcpyHostToDevice), "upload");
    plain.scales = {.data = uploaded, .col_stride = 0};
    plain.zeros = {{.data = uploaded + sizeof(float), .dtype = DType::kUInt8, .col_stride = 0}};

    const int64_t bytes = gpu_fragments::Layout(call.w).bytes();
    const void* first = call.w.data = arena.take(bytes);
    pack(0, {plain, call.w, call.order}, {stream_});
    WeightOnlyProduct check_call = call;
    check_call.out = expected_;
    sm80::matmul(check_call, properties(0),
                 {stream_, arena.take(sm80::workspace_bytes(check_call, properties(0), false))}, queue_);
    while (calls_.size() < calls_for(bytes)) {
      call.w.data = arena.take(bytes);
      check(cudaMemcpyAsync(call.w.data, first, bytes, cudaMemcpyDeviceToDevice, stream_), "copy");
      calls_.emplace_back([call, stream = stream_](const sm90::Plan& plan) { sm90::run(call, plan, {stream}); });
    }
  }

  Matrix random(Arena& arena, int rows, int cols) const {
    const Matrix values = arena.matrix(DType::kBFloat16, rows, cols);
    fill_normal<<<blocks_for(values.rows * cols), 256, 0, stream_>>>(values.at<__nv_bfloat16>(0, 0),
                                                                     values.rows * cols);
    return values;
  }

  ScaledMatrix quantized(Arena& arena, const Matrix& x, const sm90::Kind& kind, int block_rows,
                         DType scales = DType::kFloat32) const {
    const ScaledMatrix q{arena.matrix(kind.codes, x.rows, x.cols),
                         arena.matrix(scales, ceil_div(x.rows, block_rows), ceil_div(x.cols, kind.block_cols)),
                         block_rows, kind.block_cols};
    const bool has_powers = is_mx(kind.summing);
    const Quantization quantization{{{x}}, q.stack(), {kind.codes, has_powers ? DType::kUInt8 : DType::kFloat32}};
    launch_quantize(quantization, arena.take(quantize_workspace_bytes(quantization)), {}, queue_);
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
    count_wrong<<<blocks_for(count), 256, 0, stream_>>>(out_.at<__nv_bfloat16>(0, 0), expected_.at<__nv_bfloat16>(0, 0),
                                                        count, sqrtf(static_cast<float>(problem_.k)), wrong_);
    check(cudaMemcpy(&wrong, wrong_, sizeof wrong, cudaMemcpyDeviceToHost), "check a result");
    if (wrong != 0) throw std::runtime_error(std::to_string(wrong) + " wrong values from " + label(plan));
  }

  cudaStream_t stream_;
  Queue queue_;
  sm90::Problem problem_;
  std::vector<std::function<void(const sm90::Plan&)>> calls_;
  Matrix out_;
  Matrix expected_;
  int* wrong_;
};

void sweep(const Bench& bench, double within) {
  const sm90::Problem problem = bench.problem();
  const DeviceProperties& device = properties(0);
  const auto estimate = [&](const sm90::Plan& plan) { return sm90::estimate_us(problem, plan, device); };
  std::vector<sm90::Plan> plans = sm90::legal_plans(problem, device);
  std::stable_sort(plans.begin(), plans.end(), [&](const auto& a, const auto& b) { return estimate(a) < estimate(b); });
  // The chosen plan is timed first, and must not be the only one to find a cool GPU.
  double fastest = bench.time_us(plans[0], INFINITY);
  for (const sm90::Plan& plan : plans) {
    if (estimate(plan) > within * estimate(plans[0])) break;
    const double us = bench.time_us(plan, 1.15 * fastest);
    fastest = std::min(fastest, us);
    std::cout << problem << ' ' << us << ' ' << label(plan) << '\n';
  }
  std::cout.flush();
}

}  // namespace
}  // namespace octad::cuda

int main(int argc, char** argv) try {
  using namespace octad::cuda;
  const double within = argc > 1 ? std::stod(argv[1]) : INFINITY;
  std::cout << properties(0) << '\n';
  Arena arena;
  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream), "create a stream");
  for (sm90::Problem problem; std::cin >> problem; arena.reset()) {
    sweep(Bench(arena, stream, problem), within);
  }
  if (!std::cin.eof()) throw std::invalid_argument("expected lines of M N K KIND");
} catch (const std::exception& error) {
  std::cerr << "sweep_plans: " << error.what() << '\n';
  return 1;
}

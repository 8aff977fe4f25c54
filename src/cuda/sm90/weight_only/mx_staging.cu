// Fills an `MxStaging`. The first blocks each copy the scales of 8 weight rows; the others each write 2048 terms of a
// token. Both find the range of their rows' scales on the way.
#include "cuda/sm90/weight_only/mx_staging.h"

#include "cuda/divisor.h"
#include "cuda/elements.cuh"
#include "cuda/ptx/overlap.cuh"

namespace octad::cuda::sm90 {
namespace {

// So few that a block finds registers beside two of a product.
constexpr int kThreads = 128;
constexpr int kRowsPerBlock = 8;
constexpr int kTermsPerThread = 16;
constexpr int kThreadsPerStage = kBlockSize / kTermsPerThread;

// The scales under which bfloat16 holds every code, from 2^-9 to 448.
constexpr int kLowestExact = 127 - 124;
constexpr int kHighestExact = 127 + 119;

struct Params {
  uint32_t weight_blocks;
  int k_blocks;
  Divisor blocks_per_token;
  Divisor tokens_per_matrix;
  MxMatrix a;
  MxMatrix w;
  MxStaging to;
};

// The scales of one row.
class RowScales {
 public:
  __device__ __forceinline__ RowScales(const ScaleGrid& grid, uint32_t batch, uint32_t row)
      : first_(static_cast<const uint8_t*>(grid.data) + grid.offset(batch, row, 0)),
        step_(grid.offset(0, 0, 1)),
        stage_step_(grid.offset(0, 0, kMxStageScales)),
        count_(static_cast<int>(grid.cols)) {}

  __device__ __forceinline__ const uint8_t* address(int k_block) const { return first_ + k_block * stage_step_; }

  /// The last one is repeated beyond the row.
  __device__ __forceinline__ uint32_t of_stage(int k_block) const {
    const uint8_t* bytes = address(k_block);
    const int last = count_ - 1 - k_block * kMxStageScales;
    if (step_ == 1 && last >= kMxStageScales - 1 && is_aligned(bytes, 4))
      return *reinterpret_cast<const uint32_t*>(bytes);
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < kMxStageScales; ++i) word |= uint32_t{bytes[min(i, last) * step_]} << 8 * i;
    return word;
  }

 private:
  const uint8_t* first_;
  int64_t step_;
  int64_t stage_step_;
  int count_;
};

__device__ __forceinline__ int byte_of(uint32_t word, int index) { return static_cast<int>(word >> 8 * index & 0xff); }

struct ScaleRange {
  int lowest = 255;
  int highest = 0;

  __device__ __forceinline__ void include(ScaleRange other) {
    lowest = min(lowest, other.lowest);
    highest = max(highest, other.highest);
  }
  __device__ __forceinline__ void include(uint32_t word) {
#pragma unroll
    for (int i = 0; i < kMxStageScales; ++i) include(ScaleRange{byte_of(word, i), byte_of(word, i)});
  }

  /// Over the block's threads of each row, which are `kRows` apart.
  template <int kRows>
  __device__ __forceinline__ void reduce() {
    __shared__ int2 parts[kThreads / 32][kRows];
#pragma unroll
    for (int distance = kRows; distance < 32; distance *= 2) {
      include(ScaleRange{__shfl_xor_sync(~0U, lowest, distance), __shfl_xor_sync(~0U, highest, distance)});
    }
    if (threadIdx.x % 32 < kRows) parts[threadIdx.x / 32][threadIdx.x % kRows] = {lowest, highest};
    __syncthreads();
#pragma unroll
    for (const auto& part : parts) include(ScaleRange{part[threadIdx.x % kRows].x, part[threadIdx.x % kRows].y});
  }

  /// The least that makes all exact. If none does, the smallest scales give way.
  __device__ __forceinline__ int shift() const { return min(max(kLowestExact - lowest, 0), kHighestExact - highest); }
  __device__ __forceinline__ float factor() const {
    return highest == kE8M0Nan ? NAN : __int_as_float((127 - shift()) << 23);
  }
};

__device__ __forceinline__ void stage_weight_scales(const Params& p) {
  constexpr int kStride = kThreads / kRowsPerBlock;
  const uint32_t row = blockIdx.x * kRowsPerBlock + threadIdx.x % kRowsPerBlock;
  const auto last_row = static_cast<uint32_t>(p.w.values.rows - 1);
  const int first = static_cast<int>(threadIdx.x / kRowsPerBlock);
  const RowScales scales(p.w.scales, 0, min(row, last_row));
#pragma unroll 1
  for (int k_block = first; k_block < p.k_blocks; k_block += kStride) ptx::prefetch_line(scales.address(k_block));
  ptx::wait_for_previous_kernel();

  const auto target = [&](int k_block) { return p.to.weight_scales + int64_t{k_block} * p.to.padded_rows + row; };
  ScaleRange range;
  // Several loads are on their way at once. Their stores assume that nothing is shifted, and then no byte carries.
  constexpr int kAtOnce = 4;
#pragma unroll 1
  for (int k_block = first; k_block < p.k_blocks; k_block += kAtOnce * kStride) {
    uint32_t words[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      words[i] = k_block + i * kStride < p.k_blocks ? scales.of_stage(k_block + i * kStride) : 0;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (k_block + i * kStride >= p.k_blocks) break;
      range.include(words[i]);
      *target(k_block + i * kStride) = words[i] + 0x08080808;
    }
  }
  range.reduce<kRowsPerBlock>();
  if (first == 0 && row <= last_row) p.to.weight_factors[row] = range.factor();
#pragma unroll 1
  for (int k_block = first; k_block < p.k_blocks && range.shift() != 0; k_block += kStride) {
    const uint32_t word = scales.of_stage(k_block);
    uint32_t shifted = 0;
#pragma unroll
    for (int i = 0; i < kMxStageScales; ++i) shifted |= max(byte_of(word, i) + 8 + range.shift(), 0) << 8 * i;
    *target(k_block) = shifted;
  }
}

// Four elements from a multiple of 4 on, and zeros beyond the row.
template <class Element, class Quad>
__device__ __forceinline__ Quad load_quad(const Matrix& matrix, int64_t row, int64_t col) {
  const Element* first = matrix.at<Element>(row, col);
  if (matrix.col_stride == 1 && col + 4 <= matrix.cols && is_aligned(first, sizeof(Quad))) {
    return *reinterpret_cast<const Quad*>(first);
  }
  Quad quad = 0;
#pragma unroll 1
  for (int i = 0; i < 4 && col + i < matrix.cols; ++i)
    quad |= Quad{first[i * matrix.col_stride]} << 8 * sizeof(Element) * i;
  return quad;
}

// A thread takes four elements from each block of a stage, which become one step of 16 terms.
template <bool kHasCodes>
__device__ __forceinline__ void stage_token(const Params& p) {
  const auto [token, part] = p.blocks_per_token.divide(blockIdx.x - p.weight_blocks);
  const uint32_t step = part * kThreads + threadIdx.x;
  const int k_block = min(static_cast<int>(step / kThreadsPerStage), p.k_blocks - 1);
  const auto col = [&](int block) {
    return int64_t{k_block} * kBlockSize + block * kMxBlockCols + step % kThreadsPerStage * 4;
  };
  uint2 quads[kMxStageScales];
  float factor = 1;
  if constexpr (kHasCodes) {
    const auto [batch, row] = p.tokens_per_matrix.divide(token);
    const RowScales scales(p.a.scales, batch, row);
    ptx::wait_for_previous_kernel();
    uint32_t codes[kMxStageScales];
#pragma unroll
    for (int i = 0; i < kMxStageScales; ++i) codes[i] = load_quad<uint8_t, uint32_t>(p.a.values, token, col(i));
    const uint32_t own = scales.of_stage(k_block);
    ScaleRange range;
#pragma unroll 1
    for (int each = static_cast<int>(threadIdx.x); each < p.k_blocks; each += kThreads)
      range.include(scales.of_stage(each));
    range.reduce<1>();
    factor = range.factor();
#pragma unroll
    for (int i = 0; i < kMxStageScales; ++i) {
      const int exponent = byte_of(own, i) + range.shift();
      const float scale = exponent < 0 ? 0 : e8m0_to_float(static_cast<uint8_t>(exponent));
      const auto scaled = [&](uint32_t two_codes) {
        const float2 pair = widen_pair<DType::kFloat16>(halves_from_codes(two_codes));
        return narrow_pair<DType::kBFloat16>(pair.x * scale, pair.y * scale);
      };
      quads[i] = {scaled(codes[i]), scaled(codes[i] >> 16)};
    }
  } else {
    ptx::wait_for_previous_kernel();
#pragma unroll
    for (int i = 0; i < kMxStageScales; ++i)
      quads[i] = bit_cast<uint2>(load_quad<uint16_t, uint64_t>(p.a.values, token, col(i)));
  }
  if (step == 0) p.to.token_factors[token] = factor;
  if (step / kThreadsPerStage >= p.k_blocks) return;
  auto* target = reinterpret_cast<uint4*>(p.to.tokens.at<uint16_t>(token, int64_t{step} * kTermsPerThread));
  target[0] = {quads[0].x, quads[1].x, quads[2].x, quads[3].x};
  target[1] = {quads[0].y, quads[1].y, quads[2].y, quads[3].y};
}

template <bool kHasCodes>
__global__ void __launch_bounds__(kThreads, 16) stage_mx(const __grid_constant__ Params p) {
  ptx::allow_next_kernel();
  if (blockIdx.x < p.weight_blocks) return stage_weight_scales(p);
  stage_token<kHasCodes>(p);
}

}  // namespace

void prepare_mx_staging() {
  for (const auto kernel : {stage_mx<false>, stage_mx<true>}) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared),
          "load the Hopper kernels");
  }
}

void launch_mx_staging(const MxProduct& product, const MxStaging& staging, const Queue& queue) {
  const bool has_codes = !product.a.values.holds_floats();
  const int64_t blocks_per_token = ceil_div(staging.tokens.cols, kThreads * kTermsPerThread);
  const Params params{static_cast<uint32_t>(staging.padded_rows / kRowsPerBlock),
                      static_cast<int>(staging.tokens.cols / kBlockSize),
                      Divisor(blocks_per_token),
                      Divisor(has_codes ? product.a.scales.rows : 1),
                      product.a,
                      product.w,
                      staging};
  launch(has_codes ? stage_mx<true> : stage_mx<false>,
         {.blocks = params.weight_blocks + staging.tokens.rows * blocks_per_token,
          .threads = kThreads,
          .starts_early = true},
         params, queue);
}

}  // namespace octad::cuda::sm90

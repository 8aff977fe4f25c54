// The product that takes everything: any strides, any block shapes, float or quantized activations, any GPU.
//
// A block computes 32 tokens by 32 weight rows. Its 8 warps take every eighth stretch of 128 terms, cut it wherever a
// scale changes, and add their totals in a fixed order at the end, so the bits depend on K alone. The order of terms
// within a step is free, so each lane reads its mma operands straight from global memory as pieces of 8.
//
// Codes widen to 16 bits exactly, and a float32 activation is the exact sum of three bfloat16. A stretch's sum of int8
// products fits a float32, and their totals are float64, so those are exact too.
#include "cuda/alignment.h"
#include "cuda/piece.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/sm80/decoders.cuh"
#include "cuda/sm80/general.h"
#include "cuda/sm80/unit_pieces.cuh"

namespace octad::cuda::sm80 {
namespace {

constexpr int kWarps = 8;
constexpr int kTile = 32;
constexpr int kStretchTerms = 128;
// Along either side of the tile a lane meets four rows, 8 apart.
constexpr int kOctets = kTile / 8;
constexpr int kTermsPerStep = 4 * kPieceElements;

// Activations of type `kE4M3` stand for any codes.
template <DType kType>
constexpr bool kUsesBFloat16 = kType == DType::kBFloat16 || kType == DType::kFloat32;

template <bool kBFloat16>
__device__ __forceinline__ uint4 decode(const CodePiece& piece, DType codes) {
  const auto bytes = bit_cast<uint2>(piece);
  return codes == DType::kInt8 ? Int8Decoder<kBFloat16>(codes)(bytes) : Float8Decoder<kBFloat16>(codes)(bytes);
}

template <bool kBFloat16>
__device__ __forceinline__ float unit_of(DType codes) {
  return codes == DType::kInt8 ? Int8Decoder<kBFloat16>::unit(codes) : Float8Decoder<kBFloat16>::unit(codes);
}

// The next 16-bit operand of a piece. A float32 piece keeps what the operand left out.
template <DType kType>
__device__ __forceinline__ uint4 take_operand(Piece<kType>& piece, DType codes) {
  if constexpr (kType == DType::kE4M3) {
    return decode<false>(piece, codes);
  } else if constexpr (kType != DType::kFloat32) {
    return bit_cast<uint4>(piece);
  } else {
    __nv_bfloat16 leading[kPieceElements];
#pragma unroll
    for (int i = 0; i < kPieceElements; ++i) {
      const float value = __uint_as_float(piece.words[i]);
      leading[i] = __float2bfloat16_rz(value);
      piece.words[i] = isfinite(value) ? __float_as_uint(value - __bfloat162float(leading[i])) : 0;
    }
    return bit_cast<uint4>(leading);
  }
}

// Terms under one pair of scales.
struct Run {
  int64_t first;
  int64_t end;
};

// Clears the elements outside a run, of a piece that starts at `col`.
template <DType kType>
__device__ __forceinline__ void keep_run(Piece<kType>& piece, Run run, int64_t col) {
  constexpr int kBits = sizeof piece * 8 / kPieceElements;
  const auto first = static_cast<int>(run.first - col);
  const auto end = static_cast<int>(run.end - col);
#pragma unroll
  for (int i = 0; i < kPieceElements; ++i) {
    if (i < first || i >= end) piece.words[i * kBits / 32] &= ~(~0U >> (32 - kBits) << (i * kBits % 32));
  }
}

template <class T>
using TileSums = T[kOctets / 2][kOctets][4];

// Adds what lies in the run of the 32 terms from `step` on, for the lane's first token and weight row and the others.
template <DType kType, bool kHasUnits>
__device__ __forceinline__ void multiply_step(TileSums<float>& sums, const Task& task, int token, int row, Run run,
                                              int64_t step) {
  constexpr bool kBFloat16 = kUsesBFloat16<kType>;
  const Product& p = task.product;
  const bool w_aligned = has_aligned_rows(p.w.values, CodePiece::kAlignmentBytes);
  const bool a_aligned = has_aligned_rows(p.a.values, Piece<kType>::kAlignmentBytes);
  const int64_t col = step + threadIdx.x % 4 * kPieceElements;
  CodePiece codes[kOctets];
  Piece<kType> tokens[kOctets];
#pragma unroll
  for (int i = 0; i < kOctets; ++i) {
    codes[i] = kHasUnits ? CodePiece{} : load_codes(p.w, row + 8 * i, col, w_aligned);
    tokens[i] = Piece<kType>::load(p.a.values, token + 8 * i, col, a_aligned);
  }
  if (run.first > step || run.end < step + kTermsPerStep) {
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      keep_run(codes[i], run, col);
      keep_run(tokens[i], run, col);
    }
  }
  uint4 weights[kOctets];
#pragma unroll
  for (int i = 0; i < kOctets; ++i) {
    // Units always decode to finite values, so outside the run it is enough that the tokens are cleared.
    weights[i] =
        kHasUnits ? piece_in_units(task.units, row + 8 * i, col) : decode<kBFloat16>(codes[i], p.w.values.dtype);
  }
#pragma unroll
  for (int part = 0; part < (kType == DType::kFloat32 ? 3 : 1); ++part) {
#pragma unroll
    for (int i = 0; i < kOctets / 2; ++i) {
      const uint4 upper = take_operand(tokens[2 * i], p.w.values.dtype);
      const uint4 lower = take_operand(tokens[2 * i + 1], p.w.values.dtype);
#pragma unroll
      for (int j = 0; j < kOctets; ++j) {
        ptx::mma<kBFloat16>(sums[i][j], {upper.x, upper.y}, {lower.x, lower.y}, {weights[j].x, weights[j].y});
        ptx::mma<kBFloat16>(sums[i][j], {upper.z, upper.w}, {lower.z, lower.w}, {weights[j].z, weights[j].w});
      }
    }
  }
}

// One side's column of scales at a term, and where it ends.
struct ScaleColumn {
  const ScaledMatrix& q;
  uint32_t index;

  __device__ __forceinline__ ScaleColumn(const ScaledMatrix& side, int64_t term)
      : q(side), index(static_cast<uint32_t>(term) / side.block_cols) {}

  __device__ __forceinline__ int64_t end() const {
    return q.is_quantized() ? int64_t{index + 1} * q.block_cols : kWholeExtent;
  }
  __device__ __forceinline__ float operator[](int row) const {
    return q.is_quantized() && row < q.values.rows ? *q.scale_at(row, index) : 1.0f;
  }
};

template <DType kType, class Total, bool kHasUnits = false>
__global__ void __launch_bounds__(kWarps * 32) general_product(const __grid_constant__ Task task) {
  const Product& p = task.product;
  const int warp = static_cast<int>(threadIdx.x / 32);
  const int lane = static_cast<int>(threadIdx.x % 32);
  const auto token_tiles = static_cast<uint32_t>(ceil_div(p.m(), kTile));
  const int token = static_cast<int>(blockIdx.x % token_tiles) * kTile + lane / 4;
  const int first_row = static_cast<int>(blockIdx.x / token_tiles) * kTile;
  const int out_col = first_row + lane % 4 * 2;

  TileSums<Total> totals{};
  for (int64_t stretch = warp * kStretchTerms; stretch < p.k(); stretch += kWarps * kStretchTerms) {
    const int64_t stretch_end = min(stretch + kStretchTerms, p.k());
    for (Run run{stretch, stretch}; run.first < stretch_end; run.first = run.end) {
      const ScaleColumn a_scales(p.a, run.first);
      const ScaleColumn w_scales(p.w, run.first);
      run.end = min(stretch_end, min(a_scales.end(), w_scales.end()));
      TileSums<float> sums{};
#pragma unroll 1
      for (int64_t step = run.first & -kTermsPerStep; step < run.end; step += kTermsPerStep) {
        multiply_step<kType, kHasUnits>(sums, task, token, first_row + lane / 4, run, step);
      }
      Total token_scales[kOctets];
#pragma unroll
      for (int i = 0; i < kOctets; ++i) token_scales[i] = a_scales[token + 8 * i];
#pragma unroll
      for (int j = 0; j < kOctets * 2; ++j) {
        const int row = out_col + j / 2 * 8 + j % 2;
        const Total weight_scale = kHasUnits ? scale_in_units(task.units, row, run.first) : w_scales[row];
#pragma unroll
        for (int i = 0; i < kOctets; ++i) {
          Total& total = totals[i / 2][j / 2][i % 2 * 2 + j % 2];
          total = fma(Total{sums[i / 2][j / 2][i % 2 * 2 + j % 2]}, token_scales[i] * weight_scale, total);
        }
      }
    }
  }

  // Each warp finishes one of the tile's 8 quads, a token at a time.
  static_assert(kOctets / 2 * kOctets == kWarps);
  __shared__ Total warp_totals[kWarps][kWarps][2][32];
  const float side_unit = kHasUnits ? 1.0f : unit_of<kUsesBFloat16<kType>>(p.w.values.dtype);
  const Total unit = kType == DType::kE4M3 ? side_unit * side_unit : side_unit;
  const int col = out_col + warp % kOctets * 8;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (half != 0) __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * kWarps; ++i) {
      warp_totals[warp][i / 2][i % 2][lane] = totals[i / 2 / kOctets][i / 2 % kOctets][2 * half + i % 2];
    }
    __syncthreads();
    Total pair[2]{};
#pragma unroll
    for (int i = 0; i < 2 * kWarps; ++i) pair[i % 2] += warp_totals[i / 2][warp][i % 2][lane];
    const float2 sums{static_cast<float>(pair[0] * unit), static_cast<float>(pair[1] * unit)};
    store_pair(p.out, token + warp / kOctets * 16 + half * 8, col, with_bias(sums, p.bias, col));
  }
}

void launch_task(void (*kernel)(Task), const Task& task, const Queue& queue) {
  const int64_t tiles = ceil_div(task.product.m(), kTile) * ceil_div(task.product.n(), kTile);
  launch(kernel, {.blocks = tiles, .threads = kWarps * 32}, task, queue);
}

}  // namespace

void launch_general(const Product& product, const Queue& queue) {
  const DType dtype = product.a.values.dtype;
  const auto kernel = dtype == DType::kFloat32    ? general_product<DType::kFloat32, float>
                      : dtype == DType::kFloat16  ? general_product<DType::kFloat16, float>
                      : dtype == DType::kBFloat16 ? general_product<DType::kBFloat16, float>
                      : dtype == DType::kInt8     ? general_product<DType::kE4M3, double>
                                                  : general_product<DType::kE4M3, float>;
  launch_task(kernel, Task(product), queue);
}

void launch_general(const WeightOnlyProduct& product, const Queue& queue) {
  launch_task(general_product<DType::kFloat32, float, true>, Task(product), queue);
}

}  // namespace octad::cuda::sm80

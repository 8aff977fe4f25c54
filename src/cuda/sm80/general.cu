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
#include "cuda/quantize/floats.cuh"
#include "cuda/sm80/decoders.cuh"
#include "cuda/sm80/general.h"
#include "cuda/sm80/schedule.cuh"
#include "cuda/sm80/unit_pieces.cuh"

namespace octad::cuda::sm80 {
namespace {

constexpr int kWarps = 8;
constexpr int kTile = kGeneralTile;
constexpr int kStretchTerms = 128;
// Along either side of the tile a lane meets four rows, 8 apart.
constexpr int kOctets = kTile / 8;
constexpr int kTermsPerStep = 4 * kPieceElements;

enum class Weights : uint8_t { kCodes, kUnits, kFloats };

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

// Uses up float32 tokens.
template <DType kType>
__device__ __forceinline__ void multiply_pieces(TileSums<float>& sums, Piece<kType> (&tokens)[kOctets],
                                                const uint4 (&weights)[kOctets], DType codes) {
  constexpr bool kBFloat16 = kUsesBFloat16<kType>;
#pragma unroll
  for (int part = 0; part < (kType == DType::kFloat32 ? 3 : 1); ++part) {
#pragma unroll
    for (int i = 0; i < kOctets / 2; ++i) {
      const uint4 upper = take_operand(tokens[2 * i], codes);
      const uint4 lower = take_operand(tokens[2 * i + 1], codes);
#pragma unroll
      for (int j = 0; j < kOctets; ++j) {
        ptx::mma<kBFloat16>(sums[i][j], {upper.x, upper.y}, {lower.x, lower.y}, {weights[j].x, weights[j].y});
        ptx::mma<kBFloat16>(sums[i][j], {upper.z, upper.w}, {lower.z, lower.w}, {weights[j].z, weights[j].w});
      }
    }
  }
}

// Adds what lies in the run of the 32 terms from `step` on, for the lane's first token and weight row and the others.
template <DType kType, Weights kWeights>
__device__ __forceinline__ void multiply_step(TileSums<float>& sums, const Product& p, const Units& units, int token,
                                              int row, Run run, int64_t step) {
  const bool w_aligned = has_aligned_rows(p.w.values, CodePiece::kAlignmentBytes);
  const bool a_aligned = has_aligned_rows(p.a.values, Piece<kType>::kAlignmentBytes);
  const int64_t col = step + threadIdx.x % 4 * kPieceElements;
  CodePiece codes[kOctets];
  Piece<kType> tokens[kOctets];
#pragma unroll
  for (int i = 0; i < kOctets; ++i) {
    codes[i] = kWeights == Weights::kCodes ? load_codes(p.w, row + 8 * i, col, w_aligned) : CodePiece{};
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
    if constexpr (kWeights == Weights::kCodes) {
      weights[i] = decode<kUsesBFloat16<kType>>(codes[i], p.w.values.dtype);
    } else if constexpr (kWeights == Weights::kUnits) {
      // Units always decode to finite values, so outside the run it is enough that the tokens are cleared.
      weights[i] = piece_in_units(units, row + 8 * i, col);
    } else {
      weights[i] =
          bit_cast<uint4>(Piece<DType::kFloat16>::load(p.w.values, row + 8 * i, col, has_aligned_rows(p.w.values, 16)));
    }
  }
  if constexpr (kWeights == Weights::kFloats && kType == DType::kFloat32) {
    // A float16 weight is the exact sum of two bfloat16.
    if (p.w.values.dtype == DType::kFloat16) {
      uint4 leading[kOctets];
      Piece<kType> copies[kOctets];
#pragma unroll
      for (int i = 0; i < kOctets; ++i) {
        FloatPiece wide = widen(bit_cast<Piece<DType::kFloat16>>(weights[i]));
        leading[i] = take_operand(wide, kType);
        weights[i] = take_operand(wide, kType);
        copies[i] = tokens[i];
      }
      multiply_pieces(sums, copies, leading, kType);
    }
  }
  multiply_pieces(sums, tokens, weights, p.w.values.dtype);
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

template <DType kType, class Total, Weights kWeights>
__device__ __forceinline__ void compute_tile(const Product& p, const Units& units, int first_token, int first_row) {
  constexpr bool kHasUnits = kWeights == Weights::kUnits;
  const int warp = static_cast<int>(threadIdx.x / 32);
  const int lane = static_cast<int>(threadIdx.x % 32);
  const int token = first_token + lane / 4;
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
        multiply_step<kType, kWeights>(sums, p, units, token, first_row + lane / 4, run, step);
      }
      Total token_scales[kOctets];
#pragma unroll
      for (int i = 0; i < kOctets; ++i) token_scales[i] = a_scales[token + 8 * i];
#pragma unroll
      for (int j = 0; j < kOctets * 2; ++j) {
        const int row = out_col + j / 2 * 8 + j % 2;
        const Total weight_scale = kHasUnits ? scale_in_units(units, row, run.first) : w_scales[row];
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
  const float side_unit = kWeights != Weights::kCodes ? 1.0f : unit_of<kUsesBFloat16<kType>>(p.w.values.dtype);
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

struct GeneralParams {
  Task task;
  /// Only for a grouped product.
  Experts experts;
};

template <bool kIsGrouped, DType kType, class Total = float, Weights kWeights = Weights::kCodes>
__global__ void __launch_bounds__(kWarps * 32) general_product(const __grid_constant__ GeneralParams p) {
  if constexpr (kIsGrouped) {
    for_each_tile(p.experts, p.task.units, [](const Product& product, const Units& units, int column) {
      compute_tile<kType, Total, kWeights>(product, units, 0, column * kTile);
    });
  } else {
    const auto token_tiles = static_cast<uint32_t>(ceil_div(p.task.product.m(), kTile));
    compute_tile<kType, Total, kWeights>(p.task.product, p.task.units,
                                         static_cast<int>(blockIdx.x % token_tiles) * kTile,
                                         static_cast<int>(blockIdx.x / token_tiles) * kTile);
  }
}

template <bool kIsGrouped>
auto kernel_for(const Product& product) {
  using enum DType;
  const DType dtype = product.a.values.dtype;
  if (product.w.values.dtype == kUInt8) return general_product<kIsGrouped, kFloat32, float, Weights::kUnits>;
  if constexpr (kIsGrouped) {
    if (!product.w.is_quantized()) {
      return for_float_type(dtype,
                            [](auto type) { return &general_product<true, type.value, float, Weights::kFloats>; });
    }
  }
  if (product.a.is_quantized())
    return dtype == kInt8 ? general_product<kIsGrouped, kE4M3, double> : general_product<kIsGrouped, kE4M3>;
  return for_float_type(dtype, [](auto type) { return &general_product<kIsGrouped, type.value>; });
}

void launch_task(const Task& task, const Queue& queue) {
  const int64_t tiles = ceil_div(task.product.m(), kTile) * ceil_div(task.product.n(), kTile);
  launch(kernel_for<false>(task.product), {.blocks = tiles, .threads = kWarps * 32}, GeneralParams{task, {}}, queue);
}

}  // namespace

void launch_general(const Product& product, const Queue& queue) { launch_task(Task(product), queue); }

void launch_general(const WeightOnlyProduct& product, const Queue& queue) { launch_task(Task(product), queue); }

void launch_general(const Task& first, const Experts& experts, int64_t blocks, const Queue& queue) {
  launch(kernel_for<true>(first.product), {.blocks = blocks, .threads = kWarps * 32}, GeneralParams{first, experts},
         queue);
}

}  // namespace octad::cuda::sm80

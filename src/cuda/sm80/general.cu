// The product that takes everything: any strides, any block shape, float or quantized activations, any GPU.
//
// A block computes 32 tokens by 32 weight rows. Its 8 warps take every eighth block of 128 terms and add their sums
// in a fixed order at the end, so the bits depend on K alone. The order of terms within a block is free, so each lane
// reads its mma operands straight from global memory as pieces of 8. Codes widen to 16 bits exactly; a float32
// activation is the exact sum of three bfloat16.
#include "cuda/alignment.h"
#include "cuda/piece.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/sm80/general.h"

namespace octad::cuda::sm80 {
namespace {

constexpr int kWarps = 8;
constexpr int kTile = 32;
// Along either side of the tile a lane meets four rows, 8 apart.
constexpr int kOctets = kTile / 8;
constexpr int kTermsPerStep = 4 * kPieceElements;

template <DType kType>
constexpr bool kUsesBFloat16 = kType == DType::kBFloat16 || kType == DType::kFloat32;

template <bool kBFloat16>
__device__ __forceinline__ uint4 widen_codes(const CodePiece& codes) {
  uint32_t words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    words[i] = kBFloat16 ? narrow_pair<DType::kBFloat16>(codes.pair(i).x, codes.pair(i).y)
                         : halves_from_codes(codes.words[i / 2] >> (i % 2 * 16));
  }
  return bit_cast<uint4>(words);
}

// The next 16-bit operand of a piece. A float32 piece keeps what the operand left out.
template <DType kType>
__device__ __forceinline__ uint4 take_operand(Piece<kType>& piece) {
  if constexpr (kType == DType::kE4M3) {
    return widen_codes<false>(piece);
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

using TileSums = float[kOctets / 2][kOctets][4];

// Adds 32 terms, from column `col` of the lane's first token and weight row on.
template <DType kType>
__device__ __forceinline__ void multiply_step(TileSums& sums, const Product& p, int token, int row, int col) {
  constexpr bool kBFloat16 = kUsesBFloat16<kType>;
  const bool w_aligned = has_aligned_rows(p.w.values, CodePiece::kAlignmentBytes);
  const bool a_aligned = has_aligned_rows(p.a.values, Piece<kType>::kAlignmentBytes);
  CodePiece codes[kOctets];
  Piece<kType> tokens[kOctets];
#pragma unroll
  for (int i = 0; i < kOctets; ++i) {
    codes[i] = load_codes(p.w, row + 8 * i, col, w_aligned);
    tokens[i] = Piece<kType>::load(p.a.values, token + 8 * i, col, a_aligned);
  }
  uint4 weights[kOctets];
#pragma unroll
  for (int i = 0; i < kOctets; ++i) weights[i] = widen_codes<kBFloat16>(codes[i]);
#pragma unroll
  for (int part = 0; part < (kType == DType::kFloat32 ? 3 : 1); ++part) {
#pragma unroll
    for (int i = 0; i < kOctets / 2; ++i) {
      const uint4 upper = take_operand(tokens[2 * i]);
      const uint4 lower = take_operand(tokens[2 * i + 1]);
#pragma unroll
      for (int j = 0; j < kOctets; ++j) {
        ptx::mma<kBFloat16>(sums[i][j], {upper.x, upper.y}, {lower.x, lower.y}, {weights[j].x, weights[j].y});
        ptx::mma<kBFloat16>(sums[i][j], {upper.z, upper.w}, {lower.z, lower.w}, {weights[j].z, weights[j].w});
      }
    }
  }
}

__device__ __forceinline__ float scale_or_one(const ScaledMatrix& q, int row, int block) {
  return q.is_quantized() && row < q.values.rows ? *q.scale_at(row, block) : 1.0f;
}

template <DType kType>
__global__ void __launch_bounds__(kWarps * 32) general_product(const __grid_constant__ Product p) {
  __shared__ float4 warp_sums[kWarps][kOctets / 2 * kOctets][32];
  const int warp = static_cast<int>(threadIdx.x / 32);
  const int lane = static_cast<int>(threadIdx.x % 32);
  const auto token_tiles = static_cast<uint32_t>(ceil_div(p.m(), kTile));
  const int token = static_cast<int>(blockIdx.x % token_tiles) * kTile + lane / 4;
  const int first_row = static_cast<int>(blockIdx.x / token_tiles) * kTile;
  const int out_col = first_row + lane % 4 * 2;

  TileSums sums{};
  for (int block = warp; block < p.w.scales.cols; block += kWarps) {
    TileSums block_sums{};
#pragma unroll 1
    for (int col = 0; col < kBlockSize; col += kTermsPerStep) {
      multiply_step<kType>(block_sums, p, token, first_row + lane / 4,
                           block * kBlockSize + col + lane % 4 * kPieceElements);
    }
    float token_scales[kOctets];
#pragma unroll
    for (int i = 0; i < kOctets; ++i) token_scales[i] = scale_or_one(p.a, token + 8 * i, block);
#pragma unroll
    for (int j = 0; j < kOctets * 2; ++j) {
      const float weight_scale = scale_or_one(p.w, out_col + j / 2 * 8 + j % 2, block);
#pragma unroll
      for (int i = 0; i < kOctets; ++i) {
        float& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
        sum = fmaf(block_sums[i / 2][j / 2][i % 2 * 2 + j % 2], token_scales[i] * weight_scale, sum);
      }
    }
  }

  // Each warp finishes one of the tile's 8 quads.
  static_assert(kOctets / 2 * kOctets == kWarps);
#pragma unroll
  for (int quad = 0; quad < kWarps; ++quad) {
    warp_sums[warp][quad][lane] = bit_cast<float4>(sums[quad / kOctets][quad % kOctets]);
  }
  __syncthreads();
  float4 total = warp_sums[0][warp][lane];
#pragma unroll
  for (int other = 1; other < kWarps; ++other) total = add(total, warp_sums[other][warp][lane]);
  const int upper = token + warp / kOctets * 16;
  const int col = out_col + warp % kOctets * 8;
  store_pair(p.out, upper, col, with_bias({total.x, total.y}, p.bias, col));
  store_pair(p.out, upper + 8, col, with_bias({total.z, total.w}, p.bias, col));
}

}  // namespace

void launch_general(const Product& product, const Queue& queue) {
  const DType dtype = product.a.values.dtype;
  const auto kernel = dtype == DType::kE4M3      ? general_product<DType::kE4M3>
                      : dtype == DType::kFloat32 ? general_product<DType::kFloat32>
                      : dtype == DType::kFloat16 ? general_product<DType::kFloat16>
                                                 : general_product<DType::kBFloat16>;
  const int64_t tiles = ceil_div(product.m(), kTile) * ceil_div(product.n(), kTile);
  launch(kernel, {.blocks = tiles, .threads = kWarps * 32}, product, queue);
}

}  // namespace octad::cuda::sm80

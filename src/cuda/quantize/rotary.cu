// Rotary embeddings, in place. A thread turns eight pairs, which are two pieces, in each of a set of heads. The
// sets of a token's key follow those of its query.
#include "cuda/ptx/overlap.cuh"
#include "cuda/quantize/kernels.h"
#include "cuda/quantize/share.cuh"

namespace octad::cuda {
namespace {

// A set of heads shares the cosines and sines, which may well be more bytes than a head.
constexpr int kHeads = 2;

struct RotaryParams {
  Tiling tiling;
  uint32_t query_sets;
  bool is_aligned;
  Rotation rotation;
};

// One piece has the first elements of the pairs and the other the second, or each has four pairs of neighbours.
template <bool kPairsNeighbours, DType kType>
__device__ __forceinline__ void turn(Piece<kType>& first, Piece<kType>& second, const FloatPiece& cos,
                                     const FloatPiece& sin) {
  const Piece<kType> pieces[] = {first, second};
  const auto at = [&](int index) { return element(pieces[index / kPieceElements], index % kPieceElements); };
  const auto turned = [&](int index) {
    constexpr int kDistance = kPairsNeighbours ? 1 : kPieceElements;
    const int pair = kPairsNeighbours ? index / 2 : index % kPieceElements;
    const float own = __fmul_rn(at(index), element(cos, pair));
    const float other = __fmul_rn(at(index ^ kDistance), element(sin, pair));
    return (index & kDistance) == 0 ? own - other : own + other;
  };
  first = make_piece<kType>(turned);
  second = make_piece<kType>([&](int i) { return turned(kPieceElements + i); });
}

template <DType kType>
__global__ void rotate(const __grid_constant__ RotaryParams p) {
  ptx::allow_next_kernel();
  const Rotation& rotation = p.rotation;
  const auto [token, set, piece] = p.tiling.cell(blockIdx.x, threadIdx.x);
  const auto pairs = static_cast<uint32_t>(rotation.table.cols / 2);
  const uint32_t pair = piece * kPieceElements;
  const bool is_key = set >= p.query_sets;
  const Stack& heads = is_key ? rotation.key : rotation.query;
  const uint32_t row = (is_key ? set - p.query_sets : set) * kHeads;
  const auto rows = static_cast<uint32_t>(heads.rows);
  ptx::wait_for_previous_kernel();
  if (row >= rows || pair >= pairs) return;

  // With halves, the first piece must end where the second half starts.
  const bool neighbours = rotation.pairs_neighbours;
  const Share first{token, row, neighbours ? 2 * pair : pair, rows, neighbours ? 2 * pairs : pairs, 1, 0, p.is_aligned};
  const Share second{token, row,         first.col + (neighbours ? kPieceElements : pairs), rows, 2 * pairs, 1,
                     0,     p.is_aligned};
  const int64_t position = rotation.table_row(token);
  Piece<kType> firsts[kHeads];
  Piece<kType> seconds[kHeads];
  first.load(firsts, heads);
  second.load(seconds, heads);

  FloatPiece cos = make_piece<DType::kFloat32>([](int) { return float_from_bits(kFloatNanBits); });
  FloatPiece sin = cos;
  if (position >= 0) {
    cos = gather_floats(rotation.table, position, pair, static_cast<int>(pairs - pair));
    sin = gather_floats(rotation.table, position, pairs + pair, static_cast<int>(pairs - pair));
  }
#pragma unroll
  for (int i = 0; i < kHeads; ++i) {
    neighbours ? turn<true>(firsts[i], seconds[i], cos, sin) : turn<false>(firsts[i], seconds[i], cos, sin);
  }
  first.store(firsts, heads);
  second.store(seconds, heads);
}

}  // namespace

void launch_rotary(const Rotation& rotation, const Queue& queue) {
  const int64_t pairs = rotation.table.cols / 2;
  const auto query_sets = static_cast<uint32_t>(ceil_div(rotation.query.rows, kHeads));
  const Tiling tiling(rotation.query.batches, query_sets + ceil_div(rotation.key.rows, kHeads),
                      ceil_div(pairs, kPieceElements));
  const bool is_aligned =
      pairs % kPieceElements == 0 && has_aligned_pieces(rotation.query) && has_aligned_pieces(rotation.key);
  launch(for_float_type(rotation.query.dtype, [](auto type) { return &rotate<type.value>; }),
         {.blocks = tiling.blocks(), .threads = tiling.threads(), .starts_early = true},
         RotaryParams{tiling, query_sets, is_aligned, rotation}, queue);
}

}  // namespace octad::cuda

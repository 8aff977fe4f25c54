// Brings the activations of a grouped product into the form that its kernel loads.
#include "cuda/experts/kernels.h"

namespace octad::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kMostBlocks = 4096;

struct ArrangeParams {
  BundleOrder order;
  ExpertWeights w;
  Matrix from;
  Matrix to;
};

// A thread takes one column of a bundle.
template <class Bits>
__global__ void __launch_bounds__(kThreads) arrange(const __grid_constant__ ArrangeParams p) {
  const uint32_t bundles = p.order.count_bundles();
  for (uint32_t unit = blockIdx.x;; unit += gridDim.x) {
    const auto [bundle, column] = p.order.find(unit, bundles);
    if (bundle.rows == 0) return;
    const int64_t col = int64_t{column} * kThreads + threadIdx.x;
    if (col >= p.to.row_stride) continue;
    const int64_t source = col >= p.to.cols ? -1 : p.w.is_weight_only ? p.w.order_of(bundle.expert).source(col) : col;
    const Bits* __restrict__ from = p.from.at<Bits>(bundle.first_row, source < 0 ? 0 : source);
    Bits* __restrict__ to = p.to.at<Bits>(bundle.first_row, col);
#pragma unroll 8
    for (int row = 0; row < bundle.rows; ++row) {
      to[row * p.to.row_stride] = source < 0 ? 0 : from[row * p.from.row_stride];
    }
  }
}

}  // namespace

void launch_arrange(const GroupedProduct& product, const Bundles& bundles, const Matrix& to, const Queue& queue) {
  const int64_t columns = ceil_div(to.row_stride, kThreads);
  const int bytes = to.element_bytes();
  launch(bytes == 1   ? arrange<uint8_t>
         : bytes == 2 ? arrange<uint16_t>
                      : arrange<uint32_t>,
         {.blocks = std::min<int64_t>(bundles.capacity * columns, kMostBlocks), .threads = kThreads},
         ArrangeParams{{bundles, columns, 0}, product.w, product.a.values, to}, queue);
}

}  // namespace octad::cuda

// Brings activations with any strides into rows that the tiled kernel can copy in chunks.
#include "cuda/sm80/params.h"

namespace octad::cuda::sm80 {
namespace {

constexpr int kThreads = 256;

struct Copy {
  Matrix from;
  Matrix to;
};

// A block takes a row.
template <class Bits>
__global__ void __launch_bounds__(kThreads) pad_rows(const __grid_constant__ Copy p) {
#pragma unroll 4
  for (int64_t col = threadIdx.x; col < p.to.cols; col += kThreads) {
    *p.to.at<Bits>(blockIdx.x, col) = col < p.from.cols ? __ldg(p.from.at<Bits>(blockIdx.x, col)) : 0;
  }
}

}  // namespace

void launch_pad_rows(const Matrix& from, const Matrix& to, const Queue& queue) {
  launch(from.holds_floats() ? pad_rows<uint16_t> : pad_rows<uint8_t>, {.blocks = from.rows, .threads = kThreads},
         Copy{from, to}, queue);
}

}  // namespace octad::cuda::sm80

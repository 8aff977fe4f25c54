#include "cuda/sm80/matmul.h"

#include "cuda/sm80/general.h"

namespace octad::cuda::sm80 {

size_t workspace_bytes(const Product&, const DeviceProperties&, bool) { return 0; }

void matmul(const Product& product, const DeviceProperties&, const Context&, const Queue& queue) {
  launch_general(product, queue);
}

std::string explain(const Product&, const DeviceProperties&, bool) {
  return "sm80 general: 32x32 tiles, because it takes every product";
}

}  // namespace octad::cuda::sm80

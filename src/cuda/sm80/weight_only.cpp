#include "cuda/sm80/matmul.h"
#include "octad/error.h"

namespace octad::cuda::sm80 {

// TODO: all three.
size_t workspace_bytes(const WeightOnlyProduct&, const DeviceProperties&, bool) { return 0; }
void matmul(const WeightOnlyProduct&, const DeviceProperties&, const Context&, const Queue&) {
  throw DeviceError("TODO");
}
std::string explain(const WeightOnlyProduct&, const DeviceProperties&, bool) { return "TODO"; }

}  // namespace octad::cuda::sm80

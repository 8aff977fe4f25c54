#include "cpu/avx2/subnormal_decoder.h"
#include "cpu/avx2/vector.h"
#include "cpu/kernels/table.h"
#include "cpu/x86/interleave.h"

namespace octad::cpu::avx2 {
namespace {

// A panel is two vectors wide. Two FMA units with a latency of four cycles need at least eight sums in flight.
struct Tiling {
  static constexpr int kStreamingPanels[] = {4, 2, 2, 1, 1, 1};
  static constexpr int kBlockedPanels = 1;
  static constexpr int kBlockedTokens = 6;
  static constexpr int kDotTokens = 3;
};

}  // namespace

constinit const Kernels kKernels = []() consteval {
  Kernels table = kernels::make_table<Vector, Tiling>(&kRowKernels, x86::interleave<Vector>, &kIntegers, &kLevels);
  table.multipliers.e4m3.subnormal = kernels::multiply<SubnormalDecoder<Tiling::kStreamingPanels[0]>, 1>;
  table.multipliers.fnuz.subnormal = table.multipliers.e4m3.subnormal;
  return table;
}
();

}  // namespace octad::cpu::avx2

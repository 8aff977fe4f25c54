#include "cpu/avx512/vector.h"
#include "cpu/kernels/table.h"
#include "cpu/x86/interleave.h"

namespace octad::cpu::avx512 {
namespace {

// A panel is one vector wide. Decoding takes the same two ports as the FMAs, so streaming pays for as many tokens as
// the registers hold. The blocked tile has 24 sums, and its decoded weights take half of a 32 KiB L1.
struct Tiling {
  static constexpr int kStreamingPanels[] = {4, 4, 4, 4, 2, 2, 2, 2, 2, 2, 2, 2};
  static constexpr int kBlockedPanels = 2;
  static constexpr int kBlockedTokens = 12;
  static constexpr int kDotTokens = 5;
};

}  // namespace

constinit const Kernels kKernels = kernels::make_table<Vector, Tiling>(&kRowKernels, x86::interleave<Vector>);

}  // namespace octad::cpu::avx512

#include "cpu/kernels/table.h"
#include "cpu/neon/vector.h"

namespace octad::cpu::neon {
namespace {

// A panel is four vectors wide. Four FMA units with a latency of four cycles need sixteen sums in flight, and the
// registers hold 24 beside a column of weights.
struct Tiling {
  static constexpr int kStreamingPanels[] = {4, 2, 2, 1, 1, 1};
  static constexpr int kBlockedPanels = 1;
  static constexpr int kBlockedTokens = 6;
  static constexpr int kDotTokens = 5;
};

// Three perfect shuffles transpose 8 by 8 words.
OCTAD_INLINE void transpose_words(uint16x8_t (&words)[8]) {
  OCTAD_UNROLL
  for (int round = 0; round < 3; ++round) {
    uint16x8_t zipped[8];
    OCTAD_UNROLL
    for (int i = 0; i < 4; ++i) {
      zipped[2 * i] = vzip1q_u16(words[i], words[i + 4]);
      zipped[2 * i + 1] = vzip2q_u16(words[i], words[i + 4]);
    }
    OCTAD_UNROLL
    for (int i = 0; i < 8; ++i) words[i] = zipped[i];
  }
}

bool interleave(const uint8_t* rows, int64_t row_stride, int cols, uint8_t* panel) {
  uint8x16_t largest = vdupq_n_u8(0);
  for (int first = 0; first < kPanelRows; first += 8) {
    for (int col = 0; col < cols; col += 16) {
      uint16x8_t words[8];
      OCTAD_UNROLL
      for (int row = 0; row < 8; ++row) {
        const uint8x16_t codes = vld1q_u8(rows + (first + row) * row_stride + col);
        largest = vmaxq_u8(largest, vaddq_u8(codes, codes));  // Doubling drops the sign.
        words[row] = vreinterpretq_u16_u8(codes);
      }
      transpose_words(words);
      OCTAD_UNROLL
      for (int pair = 0; pair < 8; ++pair) {
        vst1q_u8(panel + (col + 2 * pair) * kPanelRows + 2 * first, vreinterpretq_u8_u16(words[pair]));
      }
    }
  }
  return vmaxvq_u8(largest) == 2 * kE4M3Nan;
}

}  // namespace

constinit const Kernels kKernels =
    kernels::make_table<Vector, Tiling>(&kRowKernels, interleave, &kIntegers, &kLevels, &kIntegerDots);

}  // namespace octad::cpu::neon

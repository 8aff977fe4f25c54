#include "cpu/avx512_model/tiles.h"

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "formats/minifloat.h"

namespace octad::test {
namespace {

// The limits of palette 1.
constexpr int kTiles = 8;
constexpr int kMostRows = 16;
constexpr int kMostRowBytes = 64;
constexpr int kMostWords = kMostRowBytes / 4;

struct Register {
  int rows;
  int row_bytes;
  uint32_t words[kMostRows][kMostWords];
};

// Without a configuration, none has rows.
thread_local Register registers[kTiles];

void require(bool holds, const char* exception) {
  if (holds) return;
  fprintf(stderr, "AMX model: %s\n", exception);
  abort();
}

Register& in_use(int tile) {
  require(TileModel::is_permitted, "#NM, the process has no permission");
  require(tile >= 0 && tile < kTiles && registers[tile].rows != 0, "#UD, the register is not configured");
  require(registers[tile].row_bytes % 4 == 0, "#UD, a row is not whole words");
  return registers[tile];
}

float flushed(float value) { return std::abs(value) < 0x1p-126f ? std::copysign(0.0f, value) : value; }

float half_of(uint32_t word, int half) { return flushed(bfloat16_to_float(static_cast<uint16_t>(word >> 16 * half))); }

// TDPBF16PS sums the even and the odd terms apart, each from zero, and only then adds to the destination.
void add_bfloat16_row(uint32_t* sums, const uint32_t* a, const Register& w) {
  float parts[2][kMostWords] = {};
  for (int k = 0; k < w.rows; ++k) {
    for (int half = 0; half < 2; ++half) {
      for (int n = 0; n < kMostWords; ++n) {
        parts[half][n] = flushed(std::fma(half_of(a[k], half), half_of(w.words[k][n], half), parts[half][n]));
      }
    }
  }
  for (int n = 0; n < w.row_bytes / 4; ++n) {
    sums[n] = float_bits(flushed(flushed(float_from_bits(sums[n])) + flushed(parts[0][n] + parts[1][n])));
  }
}

// TDPBSSD: both sides are signed, and the sums wrap around.
void add_int8_row(uint32_t* sums, const uint32_t* a, const Register& w) {
  for (int k = 0; k < w.rows; ++k) {
    for (int shift = 0; shift < 32; shift += 8) {
      for (int n = 0; n < w.row_bytes / 4; ++n) {
        sums[n] += static_cast<int8_t>(a[k] >> shift) * static_cast<int8_t>(w.words[k][n] >> shift);
      }
    }
  }
}

}  // namespace

// By the manual's byte offsets, so that this also checks the library's struct.
void TileModel::configure(const void* bytes) {
  const auto* config = static_cast<const uint8_t*>(bytes);
  release();
  require(config[0] <= 1, "#GP, no such palette");
  if (config[0] == 0) return;
  require(config[1] == 0, "a start row is for resuming after a fault, which is not modelled");
  for (int i = 2; i < 16; ++i) require(config[i] == 0, "#GP, a reserved byte is set");
  for (int tile = 0; tile < 16; ++tile) {
    const int row_bytes = config[16 + 2 * tile] | config[17 + 2 * tile] << 8;
    const int rows = config[48 + tile];
    require(rows <= kMostRows && row_bytes <= kMostRowBytes, "#GP, a register is too large");
    require((rows == 0) == (row_bytes == 0), "#GP, a register has only one extent");
    require(tile < kTiles || rows == 0, "#GP, no such register");
    if (tile < kTiles) registers[tile] = {rows, row_bytes, {}};
  }
}

void TileModel::release() { memset(registers, 0, sizeof registers); }

void TileModel::zero(int tile) { memset(in_use(tile).words, 0, sizeof(Register::words)); }

void TileModel::load(int tile, const void* from, int64_t stride_bytes) {
  zero(tile);
  Register& to = in_use(tile);
  for (int row = 0; row < to.rows; ++row) {
    memcpy(to.words[row], static_cast<const char*>(from) + row * stride_bytes, to.row_bytes);
  }
}

void TileModel::store(int tile, void* to, int64_t stride_bytes) {
  const Register& from = in_use(tile);
  for (int row = 0; row < from.rows; ++row) {
    memcpy(static_cast<char*>(to) + row * stride_bytes, from.words[row], from.row_bytes);
  }
}

void TileModel::multiply(DType operand, int sums, int a, int w) {
  require(sums != a && sums != w && a != w, "#UD, a register is named twice");
  Register& to = in_use(sums);
  const Register& left = in_use(a);
  const Register& right = in_use(w);
  require(to.rows == left.rows && to.row_bytes == right.row_bytes && left.row_bytes / 4 == right.rows,
          "#UD, the shapes do not match");
  for (int row = 0; row < to.rows; ++row) {
    (operand == DType::kInt8 ? add_int8_row : add_bfloat16_row)(to.words[row], left.words[row], right);
  }
}

}  // namespace octad::test

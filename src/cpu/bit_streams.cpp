// The drivers of `pack_bits` and `unpack_bits`.
//
// A patch is copied to rows that fill whole words. They then make one stream, whatever the operands' strides.
#include <cstring>

#include "cpu/backend.h"
#include "cpu/patches.h"
#include "cpu/row_kernels.h"

namespace octad::cpu {
namespace {

constexpr double kCyclesPerCode = 0.5;

// So many codes fill whole words at any width.
constexpr int kRunCodes = 32;
constexpr int kMostCodes = kMaxPatchBlocks * kRunCodes;

class Packer {
 public:
  Packer(Isa isa, const BitStreams& streams) : kernels_(row_kernels_of(isa)), streams_(streams) {}

  void pack(const Window& patch) {
    begin(patch);
    // The fields of these codes are 0.
    if (patch.cols != codes_.row_stride) memset(code_buffer_, -streams_.fields.offset, count());
    copy(patch.in(streams_.codes), codes_);
    kernels_.pack_fields(streams_.fields, code_buffer_, count(), word_buffer_);
    copy(words_, words_of(patch));
  }

  void unpack(const Window& patch) {
    begin(patch);
    copy(words_of(patch), words_);
    kernels_.unpack_fields(streams_.fields, word_buffer_, count(), code_buffer_);
    copy(codes_, patch.in(streams_.codes));
  }

 private:
  [[nodiscard]] int64_t count_words(int64_t codes) const {
    return ceil_div(codes * streams_.fields.bits, streams_.word_bits());
  }

  [[nodiscard]] Matrix words_of(const Window& patch) const {
    return window(streams_.words[patch.batch], patch.row, count_words(patch.col), patch.rows, count_words(patch.cols));
  }

  [[nodiscard]] int64_t count() const { return round_up(codes_.rows * codes_.row_stride, kCacheLineBytes); }

  void begin(const Window& patch) {
    const int64_t padded = round_up(patch.cols, kRunCodes);
    codes_ = {code_buffer_, streams_.codes.dtype, patch.rows, patch.cols, padded};
    words_ = {word_buffer_, streams_.words.dtype, patch.rows, count_words(patch.cols), count_words(padded)};
  }

  const RowKernels& kernels_;
  const BitStreams& streams_;
  Matrix codes_;
  Matrix words_;
  alignas(kCacheLineBytes) uint8_t code_buffer_[kMostCodes];
  alignas(kCacheLineBytes) uint8_t word_buffer_[kMostCodes + kCacheLineBytes];
};

void for_each_patch(Isa isa, const BitStreams& streams, void (Packer::*step)(const Window&)) {
  const Patches patches({.batches = streams.codes.batches,
                         .rows = streams.codes.rows,
                         .cols = streams.codes.cols,
                         .block_cols = kRunCodes,
                         .is_staged = streams.codes.col_stride != 1 || streams.words.col_stride != 1});
  patches.share_out(
      kCyclesPerCode, [&] { return Packer(isa, streams); },
      [&](Packer& packer, const Window& patch) { (packer.*step)(patch); });
}

}  // namespace

void pack_bits(Isa isa, const BitStreams& streams) { for_each_patch(isa, streams, &Packer::pack); }
void unpack_bits(Isa isa, const BitStreams& streams) { for_each_patch(isa, streams, &Packer::unpack); }

}  // namespace octad::cpu

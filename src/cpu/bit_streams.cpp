// The drivers of `pack_bits` and `unpack_bits`.
//
// Codes are the larger side, so they are walked in long runs, in whichever direction they lie. A tile's words gather in
// a buffer that lies the same way, and only they are ever transposed.
#include <algorithm>
#include <cstring>

#include "cpu/backend.h"
#include "cpu/patches.h"
#include "cpu/row_kernels.h"

namespace octad::cpu {
namespace {

constexpr double kCyclesPerCode = 0.5;

// Shorter runs are no streams to the processor, and took twice the time.
constexpr int64_t kRunCodes = 1024;
constexpr int64_t kRunsAhead = 2;
// How far a tile reaches across its runs, where its words are transposed.
constexpr int64_t kTileBytesAcross = 128;
// A cache line follows each run of words. Micro-kernels may touch it, and it spreads the runs over the cache's sets.
constexpr int64_t kWordBufferBytes = (kTileBytesAcross + sizeof(uint32_t)) * (kRunCodes + kCacheLineBytes);

// Whether neighbours in memory belong to different streams. A lane of a vector then takes a row.
bool runs_down(const BitStreams& streams) {
  const Stack& codes = streams.codes;
  return codes.row_stride == 1 && codes.col_stride != 1 && streams.words.dtype == DType::kInt32;
}

// Its columns fill whole words at any width.
Window largest_tile(const BitStreams& streams) {
  if (runs_down(streams)) return {.rows = kRunCodes, .cols = kTileBytesAcross / streams.fields.bits / 4 * 32};
  if (streams.codes.col_stride != 1 || streams.words.col_stride != 1)
    return {.rows = kTileBytesAcross, .cols = kRunCodes};
  const int64_t cols = std::min(round_up(streams.codes.cols, kCacheLineBytes), kPatchElements);
  return {.rows = kPatchElements / cols, .cols = cols};
}

class Packer {
 public:
  Packer(Isa isa, const BitStreams& streams)
      : kernels_(row_kernels_of(isa)), streams_(streams), fields_(streams.fields) {}

  void pack(const Window& tile) {
    begin(tile);
    runs_down(streams_) ? pack_down() : pack_along();
    copy(buffered_, words_);
  }

  void unpack(const Window& tile) {
    begin(tile);
    copy(words_, buffered_);
    runs_down(streams_) ? for_each_field(kernels_.extract_field) : unpack_along();
  }

 private:
  [[nodiscard]] int64_t count_words(int64_t codes) const {
    return ceil_div(codes * fields_.bits, streams_.word_bits());
  }

  void begin(const Window& tile) {
    codes_ = tile.in(streams_.codes);
    words_ = window(streams_.words[tile.batch], tile.row, count_words(tile.col), tile.rows, count_words(tile.cols));
    padded_cols_ = round_up(codes_.cols, kCacheLineBytes);
    const int64_t spare = kCacheLineBytes / words_.element_bytes();
    buffered_ = {word_buffer_, words_.dtype, words_.rows, words_.cols, count_words(padded_cols_) + spare};
    if (!runs_down(streams_)) return;
    buffered_.row_stride = 1;
    buffered_.col_stride = round_up(words_.rows, spare) + spare;
  }

  // Calls `body(codes, staged, first_row)` for as many rows at a time as can be staged.
  template <class Body>
  void for_each_band(const Body& body) {
    const int64_t rows = codes_.col_stride == 1 ? 1 : kStagedElements / padded_cols_;
    for (int64_t row = 0; row < codes_.rows; row += rows) {
      if (codes_.col_stride == 1) prefetch_rows(codes_, row + kRunsAhead, 1);
      const Matrix codes = window(codes_, row, 0, rows, codes_.cols);
      body(codes, Matrix{code_buffer_, codes.dtype, codes.rows, codes.cols, padded_cols_}, row);
    }
  }

  uint8_t* stream(int64_t row) { return static_cast<uint8_t*>(address(buffered_, row, 0)); }

  void pack_along() {
    for_each_band([&](const Matrix& codes, const Matrix& staged, int64_t first_row) {
      copy(codes, staged);
      for (int64_t row = 0; row < staged.rows; ++row) {
        // The fields of these codes are 0.
        memset(staged.at<uint8_t>(row, staged.cols), -fields_.offset, padded_cols_ - staged.cols);
        kernels_.pack_fields(fields_, staged.at<uint8_t>(row, 0), padded_cols_, stream(first_row + row));
      }
    });
  }

  void unpack_along() {
    for_each_band([&](const Matrix& codes, const Matrix& staged, int64_t first_row) {
      for (int64_t row = 0; row < staged.rows; ++row) {
        kernels_.unpack_fields(fields_, stream(first_row + row), padded_cols_, staged.at<uint8_t>(row, 0));
      }
      copy(staged, codes);
    });
  }

  void for_each_field(void (*kernel)(BitFields, const FieldRun&)) {
    for (int64_t col = 0; col < codes_.cols; ++col) {
      prefetch_rows(transposed(codes_), col + kRunsAhead, 1);
      const int64_t bit = fields_.field_of(col) * fields_.bits;
      auto* words = buffered_.at<uint32_t>(0, bit / 32);
      kernel(fields_, {codes_.at<uint8_t>(0, col), words, words + buffered_.col_stride, static_cast<int>(bit % 32),
                       codes_.rows});
    }
  }

  void pack_down() {
    std::fill_n(word_buffer_, buffered_.cols * buffered_.col_stride, 0 - fields_.word_deficit);
    for_each_field(kernels_.insert_field);
  }

  const RowKernels& kernels_;
  const BitStreams& streams_;
  BitFields fields_;
  Matrix codes_;
  Matrix words_;
  Matrix buffered_;
  int64_t padded_cols_ = 0;
  alignas(kCacheLineBytes) uint8_t code_buffer_[kStagedElements];
  alignas(kCacheLineBytes) uint32_t word_buffer_[kWordBufferBytes / sizeof(uint32_t)];
};

void for_each_tile(Isa isa, const BitStreams& streams, void (Packer::*step)(const Window&)) {
  const Stack& codes = streams.codes;
  const Window tile = largest_tile(streams);
  const int64_t down = ceil_div(codes.rows, tile.rows);
  const int64_t across = ceil_div(codes.cols, tile.cols);
  const int threads = threads_for(kCyclesPerCode * static_cast<double>(codes.batches * codes.rows * codes.cols));
  parallel_for(codes.batches * down * across, threads, [&](int64_t begin, int64_t end) {
    Packer packer(isa, streams);
    for (int64_t i = begin; i < end; ++i) {
      (packer.*step)({i / across / down, i / across % down * tile.rows, i % across * tile.cols, tile.rows, tile.cols});
    }
  });
}

}  // namespace

void pack_bits(Isa isa, const BitStreams& streams) { for_each_tile(isa, streams, &Packer::pack); }
void unpack_bits(Isa isa, const BitStreams& streams) { for_each_tile(isa, streams, &Packer::unpack); }

}  // namespace octad::cpu

// The fastest that the CPU's cores can read memory: the limit for a product with one token.
#include <omp.h>

#include <cstdint>

namespace {

// Two of these make a cache line. A wider one would not stay in a register under AVX2.
using Half = uint64_t __attribute__((vector_size(32), aligned(1)));

struct Line {
  Half halves[2];
};

// A thread reads its share as several interleaved streams, since one does not keep the memory busy.
template <int kStreams>
inline __attribute__((always_inline)) uint64_t read_streams(const Line* lines, int64_t count, int lines_ahead) {
  const int64_t length = count / kStreams;
  Half sum{};
  for (int64_t i = 0; i < length; ++i) {
#pragma GCC unroll 8
    for (int stream = 0; stream < kStreams; ++stream) {
      const Line* line = lines + stream * length + i;
      if (lines_ahead > 0) __builtin_prefetch(line + lines_ahead);
      sum ^= line->halves[0] ^ line->halves[1];
    }
  }
  return sum[0] ^ sum[1] ^ sum[2] ^ sum[3];
}

#ifdef __x86_64__
__attribute__((target_clones("avx2", "default")))
#endif
uint64_t
read_share(const Line* lines, int64_t count, int streams, int lines_ahead) {
  if (streams == 8) return read_streams<8>(lines, count, lines_ahead);
  return streams == 4 ? read_streams<4>(lines, count, lines_ahead) : read_streams<1>(lines, count, lines_ahead);
}

}  // namespace

extern "C" __attribute__((visibility("default"))) uint64_t read_bytes(const void* data, int64_t bytes, int streams,
                                                                      int prefetch_bytes) {
  uint64_t folded = 0;
#pragma omp parallel reduction(^ : folded)
  {
    const int64_t count = bytes / 64 / omp_get_num_threads();
    folded =
        read_share(static_cast<const Line*>(data) + omp_get_thread_num() * count, count, streams, prefetch_bytes / 64);
  }
  return folded;
}

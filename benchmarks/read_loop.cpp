// The fastest that the CPU's cores can read memory: the limit for a product with one token.
#include <omp.h>

#include <cstdint>

namespace {

using Line = uint64_t __attribute__((vector_size(64), aligned(1)));

// A thread reads its share as several interleaved streams, since one does not keep the memory busy.
#ifdef __x86_64__
__attribute__((target_clones("avx512f", "avx2", "default")))
#endif
uint64_t
read_share(const Line* lines, int64_t count, int streams, int lines_ahead) {
  const int64_t length = count / streams;
  Line sum{};
  for (int64_t i = 0; i < length; ++i) {
    for (int stream = 0; stream < streams; ++stream) {
      const Line* line = lines + stream * length + i;
      if (lines_ahead > 0) __builtin_prefetch(line + lines_ahead);
      sum ^= *line;
    }
  }
  uint64_t folded = 0;
  for (int word = 0; word < 8; ++word) folded ^= sum[word];
  return folded;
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

#include "cpu/backend.h"
#include "cpu/source.h"

namespace octad::cpu {

void rms_norm(Isa isa, const Source& source, const Stack& out) {
  const Patches patches({.batches = out.batches,
                         .rows = out.rows,
                         .cols = out.cols,
                         .is_staged = is_staged(source) || out.col_stride != 1,
                         .keeps_rows_whole = true});
  patches.share_out(
      producer_cycles_per_element(source), [&] { return SourceReader(row_kernels_of(isa), source); },
      [&](SourceReader& reader, const Window& patch) {
        reader.begin(patch);
        patches.for_each_tile(patch, reader.tile_elements(),
                              [&](const Window& tile) { reader.write(tile, tile.in(out)); });
      });
}

}  // namespace octad::cpu

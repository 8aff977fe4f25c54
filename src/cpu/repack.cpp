// Packs and unpacks weight-only layers (formats/cpu_groups.h), a panel at a time.
#include <algorithm>
#include <cstring>

#include "cpu/backend.h"
#include "cpu/parallel.h"
#include "formats/cpu_groups.h"

namespace octad::cpu {
namespace {

using cpu_groups::kColMultiple;
using cpu_groups::kPanelRows;
using cpu_groups::Layout;
using cpu_groups::RowMask;

constexpr double kCyclesPerCode = 0.5;

// Eight codes of a row, a byte each, move at once.
using Octet = uint64_t;
static_assert(sizeof(Octet) == kColMultiple);
constexpr Octet kEachByte = 0x0101010101010101;

// Exchanges the bits under `mask` with those `shift` places above them.
constexpr Octet swap_bits(Octet bits, Octet mask, int shift) {
  const Octet difference = (bits ^ bits >> shift) & mask;
  return bits ^ difference ^ difference << shift;
}

// Bytes 0 1 2 3 of each word become 0 2 1 3, and the other way round.
constexpr Octet swap_middle_bytes(Octet codes) { return swap_bits(codes, 0x0000ff000000ff00, 8); }

// A row has its eight columns in pieces of this type, each followed by those of the other rows.
template <class Piece, int kPieces, bool kPacks>
void move_pieces(Octet& bits, uint8_t* lines, int row) {
  for (int i = 0; i < kPieces; ++i) {
    uint8_t* place = lines + (i * kPanelRows + row) * sizeof(Piece);
    auto piece = static_cast<Piece>(bits >> i * 8 * sizeof(Piece));
    if constexpr (kPacks) {
      memcpy(place, &piece, sizeof piece);
    } else {
      memcpy(&piece, place, sizeof piece);
      bits |= Octet{piece} << i * 8 * sizeof(Piece);
    }
  }
}

template <Coding kCoding>
void store_octet(Octet codes, uint8_t* lines, int row) {
  if constexpr (kCoding == Coding::kE4M3) {
    move_pieces<uint16_t, 4, true>(codes, lines, row);
  } else if constexpr (kCoding == Coding::kUInt8) {
    codes = swap_middle_bytes(codes);
    move_pieces<uint32_t, 2, true>(codes, lines, row);
  } else {
    codes &= 0x0f * kEachByte;
    codes = (codes | codes >> 12) & 0x0000ffff0000ffff;
    codes = swap_middle_bytes(codes | codes >> 16);
    move_pieces<uint32_t, 1, true>(codes, lines, row);
  }
}

template <Coding kCoding>
Octet load_octet(uint8_t* lines, int row) {
  Octet codes = 0;
  if constexpr (kCoding == Coding::kE4M3) {
    move_pieces<uint16_t, 4, false>(codes, lines, row);
    return codes;
  }
  move_pieces<uint32_t, bits_of(kCoding) / 4, false>(codes, lines, row);
  codes = swap_middle_bytes(codes);
  if constexpr (kCoding == Coding::kUInt8) return codes;
  codes = (codes | codes << 16) & 0x0000ffff0000ffff;
  return (codes | codes << 12) & 0x0f * kEachByte;
}

// The first columns of a row, which are neighbours in both forms.
int64_t contiguous_cols(const Repacking& r, int64_t row) {
  const bool is_contiguous = row < r.packed.rows && r.order.is_identity() && r.plain.codes.col_stride == 1;
  return is_contiguous ? r.order.source_cols / kColMultiple * kColMultiple : 0;
}

// Returns whether a code is E4M3's NaN. Within a code's bits, adding the bias flips the highest one.
template <Coding kCoding>
bool pack_row(const Repacking& r, int64_t row, int64_t col, int64_t end, uint8_t* panel) {
  Octet carries = 0;
  const auto store = [&](Octet codes) {
    store_octet<kCoding>(codes, panel + col * (kPanelRows * bits_of(kCoding) / 8), row & (kPanelRows - 1));
    if constexpr (kCoding == Coding::kE4M3) carries |= (codes & kE4M3Nan * kEachByte) + kEachByte;
  };
  if (const int64_t fast_end = std::min(end, contiguous_cols(r, row)); col < fast_end) {
    const Octet bias = r.bias() * kEachByte;
    for (const uint8_t* plain = r.plain.codes.at<uint8_t>(row, 0); col < fast_end; col += kColMultiple) {
      Octet codes;
      memcpy(&codes, plain + col, sizeof codes);
      store(codes ^ bias);
    }
  }
  for (; col < end; col += kColMultiple) {
    Octet codes = 0;
    for (int i = 0; i < kColMultiple; ++i) codes |= Octet{r.packed_code(row, col + i)} << 8 * i;
    store(codes);
  }
  return (carries & 0x80 * kEachByte) != 0;
}

template <Coding kCoding>
bool unpack_row(const Repacking& r, int64_t row, int64_t col, int64_t end, uint8_t* panel) {
  const auto load = [&] {
    return load_octet<kCoding>(panel + col * (kPanelRows * bits_of(kCoding) / 8), row & (kPanelRows - 1));
  };
  if (const int64_t fast_end = std::min(end, contiguous_cols(r, row)); col < fast_end) {
    // No byte carries into the next: a sum of 4 bits stays below 256, and 8 bits only get their highest one flipped.
    const Octet addend = bits_of(kCoding) == 4 && r.bias() != 0 ? (128 - r.bias()) * kEachByte : 0;
    const Octet flip = r.bias() != 0 ? 128 * kEachByte : 0;
    for (auto* plain = r.plain.codes.at<uint8_t>(row, 0); col < fast_end; col += kColMultiple) {
      const Octet codes = (load() + addend) ^ flip;
      memcpy(plain + col, &codes, sizeof codes);
    }
  }
  for (; col < end; col += kColMultiple) {
    const Octet codes = load();
    for (int i = 0; i < kColMultiple; ++i) r.unpack_code(row, col + i, codes >> 8 * i & 0xff);
  }
  return false;
}

template <Coding kCoding, bool kPacks>
RowMask move_codes(const Repacking& r, const Layout& layout, int64_t panel) {
  // So many columns of a panel stay in L1 while its rows pass.
  constexpr int kCols = 1024;
  constexpr auto kMoveRow = kPacks ? pack_row<kCoding> : unpack_row<kCoding>;
  RowMask nan_rows = 0;
  for (int64_t col = 0; col < layout.padded_cols; col += kCols) {
    const int64_t end = std::min(col + kCols, layout.padded_cols);
    for (int row = 0; row < kPanelRows; ++row) {
      if (kMoveRow(r, panel * kPanelRows + row, col, end, layout.codes(panel))) nan_rows |= 1 << row;
    }
  }
  return nan_rows;
}

template <class T, bool kPacks>
void move_one(T& plain, T& packed) {
  (kPacks ? packed : plain) = kPacks ? plain : packed;
}

// A panel's rows that have a scale to move, and their rows of blocks. Of those that share one, the first unpacks it.
struct ScaledRows {
  ScaledRows(const Repacking& r, int64_t panel, bool packs) {
    for (int64_t row = panel * kPanelRows; row < std::min((panel + 1) * kPanelRows, r.packed.rows); ++row) {
      if (!packs && row != 0 && r.plain.block_row(row) == r.plain.block_row(row - 1)) continue;
      if (r.packed.shares_scales && count != 0) break;
      in_panel[count] = row % kPanelRows;
      block_row[count++] = r.plain.block_row(row);
    }
  }

  int count = 0;
  int64_t in_panel[kPanelRows];
  int64_t block_row[kPanelRows];
};

// Scales or zero points, as they are. By value: a store of bytes may alias anything.
template <class Bits, bool kPacks>
void move_grid(const Repacking& r, const ScaledRows& rows, const Layout& layout, const Matrix plain, void* to) {
  auto* packed = static_cast<Bits*>(to);
  const int count = rows.count;
  const int64_t groups = layout.groups;
  const int64_t slots = layout.group_slots;
  for (int64_t group = 0; group < groups; ++group, packed += slots) {
    Bits* column = plain.at<Bits>(0, r.block(group));
    for (int i = 0; i < count; ++i)
      move_one<Bits, kPacks>(column[rows.block_row[i] * plain.row_stride], packed[rows.in_panel[i]]);
  }
}

template <bool kPacks>
void move_scales(const Repacking& r, const Layout& layout, int64_t panel) {
  const ScaledRows rows(r, panel, kPacks);
  const ScaleGrid& plain = r.plain.scales;
  const ScaleGrid packed = layout.scales(panel);
  const int bytes = r.packed.scale_bytes();
  uint8_t* zeros = layout.zeros(panel);
  if (kPacks && rows.count < kPanelRows) {
    memset(packed.data, 0, layout.groups * layout.group_slots * bytes);
    if (zeros != nullptr) memset(zeros, 0, layout.groups * kPanelRows);
  }
  if (zeros != nullptr) move_grid<uint8_t, kPacks>(r, rows, layout, r.plain.zeros, zeros);
  if (plain.dtype == packed.dtype && plain.layout == ScaleLayout::kStrided) {
    const auto move = bytes == 4   ? move_grid<uint32_t, kPacks>
                      : bytes == 2 ? move_grid<uint16_t, kPacks>
                                   : move_grid<uint8_t, kPacks>;
    return move(r, rows, layout, {plain.data, plain.dtype, plain.rows, plain.cols, plain.row_stride, plain.col_stride},
                packed.data);
  }
  for (int64_t group = 0; group < layout.groups; ++group) {
    const int64_t block = r.block(group);
    for (int i = 0; i < rows.count; ++i) {
      if constexpr (kPacks) {
        packed.store(0, rows.in_panel[i], group, plain.load(0, rows.block_row[i], block));
      } else {
        plain.store(0, rows.block_row[i], block, packed.load(0, rows.in_panel[i], group));
      }
    }
  }
}

// Follows `move_scales`, which takes these groups for ordinary ones.
template <bool kPacks>
void move_vacant_scales(const Repacking& r, const Layout& layout, int64_t panel) {
  const ScaledRows rows(r, panel, kPacks);
  for (int64_t group = 0; group < layout.groups; ++group) {
    for (int i = 0; i < rows.count && r.is_vacant(group); ++i) {
      if constexpr (kPacks) {
        layout.scales(panel).store(0, rows.in_panel[i], group, 0);
      } else {
        const int64_t row = panel * kPanelRows + rows.in_panel[i];
        r.unpack_vacant_scale(row, group,
                              [&](int place) { return layout.code(row, group * r.packed.group_cols + place); });
      }
    }
  }
}

template <bool kPacks>
void move_global_scales(const Repacking& r, const Layout& layout, int64_t panel) {
  float* packed = layout.global_scales(panel);
  if constexpr (kPacks) std::fill_n(packed, kPanelRows, 1.0f);
  const Matrix& plain = r.plain.global_scales;
  const int64_t first = panel * kPanelRows;
  for (int row = 0; plain.data != nullptr && row < std::min<int64_t>(kPanelRows, r.packed.rows - first); ++row) {
    move_one<float, kPacks>(*plain.at<float>(first + row, 0), packed[row]);
  }
}

template <bool kPacks>
void repack(const Repacking& r) {
  using enum Coding;
  const Layout layout(r.packed);
  const auto codes = r.packed.coding == kE4M3    ? move_codes<kE4M3, kPacks>
                     : r.packed.coding == kUInt8 ? move_codes<kUInt8, kPacks>
                                                 : move_codes<kUInt4, kPacks>;
  const int threads = threads_for(kCyclesPerCode * static_cast<double>(r.packed.rows * r.packed.cols));
  parallel_for(layout.panels, threads, [&](int64_t begin, int64_t end) {
    for (int64_t panel = begin; panel < end; ++panel) {
      const RowMask nan_rows = codes(r, layout, panel);
      if constexpr (kPacks) layout.nan_rows()[panel] = nan_rows;
      move_global_scales<kPacks>(r, layout, panel);
      move_scales<kPacks>(r, layout, panel);
      if (r.order.has_tables) move_vacant_scales<kPacks>(r, layout, panel);
    }
  });
}

}  // namespace

void pack(const Repacking& repacking) { repack<true>(repacking); }
void unpack(const Repacking& repacking) { repack<false>(repacking); }

}  // namespace octad::cpu

// Kernel selection for the mma.sync products: pure functions of the product's shapes and the device's properties.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cuda/bundles.h"
#include "cuda/device_properties.h"
#include "cuda/sm80/tiles.h"
#include "formats/operands.h"
#include "formats/weight_only.h"

namespace octad::cuda::sm80 {

/// Why the tiled kernel cannot take the product; empty if it can. It never depends on M or on the strides of `a`, so a
/// row takes the same path in every batch.
std::string_view obstacle(const Product& product);
std::string_view obstacle(const WeightOnlyProduct& product);
std::string_view obstacle(const GroupedProduct& product);

/// Whether the tiled kernel can copy the matrix where it lies, 16 bytes at a time.
bool has_whole_chunks(const Matrix& matrix);

/// All that selection knows of a product without an obstacle.
struct Problem {
  int m = 0;
  int n = 0;
  int k = 0;
  Operands operands = Operands::kInt8Rows;
  /// The scales of plain codes change only at multiples of this many terms; 0 if they never do.
  int scale_period = 0;
  bool batch_invariant = false;
};

Problem problem_of(const Product& product, bool batch_invariant);
Problem problem_of(const WeightOnlyProduct& product, bool batch_invariant);

/// Sums move to float32 totals, under their scales, at each multiple of this many terms.
int run_terms(const Problem& problem, const Tile& tile);

int64_t count_blocks(const Problem& problem, const Tile& tile);

/// The indices in `kTiles` of those that compute the problem rightly. In batch-invariant mode all give the same bits.
std::vector<int> legal_instances(const Problem& problem);

double estimate_us(const Problem& problem, const Tile& tile, const DeviceProperties& device);

/// The legal instance with the least estimated time.
int choose_instance(const Problem& problem, const DeviceProperties& device);

/// For a product without an obstacle.
Operands operands_of(const GroupedProduct& product);

/// An index into `kGroupedTiles`.
int choose_grouped_instance(Operands operands, const Spread& spread);

std::string describe(const Tile& tile);

}  // namespace octad::cuda::sm80

// The model that ranks Hopper plans.
#pragma once

#include "cuda/sm90/plan.h"

namespace octad::cuda::sm90 {

/// What an SM takes for each kind of work in one family of kernels, in microseconds unless the name says otherwise.
/// A step is 128 terms of one tile.
struct FamilyCosts {
  // A step's arithmetic. The extra is for quantizing 16 tokens in a decode kernel, for gathering 128 scattered
  // scales in a tiled one, or for decoding 128 rows in a weight-only one.
  double step;
  double step_per_128x128;
  double step_of_lone_warpgroup_factor;
  double step_extra;
  /// The time of two blocks on one SM, over that of one.
  double sharing_an_sm_factor;
  /// How often two blocks of a call land on one SM although another is free.
  double crowding_share;

  // A step's loads.
  double step_per_16k_fetched;
  double load_latency;
  double l2_step_per_16k;

  // Before the steps. A block is late if it finds no place until the call before has ended.
  double start;
  double late_start;
  double later_wave;

  // After them.
  double split_sum;
  double split_sum_per_block;
  double split_sum_per_128x128;

  // The time that memory stands idle between two calls.
  double idle;
  double idle_if_late;
  double idle_if_late_and_unpacked;
  double idle_if_doubled_up;
  double idle_share_of_ending;
  double preloaded_share;
  double share_of_lesser_bound;

  // The last block decides when a call ends, so these count as soon as one is late.
  double start_if_any_late;
  double idle_if_any_late;
  double preloaded_share_if_any_late;
  /// As `crowding_share`, for clusters that must find their SMs side by side.
  double crowding_of_clusters;
  /// Memory runs at its full rate only if this share of the SMs reads, and loses so much for each that is missing.
  double saturating_share;
  double starved_memory_factor;
  /// The wait for the first loads that the ring had no room for.
  double refill;
};

/// Rates of the whole device come from its properties, and these from benchmarks/fit_cost_model.cpp. It fits them all
/// at once, so each is right for ranking plans, rather than a measurement of its own.
struct Costs {
  // clang-format off
  FamilyCosts decode{0.129, 0.0253, 0.579, 0.0925, 2.11, 0.212,
                     0.263, 1.36, 0.0907,
                     1.45, 0.66, 2.45,
                     0.352, 0.0259, 0.571,
                     0.425, 0.0966, 1.56, 0.027, 0.0956, 55.1, 0.162,
                     0.397, 0.0215, 0.874, 0.0446, 1.96, 0.0178, 1.28};
  FamilyCosts tiled{0.0863, 0.233, 0.927, 0.0487, 1.65, 0.125,
                    0.111, 0.988, 0.196,
                    0.0743, 0.231, 5.62,
                    0.225, 0.0218, 2.29,
                    1.2, 1.12, 0.68, 1.09, 1.53, 0.094, 0.234,
                    0.562, 0.303, 0.769, 0.0968, 0.972, 0.191, 0.0158};
  FamilyCosts weight_only{0.038, 0.488, 1.18, 0.277, 1.74, 0.117,
                          0.16, 0.858, 0.301,
                          0.558, 0.767, 3.17,
                          0.384, 0.00317, 2.36,
                          2.13, 0.241, 0.978, 0.0904, 0.229, 1.54, 0.179,
                          0.577, 0.185, 0.913, 0.376, 1.4, 0.37, 0.0409};
  /// Of weight-only kernels that scale their sums.
  FamilyCosts scaling{0.0479, 0.497, 1.18, 0.162, 1.8, 0.11,
                      0.155, 0.672, 0.284,
                      0.695, 0.782, 3.2,
                      0.422, 0.0022, 1.86,
                      1.49, 0.0827, 0.989, 0.0373, 0.149, 0.84, 0.164,
                      0.604, 0.1, 0.931, 0.736, 1.75, 0.376, 0.026};
  // clang-format on
  double memory_time_factor = 0.941;
  double step_of_two_strips_factor = 1.08;
  double cold_fetch_factor = 1.61;
  double start_of_two_strips = 1.83;
  double step_per_weight_scale = 0.00255;
  double token_traffic_share = 0.472;
  double shared_weight_traffic_share = 1.64;
  double start_of_pair = 0.537;
  double staging = 0.72;
  double staging_of_scales = 1.08;
  double staging_time_factor = 0.852;
  double preloaded_share_while_staging = 3.35;
  double store_per_128x128 = 1.49;
  double last_store_per_128x128 = 0.783;

  /// What quantizing inside the product costs, as a share of doing it ahead.
  double rolling_share = 0.73;
  /// As `rolling_share`, for the first tiles' own tokens.
  double rolling_share_of_first_tiles = 0.892;
  /// The quantizing warps' loads compete with the tiles', of which a pair has fewer.
  double rolling_without_pairs_factor = 2.36;
  // The time in which the quantizing warps finish the first tiles' tokens.
  double rolling_start = 4.17;
  double rolling_token = 1.25;
  double rolling_round = 1.13;

  // A tiled step's arithmetic, over that of E4M3 with scales in the loop.
  double step_without_scales_factor = 1.03;
  double step_of_int8_throughout_factor = 0.911;
  double step_of_int8_factor = 1.14;
  double step_of_fine_factor = 2.96;
  /// Decoding, over that of integers in groups of 128 or more.
  double other_decoding_factor = 1.4;
  /// A product that keeps MXFP8 codes does best with few splits, and with room for the next call's blocks.
  double mx_codes_per_split = 0.415;
  double mx_codes_split_without_room = 0.659;

  /// What a decode kernel waits for each chunk of activations after the first.
  double later_chunk = 0.381;
  /// Memory idles longer after decode blocks that share SMs and end together, having asked for all their weights at
  /// once.
  double idle_after_one_ring = 0.109;
};

/// The time of one call among many in a stream, with weights that are not in L2.
double estimate_us(const Problem& problem, const Plan& plan, const DeviceProperties& device, const Costs& costs = {});

}  // namespace octad::cuda::sm90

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
  FamilyCosts decode{0.115, 0.0456, 0.539, 0.106, 1.92, 0.232,
                     0.251, 1.55, 0.0966,
                     1.45, 0.915, 2.1,
                     0.128, 0.0674, 0.3,
                     0.821, 0.0606, 1.94, 0.0269, 0.101, 4.17, 0.103,
                     0.375, 0.0373, 0.571, 0.0635, 1.75, 0.19, 1.31};
  FamilyCosts tiled{0.0727, 0.249, 0.959, 0.0417, 2.18, 0.263,
                    0.0689, 0.771, 0.191,
                    0.0525, 0.226, 4.7,
                    0.051, 0.049, 1.87,
                    1.2, 1.38, 0.904, 0.771, 1.75, 0.0964, 0.27,
                    0.351, 0.159, 0.978, 0.0899, 0.964, 0.294, 0.032};
  FamilyCosts weight_only{0.0543, 0.493, 1.11, 0.295, 1.66, 0.0641,
                          0.106, 1.6, 0.369,
                          0.491, 1.15, 2.42,
                          0.884, 0.00476, 2.46,
                          1.94, 0.121, 1.04, 0.11, 0.431, 0.877, 0.173,
                          0.249, 0.229, 0.776, 0.591, 1.45, 0.534, 0.108};
  // clang-format on
  double memory_time_factor = 0.937;
  double step_of_two_strips_factor = 1.1;
  double cold_fetch_factor = 0.715;
  double start_of_two_strips = 0.373;
  double step_per_weight_scale = 0.00195;
  double token_traffic_share = 0.348;
  double shared_weight_traffic_share = 1.74;
  double start_of_pair = 0.753;
  double staging = 0.647;
  double staging_of_scales = 1.04;
  double staging_time_factor = 0.931;
  double rolling_share = 0.778;
  double preloaded_share_while_staging = 2.23;
  double store_per_128x128 = 1.55;
  double last_store_per_128x128 = 0.792;
  // The time in which the quantizing warps finish the first tiles' tokens.
  double rolling_start = 3.1;
  double rolling_token = 1.45;
  double rolling_round = 1.17;
  // A tiled step's arithmetic, over that of E4M3 with scales in the loop.
  double step_without_scales_factor = 1.05;
  double step_of_int8_throughout_factor = 0.96;
  double step_of_int8_factor = 1.36;
  double step_of_fine_factor = 2.78;
  /// Decoding, over that of int4 in groups of 128.
  double other_decoding_factor = 1.62;
  /// What a decode kernel waits for each chunk of activations after the first.
  double later_chunk = 0.433;
  /// As `rolling_share`, for the first tiles' own tokens.
  double rolling_share_of_first_tiles = 1.4;
  /// Memory idles longer after decode blocks that share SMs and end together, having asked for all their weights at
  /// once.
  double idle_after_one_ring = 0.23;
};

/// The time of one call among many in a stream, with weights that are not in L2.
double estimate_us(const Problem& problem, const Plan& plan, const DeviceProperties& device, const Costs& costs = {});

}  // namespace octad::cuda::sm90

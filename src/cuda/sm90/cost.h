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
  FamilyCosts decode{0.122, 0.215, 0.536, 0.115, 1.76, 0.267,
                     0.282, 1.58, 0.112,
                     1.39, 0.81, 1.29,
                     0.0923, 0.0442, 0.313,
                     1.19, 0.0294, 1.9, 0.0755, 0.13, 4.93, 0.0977,
                     0.515, 0.079, 0.589, 0.103, 1.81, 0.18, 1.2};
  FamilyCosts tiled{0.0818, 0.24, 0.923, 0.0628, 2.13, 0.289,
                    0.102, 0.6, 0.199,
                    0.0539, 0.0865, 4.71,
                    0.0566, 0.0385, 1.9,
                    1.51, 1.56, 0.976, 0.496, 1.74, 0.102, 0.284,
                    0.0903, 0.0588, 1.01, 0.118, 0.808, 0.367, 0.175};
  FamilyCosts weight_only{0.0611, 0.495, 1.05, 0.278, 1.64, 0.0813,
                          0.127, 1.38, 0.374,
                          0.697, 1.15, 2.27,
                          0.74, 0.00971, 2.45,
                          1.42, 0.103, 1.02, 0.13, 0.346, 1.22, 0.196,
                          0.362, 0.217, 0.838, 0.605, 1.45, 0.456, 0.207};
  // clang-format on
  double memory_time_factor = 0.942;
  double step_of_two_strips_factor = 1.12;
  double cold_fetch_factor = 0.752;
  double start_of_two_strips = 1.48;
  double step_per_weight_scale = 0.00215;
  double token_traffic_share = 0.392;
  double shared_weight_traffic_share = 1.65;
  double start_of_pair = 0.786;
  double staging = 0.445;
  double staging_of_scales = 0.701;
  double staging_time_factor = 0.935;
  double rolling_share = 0.902;
  double preloaded_share_while_staging = 2.44;
  double store_per_128x128 = 1.57;
  double last_store_per_128x128 = 0.877;
  // The time in which the quantizing warps finish the first tiles' tokens.
  double rolling_start = 2.54;
  double rolling_token = 1.81;
  double rolling_round = 1.22;
  // A tiled step's arithmetic, over that of E4M3 with scales in the loop.
  double step_without_scales_factor = 0.981;
  double step_of_int8_throughout_factor = 0.856;
  double step_of_int8_factor = 1.38;
  double step_of_fine_factor = 2.41;
  /// Decoding, over that of int4 in groups of 128.
  double other_decoding_factor = 1.57;
  /// What a decode kernel waits for each chunk of activations after the first.
  double later_chunk = 0.193;
};

/// The time of one call among many in a stream, with weights that are not in L2.
double estimate_us(const Problem& problem, const Plan& plan, const DeviceProperties& device, const Costs& costs = {});

}  // namespace octad::cuda::sm90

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
};

/// Rates of the whole device come from its properties, and these from benchmarks/fit_cost_model.cpp. It fits them all
/// at once, so each is right for ranking plans, rather than a measurement of its own.
struct Costs {
  // clang-format off
  FamilyCosts decode{0.142, 0.47, 0.639, 0.102, 1.65, 0.173,
                     0.285, 5.66, 0.127,
                     1.51, 0.56, 2.44,
                     0.0885, 0.0136, 0.407,
                     0.584, 0.0509, 1.93, 0.19, 0.167, 2.68, 0.11,
                     0.487, 0.242, 0.93, 0.214, 1.16, 0.203};
  FamilyCosts tiled{0.112, 0.228, 0.811, 0.0645, 2.14, 0.0828,
                    0.16, 0.945, 0.198,
                    0.0523, 0.0683, 5.04,
                    0.0722, 0.0461, 2.02,
                    1.34, 1.62, 0.975, 0.709, 1.66, 0.101, 0.258,
                    0.0772, 0.0767, 0.8, 0.104, 0.783, 0.388};
  FamilyCosts weight_only{0.05, 0.6, 1.0, 0.2, 1.8, 0.17,
                          0.25, 1.2, 0.15,
                          1.2, 0.5, 2.5,
                          0.09, 0.02, 2.0,
                          0.6, 0.1, 1.0, 0.2, 0.3, 1.5, 0.15,
                          0.4, 0.2, 0.9, 0.2, 1.0, 0.2};
  // clang-format on
  double memory_time_factor = 0.929;
  double step_of_two_strips_factor = 1.1;
  double cold_fetch_factor = 0.893;
  double start_of_two_strips = 1.95;
  double step_per_weight_scale = 0.00237;
  double token_traffic_share = 0.421;
  double shared_weight_traffic_share = 1.68;
  double start_of_pair = 0.864;
  double staging = 0.665;
  double staging_of_scales = 0.708;
  double staging_time_factor = 0.871;
  double rolling_share = 0.774;
  double preloaded_share_while_staging = 4.03;
  double store_per_128x128 = 1.29;
  double last_store_per_128x128 = 1.09;
  // The time in which the quantizing warps finish the first tiles' tokens.
  double rolling_start = 1.86;
  double rolling_token = 2.36;
  double rolling_round = 1.54;
  // A tiled step's arithmetic, over that of E4M3 with scales in the loop.
  double step_without_scales_factor = 0.987;
  double step_of_int8_throughout_factor = 0.88;
  double step_of_int8_factor = 1.39;
  double step_of_fine_factor = 2.53;
  /// Decoding, over that of int4 in groups of 128.
  double other_decoding_factor = 1.8;
};

/// The time of one call among many in a stream, with weights that are not in L2.
double estimate_us(const Problem& problem, const Plan& plan, const DeviceProperties& device, const Costs& costs = {});

}  // namespace octad::cuda::sm90

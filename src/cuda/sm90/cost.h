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
  FamilyCosts decode{0.118, 0.0718, 0.539, 0.106, 1.92, 0.235,
                     0.251, 1.52, 0.0958,
                     1.39, 0.915, 1.56,
                     0.128, 0.0748, 0.291,
                     0.911, 0.0905, 1.79, 0.0413, 0.107, 4.14, 0.103,
                     0.378, 0.0426, 0.573, 0.0389, 1.74, 0.184, 1.49};
  FamilyCosts tiled{0.0727, 0.249, 0.959, 0.069, 2.18, 0.341,
                    0.0753, 0.468, 0.191,
                    0.0553, 0.218, 4.59,
                    0.0595, 0.0411, 1.87,
                    1.42, 1.42, 0.992, 0.796, 1.75, 0.246, 0.286,
                    0.302, 0.151, 0.971, 0.0957, 0.964, 0.314, 0.0564};
  FamilyCosts weight_only{0.0567, 0.498, 1.11, 0.293, 1.64, 0.0738,
                          0.113, 1.47, 0.37,
                          0.49, 1.11, 2.47,
                          0.957, 0.00559, 2.47,
                          1.72, 0.121, 1.04, 0.116, 0.386, 1.22, 0.166,
                          0.328, 0.218, 0.788, 0.59, 1.45, 0.52, 0.103};
  // clang-format on
  double memory_time_factor = 0.937;
  double step_of_two_strips_factor = 1.1;
  double cold_fetch_factor = 0.723;
  double start_of_two_strips = 0.921;
  double step_per_weight_scale = 0.00163;
  double token_traffic_share = 0.354;
  double shared_weight_traffic_share = 1.74;
  double start_of_pair = 0.763;
  double staging = 0.562;
  double staging_of_scales = 0.694;
  double staging_time_factor = 0.8;
  double rolling_share = 1.02;
  double preloaded_share_while_staging = 1.93;
  double store_per_128x128 = 1.52;
  double last_store_per_128x128 = 0.837;
  // The time in which the quantizing warps finish the first tiles' tokens.
  double rolling_start = 2.94;
  double rolling_token = 1.33;
  double rolling_round = 1.23;
  // A tiled step's arithmetic, over that of E4M3 with scales in the loop.
  double step_without_scales_factor = 0.958;
  double step_of_int8_throughout_factor = 0.873;
  double step_of_int8_factor = 1.43;
  double step_of_fine_factor = 2.53;
  /// Decoding, over that of int4 in groups of 128.
  double other_decoding_factor = 1.56;
  /// What a decode kernel waits for each chunk of activations after the first.
  double later_chunk = 0.407;
};

/// The time of one call among many in a stream, with weights that are not in L2.
double estimate_us(const Problem& problem, const Plan& plan, const DeviceProperties& device, const Costs& costs = {});

}  // namespace octad::cuda::sm90

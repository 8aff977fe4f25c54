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
  FamilyCosts decode{0.119, 0.129, 0.58, 0.106, 1.77, 0.204,
                     0.257, 1.52, 0.0962,
                     1.38, 0.791, 1.43,
                     0.106, 0.0762, 0.299,
                     0.969, 0.237, 1.79, 0.0569, 0.198, 4.29, 0.108,
                     0.424, 0.0639, 0.671, 0.0577, 1.75, 0.191, 1.44};
  FamilyCosts tiled{0.0785, 0.248, 0.946, 0.0702, 2.15, 0.278,
                    0.0893, 0.525, 0.204,
                    0.0561, 0.135, 4.44,
                    0.0599, 0.0452, 1.84,
                    1.41, 1.44, 0.98, 0.685, 1.84, 0.226, 0.286,
                    0.195, 0.123, 1.02, 0.102, 0.964, 0.309, 0.101};
  FamilyCosts weight_only{0.058, 0.498, 1.05, 0.29, 1.64, 0.077,
                          0.118, 1.44, 0.379,
                          0.559, 1.15, 2.43,
                          0.91, 0.00703, 2.47,
                          1.57, 0.119, 1.04, 0.125, 0.359, 1.18, 0.168,
                          0.342, 0.212, 0.791, 0.605, 1.45, 0.506, 0.134};
  // clang-format on
  double memory_time_factor = 0.939;
  double step_of_two_strips_factor = 1.1;
  double cold_fetch_factor = 0.738;
  double start_of_two_strips = 1.42;
  double step_per_weight_scale = 0.0018;
  double token_traffic_share = 0.373;
  double shared_weight_traffic_share = 1.61;
  double start_of_pair = 0.757;
  double staging = 0.519;
  double staging_of_scales = 0.699;
  double staging_time_factor = 0.841;
  double rolling_share = 0.977;
  double preloaded_share_while_staging = 1.92;
  double store_per_128x128 = 1.49;
  double last_store_per_128x128 = 0.879;
  // The time in which the quantizing warps finish the first tiles' tokens.
  double rolling_start = 2.67;
  double rolling_token = 1.42;
  double rolling_round = 1.2;
  // A tiled step's arithmetic, over that of E4M3 with scales in the loop.
  double step_without_scales_factor = 0.975;
  double step_of_int8_throughout_factor = 0.888;
  double step_of_int8_factor = 1.43;
  double step_of_fine_factor = 2.53;
  /// Decoding, over that of int4 in groups of 128.
  double other_decoding_factor = 1.55;
  /// What a decode kernel waits for each chunk of activations after the first.
  double later_chunk = 0.312;
};

/// The time of one call among many in a stream, with weights that are not in L2.
double estimate_us(const Problem& problem, const Plan& plan, const DeviceProperties& device, const Costs& costs = {});

}  // namespace octad::cuda::sm90

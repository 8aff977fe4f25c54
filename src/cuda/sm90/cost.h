// The model that ranks Hopper plans.
#pragma once

#include "cuda/sm90/plan.h"

namespace octad::cuda::sm90 {

/// What an SM takes for each kind of work in one family of kernels, in microseconds unless the name says otherwise.
/// A step is 128 terms of one tile.
struct FamilyCosts {
  // A step's arithmetic. The extra is for quantizing 16 tokens in a decode kernel, or for gathering 128 scattered
  // scales in a tiled one.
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
  double idle_share_of_ending;
  double preloaded_share;
  double share_of_lesser_bound;
};

/// Rates of the whole device come from its properties, and these from benchmarks/fit_cost_model.cpp. It fits them all
/// at once, so each is right for ranking plans, rather than a measurement of its own.
struct Costs {
  // clang-format off
  FamilyCosts decode{0.121, 0.463, 0.582, 0.103, 1.71, 0.133,
                     0.298, 2.99, 0.141,
                     1.66, 0.97, 1.53,
                     0.114, 0.0139, 1.62,
                     0.461, 0.182, 0.261, 3.74, 0.193};
  FamilyCosts tiled{0.104, 0.27, 0.857, 0.0354, 2.43, 0.0807,
                    0.178, 1.42, 0.223,
                    0.146, 0.0939, 3.88,
                    0.0715, 0.109, 2.64,
                    1.19, 1.03, 1.02, 0.178, 0.246};
  // clang-format on
  double memory_time_factor = 0.978;
  double step_per_weight_scale = 0.00336;
  double token_traffic_share = 0.425;
  double shared_weight_traffic_share = 1.47;
  double start_of_pair = 0.781;
  double staging = 0.855;
  double staging_of_scales = 0.688;
  double staging_time_factor = 0.807;
  double rolling_share = 0.782;
  double preloaded_share_while_staging = 2.51;
  double store_per_128x128 = 0.899;
  double last_store_per_128x128 = 0.973;
};

/// The time of one call among many in a stream, with weights that are not in L2.
double estimate_us(const Problem& problem, const Plan& plan, const DeviceProperties& device, const Costs& costs = {});

}  // namespace octad::cuda::sm90

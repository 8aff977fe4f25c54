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
  double idle_if_late_and_unpacked;
  double idle_if_doubled_up;
  double idle_share_of_ending;
  double preloaded_share;
  double share_of_lesser_bound;
};

/// Rates of the whole device come from its properties, and these from benchmarks/fit_cost_model.cpp. It fits them all
/// at once, so each is right for ranking plans, rather than a measurement of its own.
struct Costs {
  // clang-format off
  FamilyCosts decode{0.125, 0.465, 0.59, 0.0634, 2.13, 0.314,
                     0.292, 3.6, 0.13,
                     1.51, 0.93, 2.5,
                     0.123, 0.0143, 0.849,
                     0.449, 0.109, 1.4, 0.149, 0.209, 2.25, 0.139};
  FamilyCosts tiled{0.112, 0.245, 0.9, 0.0538, 1.73, 0.0569,
                    0.161, 1.29, 0.228,
                    0.103, 0.165, 4.12,
                    0.0694, 0.0631, 2.59,
                    1.02, 1.54, 1.25, 0.721, 1.25, 0.187, 0.264};
  // clang-format on
  double memory_time_factor = 0.969;
  double step_per_weight_scale = 0.00253;
  double token_traffic_share = 0.366;
  double shared_weight_traffic_share = 1.48;
  double start_of_pair = 0.698;
  double staging = 0.873;
  double staging_of_scales = 0.807;
  double staging_time_factor = 0.813;
  double rolling_share = 0.516;
  double preloaded_share_while_staging = 1.84;
  double store_per_128x128 = 1.03;
  double last_store_per_128x128 = 1;
};

/// The time of one call among many in a stream, with weights that are not in L2.
double estimate_us(const Problem& problem, const Plan& plan, const DeviceProperties& device, const Costs& costs = {});

}  // namespace octad::cuda::sm90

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
  FamilyCosts decode{0.126, 0.46, 0.591, 0.0626, 2.13, 0.311,
                     0.292, 3.61, 0.127,
                     1.56, 0.935, 2.6,
                     0.131, 0.0145, 0.605,
                     0.449, 0.0859, 2.15, 0.149, 0.183, 2.25, 0.12};
  FamilyCosts tiled{0.112, 0.239, 0.908, 0.0618, 1.77, 0.0558,
                    0.166, 1.12, 0.221,
                    0.0812, 0.104, 4.43,
                    0.105, 0.0599, 2.43,
                    1.19, 1.54, 1.06, 0.91, 1.33, 0.16, 0.245};
  // clang-format on
  double memory_time_factor = 0.972;
  double step_of_two_strips_factor = 1.1;
  double start_of_two_strips = 1.55;
  double step_per_weight_scale = 0.00327;
  double token_traffic_share = 0.428;
  double shared_weight_traffic_share = 1.49;
  double start_of_pair = 0.718;
  double staging = 0.867;
  double staging_of_scales = 0.708;
  double staging_time_factor = 0.904;
  double rolling_share = 0.383;
  double preloaded_share_while_staging = 4.69;
  double store_per_128x128 = 1.05;
  double last_store_per_128x128 = 0.861;
};

/// The time of one call among many in a stream, with weights that are not in L2.
double estimate_us(const Problem& problem, const Plan& plan, const DeviceProperties& device, const Costs& costs = {});

}  // namespace octad::cuda::sm90

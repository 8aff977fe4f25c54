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
  FamilyCosts decode{0.133, 0.473, 0.594, 0.069, 2.05, 0.216,
                     0.312, 4.08, 0.127,
                     1.74, 0.776, 2.69,
                     0.0838, 0.0132, 0.419,
                     0.379, 0.0557, 1.95, 0.134, 0.169, 2.3, 0.114};
  FamilyCosts tiled{0.112, 0.237, 0.926, 0.0644, 1.67, 0.0499,
                    0.166, 1.12, 0.221,
                    0.0641, 0.0783, 4.65,
                    0.0847, 0.058, 2.24,
                    1.22, 1.37, 0.969, 0.865, 1.52, 0.14, 0.237};
  // clang-format on
  double memory_time_factor = 0.96;
  double step_of_two_strips_factor = 1.1;
  double cold_fetch_factor = 1.46;
  double start_of_two_strips = 1.69;
  double step_per_weight_scale = 0.00317;
  double token_traffic_share = 0.45;
  double shared_weight_traffic_share = 1.5;
  double start_of_pair = 0.76;
  double staging = 0.831;
  double staging_of_scales = 0.74;
  double staging_time_factor = 0.9;
  double rolling_share = 0.336;
  double preloaded_share_while_staging = 3.78;
  double store_per_128x128 = 1.1;
  double last_store_per_128x128 = 0.898;
  // The time in which the quantizing warps finish the first tiles' tokens.
  double rolling_start = 1;
  double rolling_token = 1;
  double rolling_round = 1.3;
  // A tiled step's arithmetic, over that of E4M3 with scales in the loop.
  double step_without_scales_factor = 0.98;
  double step_of_int8_throughout_factor = 0.93;
  double step_of_int8_factor = 1.4;
  double step_of_fine_factor = 2.5;
};

/// The time of one call among many in a stream, with weights that are not in L2.
double estimate_us(const Problem& problem, const Plan& plan, const DeviceProperties& device, const Costs& costs = {});

}  // namespace octad::cuda::sm90

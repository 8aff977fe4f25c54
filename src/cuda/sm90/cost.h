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
  FamilyCosts decode{0.115, 0.0264, 0.575, 0.101, 1.94, 0.235,
                     0.267, 1.57, 0.0931,
                     1.52, 0.897, 2.1,
                     0.148, 0.0664, 0.212,
                     0.979, 0.0441, 1.22, 0.0241, 0.0765, 4.42, 0.1,
                     0.333, 0.0295, 0.576, 0.0591, 1.87, 0.199, 1.04};
  FamilyCosts tiled{0.0733, 0.249, 0.953, 0.0454, 2.18, 0.152,
                    0.0659, 0.968, 0.191,
                    0.0463, 0.196, 4.8,
                    0.0612, 0.0455, 1.83,
                    1.18, 1.42, 0.934, 0.823, 1.81, 0.0756, 0.262,
                    0.326, 0.205, 0.962, 0.0893, 0.963, 0.301, 0.0221};
  FamilyCosts weight_only{0.043, 0.473, 1.13, 0.32, 1.79, 0.0659,
                          0.0985, 1.39, 0.363,
                          0.283, 0.841, 3.27,
                          0.764, 0.00475, 2.68,
                          2.7, 0.123, 1.07, 0.101, 0.636, 0.743, 0.159,
                          0.173, 0.198, 0.775, 0.649, 1.19, 0.609, 0.0987};
  // clang-format on
  double memory_time_factor = 0.937;
  double step_of_two_strips_factor = 1.09;
  double cold_fetch_factor = 0.724;
  double start_of_two_strips = 0.25;
  double step_per_weight_scale = 0.00211;
  double token_traffic_share = 0.353;
  double shared_weight_traffic_share = 1.68;
  double start_of_pair = 0.768;
  double staging = 0.673;
  double staging_of_scales = 1.13;
  double staging_time_factor = 1.05;
  double preloaded_share_while_staging = 2.39;
  double store_per_128x128 = 1.46;
  double last_store_per_128x128 = 0.732;

  /// What quantizing inside the product costs, as a share of doing it ahead.
  double rolling_share = 0.641;
  /// As `rolling_share`, for the first tiles' own tokens.
  double rolling_share_of_first_tiles = 0.8;
  /// The quantizing warps' loads compete with the tiles', of which a pair has fewer.
  double rolling_without_pairs_factor = 1.8;
  // The time in which the quantizing warps finish the first tiles' tokens.
  double rolling_start = 4.5;
  double rolling_token = 1.2;
  double rolling_round = 1.5;

  // A tiled step's arithmetic, over that of E4M3 with scales in the loop.
  double step_without_scales_factor = 1.07;
  double step_of_int8_throughout_factor = 0.962;
  double step_of_int8_factor = 1.36;
  double step_of_fine_factor = 2.78;
  /// Decoding, over that of int4 in groups of 128.
  double other_decoding_factor = 1.57;
  /// A product that keeps MXFP8 codes does best with few splits, and with room for the next call's blocks.
  double mx_codes_per_split = 0.75;
  double mx_codes_split_without_room = 1;

  /// What a decode kernel waits for each chunk of activations after the first.
  double later_chunk = 0.432;
  /// Memory idles longer after decode blocks that share SMs and end together, having asked for all their weights at
  /// once.
  double idle_after_one_ring = 0.127;
};

/// The time of one call among many in a stream, with weights that are not in L2.
double estimate_us(const Problem& problem, const Plan& plan, const DeviceProperties& device, const Costs& costs = {});

}  // namespace octad::cuda::sm90

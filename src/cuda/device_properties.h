#pragma once

#include <array>

namespace octad::cuda {

/// The largest cluster that every Hopper GPU launches.
constexpr int kMaxClusterBlocks = 8;

/// What kernel selection knows of a GPU. Plain data, so that selection is tested without one.
struct DeviceProperties {
  /// 90 for compute capability 9.0.
  int capability = 0;
  int sm_count = 0;
  int shared_bytes_per_sm = 0;
  /// The memory's nominal rate.
  double memory_bytes_per_us = 0;
  /// By cluster size: how many clusters run at once, at one block per SM. A cluster cannot span groups of SMs, so
  /// this is often less than `sm_count` over the size.
  std::array<int, kMaxClusterBlocks + 1> resident_clusters{};
};

}  // namespace octad::cuda

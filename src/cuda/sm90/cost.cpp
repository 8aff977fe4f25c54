// A call is bound either by memory, which must deliver the weights, or by the chain from the kernel before it: stage
// the activations, take the busiest SM's steps, add up the splits. Limits that are close disturb one another, so they
// are combined by a smooth maximum.
#include "cuda/sm90/cost.h"

#include <algorithm>
#include <cmath>

namespace octad::cuda::sm90 {
namespace {

constexpr double kTileBytes = kBlockSize * kBlockSize;

double smooth_max(double a, double b, double c = 0) {
  const auto eighth_power = [](double x) { return (x * x * x * x) * (x * x * x * x); };
  return std::sqrt(std::sqrt(std::sqrt(eighth_power(a) + eighth_power(b) + eighth_power(c))));
}

class Estimate {
 public:
  Estimate(const Problem& problem, const Plan& plan, const DeviceProperties& device, const Costs& costs)
      : problem_(problem),
        plan_(plan),
        device_(device),
        costs_(costs),
        is_decode_(plan.tile().family == Family::kDecode),
        is_weight_only_(is_decoding(plan.summing)),
        own_(is_decode_                  ? costs.decode
             : scales_sums(plan.summing) ? costs.scaling
             : is_weight_only_           ? costs.weight_only
                                         : costs.tiled),
        is_fused_(!plan.stages_input && problem.input == Input::kFusableFloats),
        has_room_(plan.blocks_per_sm(device) > 1),
        resident_(device.resident_clusters.at(plan.cluster_blocks()) * plan.cluster_blocks()),
        late_share_(std::clamp(2 - (has_room_ ? 2.0 : 1.0) * resident_ / plan.blocks, 0.0, 1.0)),
        tile_share_(plan.tile().tokens * plan.rows / kTileBytes),
        steps_(ceil_div(ceil_div(problem.k, kBlockSize), plan.splits)),
        tiles_(static_cast<double>(count_tiles(problem, plan))),
        turns_(std::ceil(tiles_ / resident_)) {}

  [[nodiscard]] double total() const {
    const double start = own_.start + late_share_ * own_.late_start + (is_any_late() ? own_.start_if_any_late : 0) +
                         (plan_.sharing == Sharing::kNone ? 0 : costs_.start_of_pair);
    const double first_loads = plan_.tile().tokens > 2 * kStripRows ? costs_.start_of_two_strips : 0;
    const double chain = start + first_loads + staging() + rolling_stall() + smooth_max(busiest_sm(), l2()) + ending();
    const double streaming = memory();
    return smooth_max(chain, streaming) + own_.share_of_lesser_bound * std::min(chain, streaming) + mx_codes();
  }

 private:
  [[nodiscard]] bool is_any_late() const { return late_share_ > 0; }

  [[nodiscard]] double mx_codes() const {
    if (plan_.summing != Summing::kMxCodes) return 0;
    return plan_.splits * costs_.mx_codes_per_split +
           (plan_.splits > 1 && !has_room_ ? costs_.mx_codes_split_without_room : 0);
  }

  // What one block asks of L2 in a step.
  [[nodiscard]] double token_bytes() const {
    const double tokens = std::min(plan_.tile().tokens, problem_.m);
    return tokens * kBlockSize * (is_fused_ || is_weight_only_ ? 2 : 1) / (plan_.sharing == Sharing::kTokens ? 2 : 1);
  }
  [[nodiscard]] double weight_bytes() const {
    return plan_.rows * plan_.row_bytes / (plan_.sharing == Sharing::kWeights ? 2.0 : 1.0);
  }

  [[nodiscard]] double arithmetic_step() const {
    const int tokens = plan_.tile().tokens;
    if (is_decode_) {
      const double strips = plan_.rows <= kStripRows ? own_.step_of_lone_warpgroup_factor : 1;
      return (own_.step + tokens / double{kBlockSize} * own_.step_per_128x128) * strips +
             (is_fused_ ? (tokens + problem_.m) / 32.0 * own_.step_extra : 0);
    }
    if (is_weight_only_) {
      const double rows = plan_.tile().rows / double{kBlockSize};
      const double decoding = own_.step_extra * decoding_factor();
      const double multiplying = tokens / double{kBlockSize} * own_.step_per_128x128;
      // Not std::hypot, which alone would make the library need glibc 2.35.
      return own_.step + rows * std::sqrt(multiplying * multiplying + decoding * decoding);
    }
    const TiledLayout layout{tokens, plan_.rows};
    const bool is_scattered = problem_.input == Input::kCodesWithScatteredScales && !plan_.stages_input;
    const double shape_factor = layout.consumer_groups() == 1    ? own_.step_of_lone_warpgroup_factor
                                : layout.strips_per_group() == 2 ? costs_.step_of_two_strips_factor
                                                                 : 1;
    // The longer a row of scales, the fewer of them L1 keeps.
    const double scattered = is_scattered ? tokens / double{kBlockSize} * std::min(problem_.k / 8192.0, 1.0) : 0;
    return (own_.step + tile_share_ * own_.step_per_128x128) * shape_factor * summing_factor() +
           layout.weight_scales() * layout.strips_per_group() * costs_.step_per_weight_scale +
           scattered * own_.step_extra;
  }

  [[nodiscard]] double decoding_factor() const {
    switch (plan_.summing) {
      case Summing::kScalingUInt4:
      case Summing::kScalingUInt8:
      case Summing::kDecodingUInt4:
      case Summing::kMxCodes: return 1;
      default: return costs_.other_decoding_factor;
    }
  }

  [[nodiscard]] double summing_factor() const {
    switch (plan_.summing) {
      case Summing::kE4M3: return plan_.has_final_scales ? costs_.step_without_scales_factor : 1;
      case Summing::kInt8Throughout: return costs_.step_of_int8_throughout_factor;
      case Summing::kInt8: return costs_.step_of_int8_factor;
      default: return costs_.step_of_fine_factor;
    }
  }

  // Where the head ends, the first tiles wait for the rest of their tokens.
  [[nodiscard]] double rolling_stall() const {
    if (!plan_.tile().rolls || plan_.head_blocks == steps_) return 0;
    const int rounds = (steps_ - plan_.head_blocks) / TiledLayout::kRollingBlocks;
    const double tokens_per_warp = std::ceil(plan_.head_tokens / (4.0 * plan_.blocks));
    const double quantizing =
        costs_.rolling_start + tokens_per_warp * (costs_.rolling_token + rounds * costs_.rolling_round);
    return std::max(quantizing - plan_.head_blocks * arithmetic_step(), 0.0);
  }

  [[nodiscard]] double busiest_sm() const {
    const double crowded =
        std::min((own_.crowding_share + (plan_.splits > 2 ? own_.crowding_of_clusters : 0)) * tiles_ / resident_, 1.0);
    const double at_once = !has_room_ ? 1 : turns_ > 1 ? 2 : 1 + crowded;
    const double waves = has_room_ ? std::max(turns_ / 2, 1.0) : turns_;
    const double arithmetic = arithmetic_step() * (1 + (at_once - 1) * (own_.sharing_an_sm_factor - 1));
    // Bytes that no other block has brought into L2 take longer, and an SM has only so many on their way.
    const double cold = !is_decode_ && problem_.m <= plan_.tile().tokens ? costs_.cold_fetch_factor : 1;
    const double unloaded =
        1 - (1 - unloaded_share()) * (is_any_late() ? std::min(own_.preloaded_share_if_any_late, 1.0) : 1);
    const double fetch =
        at_once * (token_bytes() + weight_bytes() * unloaded * cold) / kTileBytes * own_.step_per_16k_fetched;
    const double beyond_ring = std::max(1 - plan_.stages / (waves * steps_), 0.0);
    const int paced = is_decode_ ? DecodeLayout::stages_in_flight(plan_.rows) : kMaxStages;
    const double latency = own_.load_latency / std::min(plan_.stages - 1, paced) * beyond_ring;
    const int chunks = is_decode_ ? ceil_div(steps_ * plan_.tile().tokens, DecodeLayout::kChunkGroups) : 1;
    const double between = tile_share_ * costs_.store_per_128x128 + (plan_.is_persistent ? 0 : own_.later_wave);
    return waves * steps_ * smooth_max(arithmetic, fetch, latency) + (waves - 1) * between +
           std::min(2 * beyond_ring, 1.0) * own_.refill + (chunks - 1) * costs_.later_chunk;
  }

  // Of a ring, when the kernel before ends.
  [[nodiscard]] double preloaded_share() const {
    if (!problem_.has_packed_weights) return 0;
    return (1 - late_share_) * own_.preloaded_share +
           (plan_.stages_input ? late_share_ * costs_.preloaded_share_while_staging : 0);
  }

  // Of the weights, at that time.
  [[nodiscard]] double unloaded_share() const {
    return 1 - std::min(preloaded_share() * std::min(plan_.stages, steps_) * plan_.blocks / (tiles_ * steps_), 1.0);
  }

  // Requests for the same tile by many SMs at once are partly merged on their way.
  [[nodiscard]] double l2() const {
    const double bytes = tiles_ * steps_ *
                         (weight_bytes() * (problem_.m > plan_.tile().tokens ? costs_.shared_weight_traffic_share : 1) +
                          token_bytes() * costs_.token_traffic_share);
    return bytes / kTileBytes / device_.sm_count * own_.l2_step_per_16k;
  }

  [[nodiscard]] double ending() const {
    if (plan_.stores_by_tma || (is_decode_ && plan_.splits == 1 && problem_.has_tma_output))
      return tile_share_ * costs_.last_store_per_128x128;
    return own_.split_sum + plan_.splits * own_.split_sum_per_block + tile_share_ * own_.split_sum_per_128x128;
  }

  [[nodiscard]] double staging() const {
    if (!plan_.stages_input) return 0;
    if (problem_.input == Input::kCodesWithScatteredScales) return costs_.staging_of_scales;
    const double first_tokens = plan_.tile().rolls ? plan_.head_tokens : problem_.m;
    const double head_terms = plan_.tile().rolls ? plan_.head_blocks * kBlockSize : problem_.k;
    const double later_share =
        costs_.rolling_share * (plan_.sharing == Sharing::kNone ? costs_.rolling_without_pairs_factor : 1);
    const double bytes =
        3 * (first_tokens * (head_terms + (problem_.k - head_terms) * costs_.rolling_share_of_first_tiles) +
             (problem_.m - first_tokens) * problem_.k * later_share);
    return costs_.staging + bytes / device_.memory_bytes_per_us * costs_.staging_time_factor;
  }

  // Memory idles between two calls, but less if the rings fill with packed weights meanwhile.
  [[nodiscard]] double memory() const {
    const double missing = std::max(own_.saturating_share - static_cast<double>(plan_.blocks) / device_.sm_count, 0.0);
    const double slowness = costs_.memory_time_factor + missing * own_.starved_memory_factor;
    const double weights = static_cast<double>(problem_.n) * problem_.k * plan_.row_bytes / kBlockSize * slowness /
                           device_.memory_bytes_per_us;
    const double waiting = std::max(own_.idle + staging() - weights * (1 - unloaded_share()), 0.0);
    const double draining = ending() * own_.idle_share_of_ending;
    const double in_ring = is_decode_ && has_room_ ? std::min(static_cast<double>(plan_.stages) / steps_, 1.0) : 0;
    return weights + waiting + draining + late_share_ * in_ring * costs_.idle_after_one_ring +
           (is_any_late() ? own_.idle_if_any_late : 0) +
           late_share_ * (problem_.has_packed_weights ? late_share_ * late_share_ * own_.idle_if_late
                                                      : own_.idle_if_late_and_unpacked) +
           (has_room_ && turns_ > 1 ? own_.idle_if_doubled_up : 0);
  }

  const Problem& problem_;
  const Plan& plan_;
  const DeviceProperties& device_;
  const Costs& costs_;
  bool is_decode_;
  bool is_weight_only_;
  const FamilyCosts& own_;
  bool is_fused_;
  // For a second block on each SM, of this call or of the next.
  bool has_room_;
  int resident_;
  // Of the blocks, those that find no place until the call before has ended.
  double late_share_;
  double tile_share_;
  int steps_;
  double tiles_;
  // Tiles on the busiest SM.
  double turns_;
};

}  // namespace

double estimate_us(const Problem& problem, const Plan& plan, const DeviceProperties& device, const Costs& costs) {
  return Estimate(problem, plan, device, costs).total();
}

}  // namespace octad::cuda::sm90

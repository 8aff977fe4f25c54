#include "support/weight_formats.h"

#include <gtest/gtest.h>

#include <vector>

#include "support/gpu.h"

namespace octad::test {
namespace {

class GpuWeightFormats : public testing::Test, public Site {
 public:
  [[nodiscard]] Device device() const override { return {DeviceKind::kCuda, 0}; }
  void* place(const Tensor& tensor) override { return mirrors_.emplace_back(tensor).data; }

  void fetch() override {
    for (const Mirror& mirror : mirrors_) mirror.download();
    mirrors_.clear();
  }

 protected:
  void SetUp() override {
    if (!has_gpu()) GTEST_SKIP() << "there is no GPU";
  }

 private:
  std::vector<Mirror> mirrors_;
};

TEST_F(GpuWeightFormats, QuantizesAsDefined) { check_weight_quantizer(*this, 220, false); }
TEST_F(GpuWeightFormats, SearchKeepsTheLeastError) { check_weight_quantizer(*this, 66, true); }
TEST_F(GpuWeightFormats, QuantizesKnownValues) { check_weight_examples(*this); }
TEST_F(GpuWeightFormats, DequantizesAsDefined) { check_weight_dequantizer(*this, 220); }
TEST_F(GpuWeightFormats, ConvertsShardsThatCutBlocks) { check_conversion_of_shards(*this); }
TEST_F(GpuWeightFormats, FindsTheFirstValueOutOfRange) { check_range_findings(*this, 110); }
TEST_F(GpuWeightFormats, PacksBitStreams) { check_bit_streams(*this, 250); }
TEST_F(GpuWeightFormats, PacksAsCheckpointsDo) { check_checkpoint_examples(*this); }

// Short enough for the sanitizers.
TEST_F(GpuWeightFormats, Quick) {
  check_weight_quantizer(*this, 30, false);
  check_weight_quantizer(*this, 14, true);
  check_weight_dequantizer(*this, 30);
  check_range_findings(*this, 22);
  check_bit_streams(*this, 30);
}

}  // namespace
}  // namespace octad::test

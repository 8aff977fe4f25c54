#include "support/weight_formats.h"

#include "support/settings.h"

namespace octad::test {
namespace {

class WeightFormats : public EveryIsa {
 protected:
  Site site_;

 private:
  ScopedThreads threads_{3};
};

OCTAD_TEST_EVERY_ISA(WeightFormats);

TEST_P(WeightFormats, QuantizesAsDefined) { check_weight_quantizer(site_, 220, false); }
TEST_P(WeightFormats, SearchKeepsTheLeastError) { check_weight_quantizer(site_, 66, true); }
TEST_P(WeightFormats, QuantizesKnownValues) { check_weight_examples(site_); }
TEST_P(WeightFormats, DequantizesAsDefined) { check_weight_dequantizer(site_, 220); }
TEST_P(WeightFormats, ConvertsShardsThatCutBlocks) { check_conversion_of_shards(site_); }
TEST_P(WeightFormats, FindsTheFirstValueOutOfRange) { check_range_findings(site_, 110); }
TEST_P(WeightFormats, PacksBitStreams) { check_bit_streams(site_, 250); }
TEST_P(WeightFormats, PacksAsCheckpointsDo) { check_checkpoint_examples(site_); }

}  // namespace
}  // namespace octad::test

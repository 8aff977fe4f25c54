#include "support/weight_formats.h"

#include "support/settings.h"

namespace octad::test {
namespace {

class WeightFormats : public EveryIsa {
 protected:
  Site site;

 private:
  ScopedThreads threads_{3};
};

OCTAD_TEST_EVERY_ISA(WeightFormats);

TEST_P(WeightFormats, QuantizesAsDefined) { check_weight_quantizer(site, 220, false); }
TEST_P(WeightFormats, SearchKeepsTheLeastError) { check_weight_quantizer(site, 66, true); }
TEST_P(WeightFormats, QuantizesKnownValues) { check_weight_examples(site); }
TEST_P(WeightFormats, DequantizesAsDefined) { check_weight_dequantizer(site, 220); }
TEST_P(WeightFormats, ConvertsShardsThatCutBlocks) { check_conversion_of_shards(site); }
TEST_P(WeightFormats, FindsTheFirstValueOutOfRange) { check_range_findings(site, 110); }
TEST_P(WeightFormats, PacksBitStreams) { check_bit_streams(site, 250); }
TEST_P(WeightFormats, PacksAsCheckpointsDo) { check_checkpoint_examples(site); }

}  // namespace
}  // namespace octad::test

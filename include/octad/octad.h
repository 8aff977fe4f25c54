#pragma once

#include "octad/bit_packing.h"
#include "octad/context.h"
#include "octad/error.h"
#include "octad/experts.h"
#include "octad/format.h"
#include "octad/info.h"
#include "octad/matmul.h"
#include "octad/packed_weights.h"
#include "octad/quantize.h"
#include "octad/rms_norm.h"
#include "octad/rotary.h"
#include "octad/tensor_view.h"

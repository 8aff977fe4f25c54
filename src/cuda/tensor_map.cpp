#include "cuda/tensor_map.h"

#include <array>
#include <string>

#include "cuda/runtime.h"
#include "octad/error.h"

namespace octad::cuda {

CUtensorMap make_tensor_map(const Matrix& matrix, int box_rows, int box_cols) {
  static const auto encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const int box_row_bytes = box_cols * matrix.element_bytes();
  const CUtensorMapSwizzle swizzle = box_row_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : box_row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                           : CU_TENSOR_MAP_SWIZZLE_32B;
  const std::array sizes{static_cast<cuuint64_t>(matrix.cols), static_cast<cuuint64_t>(matrix.rows)};
  // A lone row's stride is never used, but the driver still wants a multiple of 16.
  const cuuint64_t stride_bytes = round_up(matrix.row_stride * matrix.element_bytes(), 16);
  const std::array box{static_cast<cuuint32_t>(box_cols), static_cast<cuuint32_t>(box_rows)};
  const std::array<cuuint32_t, 2> steps{1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, matrix.element_bytes() == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 2,
             matrix.data, sizes.data(), &stride_bytes, box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw DeviceError("CUDA could not encode a tensor map: error " + std::to_string(status));
  return map;
}

void make_code_maps(CodeMaps& maps, const Matrix& codes, int box_rows) {
  const int box_cols = kBlockSize / codes.element_bytes();
  if (codes.rows >= box_rows) maps.whole = make_tensor_map(codes, box_rows, box_cols);
  if (codes.rows % box_rows != 0) maps.last = make_tensor_map(codes, static_cast<int>(codes.rows % box_rows), box_cols);
}

}  // namespace octad::cuda

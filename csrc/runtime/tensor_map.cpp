#include "runtime/tensor_map.h"

#include <stdexcept>

namespace ex {
namespace {

// Found at run time: linking libcuda would stop the module from importing on a machine without a driver.
decltype(&cuTensorMapEncodeTiled) find_encoder() {
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found;
#if CUDART_VERSION >= 12050
  const auto status =
      cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, &found);
#else
  const auto status = cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault, &found);
#endif
  check_cuda(status, "looking for the tensor-map encoder");
  if (!function) throw std::runtime_error("the NVIDIA driver has no cuTensorMapEncodeTiled; install 525 or newer");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

CUtensorMap make_tensor_map(const Device& device, const void* data, std::initializer_list<TensorMapDim> dims,
                            TensorMapFormat format) {
  static const auto encode = find_encoder();
  bind_thread(device.index);
  cuuint64_t sizes[5], byte_strides[5];
  cuuint32_t box[5], steps[5];
  cuuint32_t rank = 0;
  for (const TensorMapDim& dim : dims) {
    sizes[rank] = dim.size;
    byte_strides[rank] = dim.size == 1 ? 16 : dim.stride * format.element_bytes;  // torch gives a lone entry any stride
    box[rank] = dim.box;
    steps[rank++] = 1;
  }
  const auto type = format.element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                    : format.element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const auto swizzle = format.swizzle_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                       : format.swizzle_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                    : CU_TENSOR_MAP_SWIZZLE_NONE;
  const auto promotion = format.line_pairs ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  CUtensorMap map;
  const CUresult status = encode(&map, type, rank, const_cast<void*>(data), sizes, byte_strides + 1, box, steps,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("the driver refused a tensor map with error " + std::to_string(status));
  }
  return map;
}

}  // namespace ex

// Kernel launches, and the way from a run-time dtype to a C++ type.
#pragma once

#include <stdexcept>
#include <string>
#include <tuple>

#include "core/float16.cuh"
#include "runtime/device.h"

namespace ex {

struct LaunchShape {
  dim3 grid;
  dim3 block;
  int shared_bytes = 0;
  dim3 cluster;  // more than one block needs the sm90 tier
};

// Lets `kernel` have more than the default 48 KB of dynamic shared memory, once for each GPU.
void allow_shared_memory(const Device& device, const void* kernel, int bytes);

// Where the GPU can, the kernel may start before the one ahead of it in the stream has ended. So every kernel calls
// ptx::wait_for_inputs() before it touches memory that an unfinished kernel may use, and before it ends.
template <typename... Params, typename... Args>
void launch(void (*kernel)(Params...), const LaunchShape& shape, const Stream& stream, const Args&... args) {
  if (shape.grid.x == 0 || shape.grid.y == 0 || shape.grid.z == 0) return;
#ifndef EX_PORTABLE
  if (shape.shared_bytes > 30 << 10) {  // static shared memory counts towards the 48 KB too
    allow_shared_memory(stream.device, reinterpret_cast<const void*>(kernel), shape.shared_bytes);
  }
  cudaLaunchAttribute attributes[2];
  cudaLaunchConfig_t config{shape.grid, shape.block, static_cast<size_t>(shape.shared_bytes), stream.handle,
                            attributes};
  if (stream.device.dependent_launch) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster.x * shape.cluster.y > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {shape.cluster.x, shape.cluster.y, 1};
  }
  check_cuda(cudaLaunchKernelEx(&config, kernel, args...), "launching a kernel");
#else  // CUDA 10.2's way, which HIP shares. The portable tier needs no attributes, and no more shared memory.
  std::tuple<Params...> values(args...);
  const auto start = [&](Params&... value) {
    void* addresses[] = {&value..., nullptr};
    return cudaLaunchKernel(EX_KERNEL_HANDLE(kernel), shape.grid, shape.block, addresses, shape.shared_bytes,
                            stream.handle);
  };
  check_cuda(std::apply(start, values), "launching a kernel");
#endif
}

// Each calls body(T{}); write `[&](auto zero) { using T = decltype(zero); ... }`.
template <typename Body>
void dispatch_half(DType dtype, Body&& body) {
  if (dtype == DType::kFloat16) return body(__half{});
  if (dtype == DType::kBFloat16) return body(__nv_bfloat16{});
  throw std::logic_error("no kernel for this dtype");
}

template <typename Body>
void dispatch_float(DType dtype, Body&& body) {
  if (dtype == DType::kFloat32) return body(float{});
  dispatch_half(dtype, body);
}

}  // namespace ex

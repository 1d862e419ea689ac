#include <map>
#include <mutex>
#include <utility>

#include "runtime/launch.cuh"

namespace ex {

void allow_shared_memory(const Device& device, const void* kernel, int bytes) {
  // An older tier's code also runs on a newer card, which may have less: a T4 has less than a V100.
  if (bytes > device.shared_bytes) {
    throw std::runtime_error(std::string("this build's ") + tier_name(device.tier) + " kernel needs " +
                             std::to_string(ceil_div(bytes, 1024)) + " KB of shared memory, but this GPU has " +
                             std::to_string(device.shared_bytes >> 10) +
                             " KB; rebuild ex_kernels for it, with TORCH_CUDA_ARCH_LIST=" + device.capability);
  }
  static std::mutex mutex;
  static std::map<std::pair<const void*, int>, int> allowed;
  const std::lock_guard<std::mutex> lock(mutex);
  int& limit = allowed[{kernel, device.index}];
  if (bytes <= limit) return;  // only ever raised: another thread may be about to launch with the larger size
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
             "reserving shared memory");
  limit = bytes;
}

}  // namespace ex

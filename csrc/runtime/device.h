// What a launch needs to know about its GPU.
#pragma once

#include <string>

#include "core/types.h"

namespace ex {

// Only libportable.so has kPortable. To _C, every GPU whose calls it hands to Python is kTorch.
enum class Tier { kTorch = 0, kPortable = 60, kSm70 = 70, kSm75 = 75, kSm80 = 80, kSm90 = 90 };

constexpr int kMaxSms = 1024;

struct Device {
  int index = 0;
  Tier tier = Tier::kTorch;
  // In a test build the next four are those of the tier's own card, so that its schedules run.
  int sm_count = 0;
  int shared_bytes = 0;  // the most that one block may have
  int shared_bytes_per_sm = 0;
  int l2_bytes = 0;
  bool dependent_launch = false;
  // Whether tiles, which take one line from each of many rows, arrive faster if a miss fetches the next line too.
  bool prefers_line_pairs = false;
  std::string capability;  // "7.5"
  std::string error;       // why the GPU cannot load the kernels
};

struct Stream {
  const Device& device;
  cudaStream_t handle;
};

// Probes the GPU on first use; it must be the current one.
const Device& get_device(int index);

// Gives this thread the current GPU's context. A new thread has none until its first launch, but the driver needs one.
void bind_thread(int index);

// Throws std::runtime_error, and clears the error so that the next call works.
void check_cuda(cudaError_t status, const char* action);

const char* tier_name(Tier tier);

// The tier that a test build imitates, or kTorch in an ordinary build.
Tier test_tier();

// From probe.cu, which is compiled for the same targets as every kernel.
cudaError_t probe_attributes(cudaFuncAttributes* attributes);

}  // namespace ex

#include "runtime/device.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <stdexcept>

#include "runtime/cards.h"

#ifndef EX_TEST_TIER
#define EX_TEST_TIER 0
#endif

namespace ex {
namespace {

constexpr int kMaxDevices = 128;  // torch's device index is 8 bits with a sign

int attribute(cudaDeviceAttr name, int index) {
  int value = 0;
  check_cuda(cudaDeviceGetAttribute(&value, name, index), "reading the GPU's limits");
  return value;
}

#ifdef EX_PORTABLE

// Asks only what CUDA 10.2 and HIP can answer too.
void read_limits(Device& device, const cudaFuncAttributes&) {
  device.tier = Tier::kPortable;
  device.sm_count = attribute(cudaDevAttrMultiProcessorCount, device.index);
  device.shared_bytes = device.shared_bytes_per_sm = attribute(cudaDevAttrMaxSharedMemoryPerBlock, device.index);
  device.l2_bytes = attribute(cudaDevAttrL2CacheSize, device.index);
}

#else

// The chips TU116 and TU117 report 7.5 like the rest of Turing, so only a card's name tells that it has one.
constexpr const char* kWithoutTensorCores[] = {"GTX 16", "MX450", "MX550", "CMP 30HX", "T400", "T500",
                                               "T550",   "T600",  "T1000", "T1200",    "T2000"};

bool lacks_tensor_cores(const Device& device) {
  if (device.capability != "7.5") return false;
  cudaDeviceProp properties{};
  check_cuda(cudaGetDeviceProperties(&properties, device.index), "reading the GPU's name");
  return std::any_of(std::begin(kWithoutTensorCores), std::end(kWithoutTensorCores),
                     [&](const char* part) { return std::strstr(properties.name, part) != nullptr; });
}

// Python reads the value, and refuses a bad one.
bool another_tier_is_asked() {
  const char* asked = std::getenv("EX_KERNELS_TIER");
  return asked && *asked;
}

// The tier follows the code that the driver picked, not the card. Only sm_90a machine code has wgmma.
Tier tier_of(const cudaFuncAttributes& code) {
  if (code.ptxVersion < 75) return Tier::kSm70;
  if (code.ptxVersion < 80) return Tier::kSm75;
  return code.ptxVersion == 90 && code.binaryVersion == 90 ? Tier::kSm90 : Tier::kSm80;
}

void imitate_card(Device& device) {
  const char* asked = std::getenv("EX_KERNELS_TEST_CARD");
  const auto of_tier = [&](const Card& card) { return card.tier == device.tier; };
  const Device card = device_of_card(asked ? asked : std::find_if(std::begin(kCards), std::end(kCards), of_tier)->name);
  device.sm_count = card.sm_count;
  device.shared_bytes = std::min(device.shared_bytes, card.shared_bytes);
  device.shared_bytes_per_sm = std::min(device.shared_bytes_per_sm, card.shared_bytes_per_sm);
  device.l2_bytes = card.l2_bytes;
  if (const char* text = std::getenv("EX_KERNELS_SM_COUNT")) {
    char* end = nullptr;
    const long count = std::strtol(text, &end, 10);
    if (*end != '\0' || count < 1 || count > kMaxSms) {
      throw std::runtime_error(std::string("EX_KERNELS_SM_COUNT has value '") + text + "', but needs 1 to 1024");
    }
    device.sm_count = static_cast<int>(count);
  }
}

void read_limits(Device& device, const cudaFuncAttributes& code) {
  const int index = device.index;
  device.tier = tier_of(code);
  device.sm_count = attribute(cudaDevAttrMultiProcessorCount, index);
  device.shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, index);
  device.shared_bytes_per_sm = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, index);
  device.l2_bytes = attribute(cudaDevAttrL2CacheSize, index);
  device.capability = std::to_string(attribute(cudaDevAttrComputeCapabilityMajor, index)) + "." +
                      std::to_string(attribute(cudaDevAttrComputeCapabilityMinor, index));
  device.dependent_launch = code.ptxVersion >= 90;
  // Measured: 3% faster with the H100's five stacks of memory, and 3% slower with the H200's six.
  device.prefers_line_pairs = attribute(cudaDevAttrGlobalMemoryBusWidth, index) <= 5 * 1024;
  if (test_tier() != Tier::kTorch) imitate_card(device);
  if (another_tier_is_asked() || lacks_tensor_cores(device)) device.tier = Tier::kTorch;
}

#endif

Device probe(int index) {
  Device device;
  device.index = index;
  cudaFuncAttributes code{};
  const cudaError_t status = probe_attributes(&code);
  if (status == cudaErrorMemoryAllocation) check_cuda(status, "loading the kernels");  // may pass, so not remembered
  if (status != cudaSuccess) {
    cudaGetLastError();
    device.error = cudaGetErrorString(status);
    return device;
  }
  read_limits(device, code);
  return device;
}

}  // namespace

Device device_of_card(const std::string& name) {
  std::string known;
  for (const Card& card : kCards) {
    if (name == card.name)
      return {0, card.tier, card.sm_count, card.block_kb << 10, card.sm_kb << 10, card.l2_mb << 20};
    known += (known.empty() ? "" : ", ") + std::string(card.name);
  }
  throw std::runtime_error("the card has name '" + name + "', but needs one of " + known);
}

const Device& get_device(int index) {
  static Device devices[kMaxDevices];
  static std::atomic<bool> probed[kMaxDevices];
  static std::mutex mutex;
  if (index < 0 || index >= kMaxDevices) throw std::runtime_error("no GPU has index " + std::to_string(index));
  if (!probed[index].load(std::memory_order_acquire)) {
    const std::lock_guard<std::mutex> lock(mutex);
    if (!probed[index]) devices[index] = probe(index);
    probed[index].store(true, std::memory_order_release);
  }
  return devices[index];
}

void bind_thread(int index) {
  thread_local int bound = -1;
  if (bound != index) check_cuda(cudaSetDevice(index), "selecting the GPU");
  bound = index;
}

void check_cuda(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("CUDA error while ") + action + ": " + cudaGetErrorString(status));
}

const char* tier_name(Tier tier) {
  switch (tier) {
    case Tier::kPortable:
      return "portable";
    case Tier::kSm70:
      return "sm70";
    case Tier::kSm75:
      return "sm75";
    case Tier::kSm80:
      return "sm80";
    case Tier::kSm90:
      return "sm90";
    default:
      return "torch";
  }
}

Tier test_tier() { return static_cast<Tier>(EX_TEST_TIER); }

}  // namespace ex

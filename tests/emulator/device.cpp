// The emulated card, in place of runtime/device.cpp.
#include "runtime/device.h"

#include <stdexcept>

namespace ex {

const Device& get_device(int) {
  constexpr int kSms = 4;  // few, so that small calls reach the plans for large ones too
  static const Device device{0, Tier::kPortable, kSms, kPortableSharedBytes, 2 * kPortableSharedBytes, 1 << 20};
  return device;
}

void check_cuda(cudaError_t status, const char* action) {
  if (status) throw std::runtime_error(std::string("emulator error while ") + action + ": " + status);
}

}  // namespace ex

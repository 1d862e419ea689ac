// Usage: fake_gpu NAME MAJOR MINOR CODE
// Prints the tier that runtime/device.cpp gives a GPU that loads the machine code CODE (such as 75), or none if 0.
#include <cstdio>
#include <cstdlib>

#include "runtime/device.h"

static char** arguments;

cudaError_t ex::probe_attributes(cudaFuncAttributes* attributes) {
  attributes->ptxVersion = attributes->binaryVersion = std::atoi(arguments[4]);
  return attributes->ptxVersion ? cudaSuccess : cudaErrorNoKernelImageForDevice;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int) {
  const bool major = name == cudaDevAttrComputeCapabilityMajor, minor = name == cudaDevAttrComputeCapabilityMinor;
  *value = major || minor ? std::atoi(arguments[major ? 2 : 3]) : 1;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  std::snprintf(properties->name, sizeof(properties->name), "%s", arguments[1]);
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t) { return "no kernel image"; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }

int main(int, char** given) {
  arguments = given;
  const ex::Device& device = ex::get_device(0);
  std::printf("%s:%s", ex::tier_name(device.tier), device.error.c_str());
}

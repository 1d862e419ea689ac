#include "bindings/torch/register.h"

#include "bindings/torch/module.h"

namespace ex::boxing {

void attach(const char* name, Kernel kernel) {
  // Never deleted: the kernels stay attached as long as the process lives.
  static const TorchLibraryHandle library = [] {
    TorchLibraryHandle handle = nullptr;
    check_torch(aoti_torch_library_init_impl("ex", "CUDA", __FILE__, __LINE__, &handle), "opening the op library");
    return handle;
  }();
  check_torch(torch_library_impl(library, name, kernel, TORCH_TARGET_VERSION), "attaching a kernel");
}

void run_torch_tier(const std::string& op, const std::string& overload, StableIValue* stack) {
  const std::string twin = "ex_torch_tier::" + op;
  if (torch_call_dispatcher(twin.c_str(), overload.c_str(), stack, TORCH_TARGET_VERSION) == AOTI_TORCH_SUCCESS) return;
  const std::string failure = take_noted_failure();
  throw std::runtime_error(failure.empty() ? op + ": the torch tier failed" : failure);
}

DeviceGuard::DeviceGuard(int index) {
  check_torch(aoti_torch_create_device_guard(index, &handle_), "selecting the GPU");
}

DeviceGuard::~DeviceGuard() { aoti_torch_delete_device_guard(handle_); }

int cuda_index_of(AtenTensorHandle tensor) {
  static const int32_t cuda = aoti_torch_device_type_cuda();
  int32_t type = 0, index = -1;
  aoti_torch_get_device_type(tensor, &type);
  if (type == cuda) aoti_torch_get_device_index(tensor, &index);
  return index;
}

std::string take_string(StringHandle handle) {
  const char* data = nullptr;
  size_t length = 0;
  check_torch(torch_string_c_str(handle, &data) | torch_string_length(handle, &length), "reading a string");
  std::string text(data, length);
  torch_delete_string(handle);
  return text;
}

}  // namespace ex::boxing

#include "bindings/torch/call.h"

#include <dlfcn.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <set>
#include <stdexcept>

#include "bindings/torch/module.h"

namespace ex {
namespace {

// Found at first use, so that the module also imports beside a torch without CUDA.
cudaStream_t current_stream(int index) {
  using Getter = AOTITorchError (*)(int32_t, void**);
  static const Getter getter = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
    void* symbol = library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
    if (!symbol) throw std::runtime_error("this torch has no libtorch_cuda.so; install a CUDA build of torch");
    return reinterpret_cast<Getter>(symbol);
  }();
  void* stream = nullptr;
  check_torch(getter(index, &stream), "finding the current stream");
  return static_cast<cudaStream_t>(stream);
}

std::string span_text(int64_t low, int64_t high) { return std::to_string(low) + " to " + std::to_string(high); }

}  // namespace

std::string value_text(double value) {
  if (std::isnan(value)) return "value nan";  // Python drops its sign
  char text[32];
  std::snprintf(text, sizeof(text), "value %g", value);
  return text;
}

Call::Call(const char* op, const Device& device) : stream{device, current_stream(device.index)}, op_(op) {}

void Call::refuse(std::string_view argument, const std::string& got, const std::string& needs) const {
  throw std::runtime_error(std::string(op_) + ": " + std::string(argument) + " has " + got + ", but needs " + needs);
}

void Call::check_dtype(const char* name, const Tensor& tensor, std::initializer_list<DType> allowed) const {
  if (tensor.cuda_index() != stream.device.index) {
    refuse(name, "device " + tensor.device_name(), "cuda:" + std::to_string(stream.device.index));
  }
  if (std::find(allowed.begin(), allowed.end(), tensor.dtype()) != allowed.end()) return;
  std::string needs;
  for (const DType* dtype = allowed.begin(); dtype != allowed.end(); ++dtype) {
    needs += dtype == allowed.begin() ? "" : dtype + 1 == allowed.end() ? " or " : ", ";
    needs += dtype_name(*dtype);
  }
  refuse(name, "dtype " + tensor.dtype_name(), needs);
}

void Call::check_matrix_dtype(const char* name, const Tensor& tensor) const {
  check_float(name, tensor);
  const Tier tier = stream.device.tier;
  const bool has_bfloat16 = tier >= Tier::kSm80;
  if (tensor.dtype() == DType::kFloat16 || (has_bfloat16 && tensor.dtype() == DType::kBFloat16)) return;
  refuse(
      name, "dtype " + tensor.dtype_name(),
      std::string(has_bfloat16 ? "float16 or bfloat16" : "float16") + " on the " + tier_name(tier) + " tier; use fp16");
}

void Call::check_float(const char* name, const Tensor& tensor) const {
  check_dtype(name, tensor, {DType::kFloat16, DType::kBFloat16, DType::kFloat32});
}

void Call::check_any_float(const char* name, const Tensor& tensor) const {
  check_dtype(name, tensor, {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64});
}

void Call::check_index(const char* name, const Tensor& tensor) const {
  check_dtype(name, tensor, {DType::kInt32, DType::kInt64});
}

void Call::check_shape(const char* name, const Tensor& tensor, std::initializer_list<Extent> shape) const {
  bool matches = tensor.dim() == static_cast<int>(shape.size());
  int axis = 0;
  for (const Extent& extent : shape) {
    matches = matches && (extent.name || extent.size == tensor.size(axis));
    ++axis;
  }
  if (matches) return;
  std::string needs;
  for (const Extent& extent : shape) {
    needs += (needs.empty() ? "" : ", ") + (extent.name ? extent.name : std::to_string(extent.size));
  }
  refuse(name, "shape " + to_text(tensor.shape()), "shape [" + needs + "]");
}

void Call::check_range(const char* name, int64_t value, int64_t low, int64_t high) const {
  if (value < low || value > high) refuse(name, "value " + std::to_string(value), span_text(low, high));
}

void Call::check_float32(const char* name, double value) const {
  if (std::abs(value) <= FLT_MAX) return;
  refuse(name, value_text(value), std::isfinite(value) ? "a value that float32 can hold" : "a finite value");
}

void Call::check_limit(const char* name, int64_t count, const char* unit, int64_t limit) const {
  if (count > limit) refuse(name, std::to_string(count) + " " + unit, "at most " + std::to_string(limit));
}

void Call::check_writable(const char* name, const Tensor& tensor) const {
  if (tensor.overlaps_itself()) {
    refuse(name, "strides " + to_text(tensor.strides()), "a layout that does not overlap itself");
  }
}

bool Call::checks_values() const {
  const char* setting = std::getenv("EX_KERNELS_CHECK");
  return setting && std::string_view(setting) == "1";
}

std::vector<int64_t> Call::read_values(const Tensor& tensor) const {
  cudaStreamCaptureStatus capture;
  check_cuda(cudaStreamIsCapturing(stream.handle, &capture), "checking values");
  if (capture != cudaStreamCaptureStatusNone) {
    throw std::runtime_error(std::string(op_) +
                             ": EX_KERNELS_CHECK=1 synchronises, which a CUDA graph cannot capture; unset it");
  }
  std::vector<int64_t> values(tensor.numel());
  if (values.empty()) return values;
  const Tensor wide = empty(tensor.shape(), DType::kInt64);
  wide.copy_from(tensor);
  check_cuda(cudaMemcpyAsync(values.data(), wide.data(), values.size() * 8, cudaMemcpyDeviceToHost, stream.handle),
             "checking values");
  check_cuda(cudaStreamSynchronize(stream.handle), "checking values");
  return values;
}

void Call::check_values(const char* name, const Tensor& tensor, int64_t low, int64_t high) const {
  if (!checks_values()) return;
  for (const int64_t value : read_values(tensor)) check_range(name, value, low, high);
}

Tensor Call::empty(const Shape& shape, DType dtype) const {
  static const int32_t cuda = aoti_torch_device_type_cuda();
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(shape.size(), shape.data(), dense_strides(shape).data(), torch_dtype_of(dtype), cuda,
                               stream.device.index, &handle) != AOTI_TORCH_SUCCESS) {
    // The stable interface drops torch's own exception. Programs that retry look for these words.
    throw std::runtime_error(std::string(op_) + ": CUDA out of memory. Could not allocate " + dtype_name(dtype) + " " +
                             to_text(shape) + " on cuda:" + std::to_string(stream.device.index));
  }
  return Tensor(handle);
}

Tensor Call::scratch(int64_t bytes) const { return empty({ceil_div(bytes, 4)}, DType::kInt32); }

void Call::fill_with_zeros(const Tensor& contiguous) const {
  const size_t bytes = contiguous.numel() * contiguous.element_bytes();
  if (bytes > 0) check_cuda(cudaMemsetAsync(contiguous.data(), 0, bytes, stream.handle), "zeroing a tensor");
}

Tensor Call::contiguous(const Tensor& tensor) const {
  return tensor.is_contiguous() ? tensor : contiguous_copy(tensor);
}

Tensor Call::contiguous_copy(const Tensor& tensor) const {
  Tensor copy = empty(tensor.shape(), tensor.dtype());
  copy.copy_from(tensor);
  return copy;
}

Tensor Call::padded_copy(const Tensor& tensor) const {
  Shape shape = tensor.shape();
  shape.back() = round_up(shape.back(), 16 / tensor.element_bytes());
  Tensor padded = empty(shape, tensor.dtype());
  if (shape.back() != tensor.size(-1)) fill_with_zeros(padded);
  padded.view(tensor.shape(), dense_strides(shape)).copy_from(tensor);
  return padded;
}

void Call::warn_of_copy(const char* name, const Tensor& tensor, const char* remedy) const {
  static std::mutex mutex;
  static std::set<std::string> warned;
  copied_ = true;
  const std::string subject = std::string(op_) + ": " + name;
  {
    const std::lock_guard<std::mutex> lock(mutex);
    if (!warned.insert(subject).second) return;
  }
  warn_in_python(subject + " is copied on every call, which is slow: it has shape " + to_text(tensor.shape()) +
                 " and strides " + to_text(tensor.strides()) + ". " + remedy);
}

}  // namespace ex

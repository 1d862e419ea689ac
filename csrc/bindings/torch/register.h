// Attaches C++ functions to the schemas that Python defines:
//
//   Tensor hgemm(const Call& call, const Tensor& a, const Tensor& b);
//   const CudaOp<hgemm> hgemm_op("hgemm");
//
// Parameters are Tensor, int64_t, double, bool and std::string, or a std::optional of the first or the last.
// Results are void, Tensor or a std::tuple of them.
#pragma once

#include <cstring>
#include <optional>
#include <stdexcept>
#include <tuple>
#include <utility>

#include "bindings/torch/call.h"

namespace ex {
namespace boxing {

using Kernel = void (*)(StableIValue*, uint64_t, uint64_t);

void attach(const char* name, Kernel kernel);

// Runs the op's twin in the namespace ex_torch_tier; it takes over the stack.
void run_torch_tier(const std::string& op, const std::string& overload, StableIValue* stack);

// Makes a GPU current until the end of the scope.
class DeviceGuard {
 public:
  explicit DeviceGuard(int index);
  DeviceGuard(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  DeviceGuardHandle handle_ = nullptr;
};

template <typename T>
T read(StableIValue value) {
  T result;
  std::memcpy(&result, &value, sizeof(T));
  return result;
}

int cuda_index_of(AtenTensorHandle tensor);
std::string take_string(StringHandle handle);

// The stack owns its values until they are taken.
template <typename T>
T take(StableIValue value) {
  if constexpr (std::is_same_v<T, Tensor>) {
    return Tensor(read<AtenTensorHandle>(value));
  } else if constexpr (std::is_same_v<T, std::optional<Tensor>> || std::is_same_v<T, std::optional<std::string>>) {
    const StableIValue* box = read<StableIValue*>(value);
    if (!box) return std::nullopt;
    const StableIValue inner = *box;
    delete box;
    return take<typename T::value_type>(inner);
  } else if constexpr (std::is_same_v<T, std::string>) {
    return take_string(read<StringHandle>(value));
  } else {
    static_assert(std::is_same_v<T, int64_t> || std::is_same_v<T, double> || std::is_same_v<T, bool>,
                  "not a type that a schema can pass");
    return read<T>(value);
  }
}

template <typename T>
int peek_cuda_index(StableIValue value) {
  if constexpr (std::is_same_v<T, Tensor>) return cuda_index_of(read<AtenTensorHandle>(value));
  if constexpr (std::is_same_v<T, std::optional<Tensor>>) {
    if (const StableIValue* box = read<StableIValue*>(value)) return peek_cuda_index<Tensor>(*box);
  }
  return -1;
}

// torch passes None for a required tensor as an undefined one.
template <typename T>
bool peek_missing(StableIValue value) {
  bool defined = true;
  if constexpr (std::is_same_v<T, Tensor>) aoti_torch_is_defined(read<AtenTensorHandle>(value), &defined);
  return !defined;
}

inline void give(StableIValue* stack, Tensor tensor) { *stack = reinterpret_cast<uintptr_t>(tensor.release()); }

template <typename... Tensors>
void give(StableIValue* stack, std::tuple<Tensors...> tensors) {
  std::apply([&](auto&... tensor) { (give(stack++, std::move(tensor)), ...); }, tensors);
}

template <typename Result, typename... Params, size_t... kIndex>
void run(Result (*function)(const Call&, Params...), const std::string& op, const std::string& overload,
         StableIValue* stack, std::index_sequence<kIndex...>) {
  // The twin knows the arguments' names, and refuses the call.
  if ((peek_missing<std::decay_t<Params>>(stack[kIndex]) || ...)) return run_torch_tier(op, overload, stack);
  int index = -1;  // of the first argument on a GPU; the dispatcher saw one
  ((index = index >= 0 ? index : peek_cuda_index<std::decay_t<Params>>(stack[kIndex])), ...);
  const DeviceGuard guard(index);
  const Device& device = get_device(index);
  if (device.tier == Tier::kTorch) return run_torch_tier(op, overload, stack);
  const std::tuple<std::decay_t<Params>...> arguments{take<std::decay_t<Params>>(stack[kIndex])...};
  const Call call(op.c_str(), device);
  if constexpr (std::is_void_v<Result>) {
    function(call, std::get<kIndex>(arguments)...);
  } else {
    give(stack, function(call, std::get<kIndex>(arguments)...));
  }
}

template <typename Result, typename... Params>
constexpr size_t count_params(Result (*)(const Call&, Params...)) {
  return sizeof...(Params);
}

}  // namespace boxing

// kAlias tells apart several names for one function.
template <auto kFunction, int kAlias = 0>
class CudaOp {
 public:
  explicit CudaOp(const char* op, const char* overload = "") {
    names() = {op, overload};
    boxing::attach((names().first + (*overload ? "." : "") + overload).c_str(), boxed);
  }

 private:
  static std::pair<std::string, std::string>& names() {
    static std::pair<std::string, std::string> names;
    return names;
  }

  static void boxed(StableIValue* stack, uint64_t arguments, uint64_t) {
    constexpr size_t kParams = boxing::count_params(kFunction);
    if (arguments != kParams) throw std::logic_error(names().first + ": the schema and _C are of different versions");
    boxing::run(kFunction, names().first, names().second, stack, std::make_index_sequence<kParams>());
  }
};

}  // namespace ex

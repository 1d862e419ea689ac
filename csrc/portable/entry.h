// Makes a C entry point of a C++ function, for ex_kernels/portable/library.py to call:
//
//   void scale_rows(const Launch& call, TensorView out, TensorView x, double factor);
//   EX_PORTABLE_ENTRY(scale_rows)
//
// Parameters are TensorView, int, int64_t, bool, float and double. Python has checked the arguments, and has made the
// copies that the kernels need.
#pragma once

#include <cstdio>
#include <cstring>
#include <stdexcept>
#include <tuple>
#include <type_traits>

#include "portable/tensor.h"
#include "runtime/device.h"

namespace ex::portable {

// Gives memory that lasts for the work that this call queues, on a 16-byte boundary; or null.
using Allocate = void* (*)(int64_t bytes);

class Launch {
 public:
  Launch(const Stream& stream, Allocate allocate) : stream(stream), allocate_(allocate) {}

  template <typename T = void>
  T* scratch(int64_t bytes) const {
    if (bytes == 0) return nullptr;
    void* const memory = allocate_(bytes);
    if (!memory) throw std::runtime_error("no memory for the scratch");
    return static_cast<T*>(memory);
  }

  const Stream stream;

 private:
  Allocate allocate_;
};

// The arguments, in 64-bit words. Each is its Kind and then: nothing; an integer; a double's bits; or a tensor's
// address, DType, number of axes, sizes and strides.
class Arguments {
 public:
  enum Kind { kEnd, kNone, kInteger, kReal, kTensor };

  explicit Arguments(const int64_t* words) : next_(words) {}

  template <typename T>
  T take() {
    if constexpr (std::is_same_v<T, TensorView>) {
      if (*next_ == kNone) return ++next_, TensorView();
      expect(kTensor);
      const int64_t* const words = next_;
      const int dim = static_cast<int>(words[2]);
      next_ += 3 + 2 * dim;
      return {reinterpret_cast<void*>(words[0]), static_cast<DType>(words[1]), dim, words + 3, words + 3 + dim};
    } else if constexpr (std::is_floating_point_v<T>) {
      if (*next_ == kInteger) return static_cast<T>(take<int64_t>());
      expect(kReal);
      double value;
      std::memcpy(&value, next_++, sizeof(value));
      return static_cast<T>(value);
    } else {
      expect(kInteger);
      return static_cast<T>(*next_++);
    }
  }

  void expect(Kind kind) {
    if (*next_++ != kind) throw std::logic_error("the Python code and the compiled kernels are of different versions");
  }

 private:
  const int64_t* next_;
};

// Returns null, or the error's text, which lasts until this thread's next call.
template <typename... Params>
const char* enter(void (*function)(const Launch&, Params...), int device, void* stream, Allocate allocate,
                  const int64_t* words) {
  static thread_local char error[512];
  try {
    Arguments arguments(words);
    const std::tuple<std::decay_t<Params>...> values{arguments.take<std::decay_t<Params>>()...};
    arguments.expect(Arguments::kEnd);
    const Launch call({get_device(device), static_cast<cudaStream_t>(stream)}, allocate);
    std::apply([&](const auto&... value) { function(call, value...); }, values);
    return nullptr;
  } catch (const std::exception& failure) {
    std::snprintf(error, sizeof(error), "%s", failure.what());
    return error;
  }
}

}  // namespace ex::portable

// Stands in a named namespace, since an anonymous one would hide the symbol.
#define EX_PORTABLE_ENTRY(function)                                                        \
  extern "C" __attribute__((visibility("default"))) const char* ex_portable_##function(    \
      int device, void* stream, ::ex::portable::Allocate allocate, const int64_t* words) { \
    return ::ex::portable::enter(function, device, stream, allocate, words);               \
  }

// Plain types that the bindings fill and the kernels read.
#pragma once

#include <cstdint>

#include "core/platform.h"

namespace ex {

enum class DType { kFloat16, kBFloat16, kFloat32, kFloat64, kInt32, kInt64, kUInt8, kFloat8, kOther };

template <typename A, typename B>
EX_HOST_DEVICE constexpr auto ceil_div(A value, B divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename A, typename B>
EX_HOST_DEVICE constexpr auto round_up(A value, B multiple) {
  return ceil_div(value, multiple) * multiple;
}

// The shared memory that a block may have on every card of a tier.
template <int kTier>
constexpr int kMaxSharedBytes = (kTier == 70   ? 96
                                 : kTier == 75 ? 64
                                 : kTier == 80 ? 99
                                               : 227)
                                << 10;

constexpr int kPortableSharedBytes = 32 << 10;

// A strided vector of int32 or int64. The width is a run-time value, which halves the kernel count.
struct IndexView {
  void* data = nullptr;
  int64_t stride = 1;
  bool wide = false;

  EX_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  EX_HOST_DEVICE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i * stride] : static_cast<const int32_t*>(data)[i * stride];
  }

  // The low (0) or high (1) half of entry i.
  EX_HOST_DEVICE int word(int64_t i, int half) const {
    return static_cast<const int32_t*>(data)[i * stride * (wide ? 2 : 1) + half];
  }

  // Entry i if it lies in [0, limit), else -1. Compares before it narrows, so 2^32 does not pass for 0.
  EX_HOST_DEVICE int in_range(int64_t i, int64_t limit) const {
    const int64_t value = (*this)[i];
    return value >= 0 && value < limit ? static_cast<int>(value) : -1;
  }

  EX_HOST_DEVICE int clamped(int64_t i, int low, int high) const {
    const int64_t value = (*this)[i];
    return value < low ? low : value > high ? high : static_cast<int>(value);
  }

  EX_HOST_DEVICE void set(int64_t i, int64_t value) const {
    if (wide) {
      static_cast<int64_t*>(data)[i * stride] = value;
    } else {
      static_cast<int32_t*>(data)[i * stride] = static_cast<int32_t>(value);
    }
  }

  // The same view, begun `elements` further on in memory: one row of a table.
  EX_HOST_DEVICE IndexView shifted(int64_t elements) const {
    return {static_cast<char*>(data) + elements * (wide ? 8 : 4), stride, wide};
  }
};

// A strided vector of any floating-point type; core/numeric.cuh reads it.
struct FloatView {
  void* data = nullptr;
  int64_t stride = 1;
  DType dtype = DType::kFloat32;

  EX_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
};

}  // namespace ex

// A tensor as Python describes it to a C entry point. It owns nothing, and lasts for the call.
#pragma once

#include "core/heads_view.h"

namespace ex::portable {

class TensorView {
 public:
  TensorView() = default;  // stands for None
  TensorView(void* data, DType dtype, int dim, const int64_t* sizes, const int64_t* strides)
      : data_(data), dtype_(dtype), dim_(dim), sizes_(sizes), strides_(strides) {}

  explicit operator bool() const { return sizes_ != nullptr; }

  template <typename T = void>
  T* data() const {
    return static_cast<T*>(data_);
  }

  DType dtype() const { return dtype_; }
  int dim() const { return dim_; }

  // A negative axis counts from the end. Python's checks keep a size within an int. None has only zeros.
  int size(int axis) const { return static_cast<int>(wide_size(axis)); }
  int64_t wide_size(int axis) const { return *this ? sizes_[axis < 0 ? axis + dim_ : axis] : 0; }
  int64_t stride(int axis) const { return *this ? strides_[axis < 0 ? axis + dim_ : axis] : 0; }

  int64_t numel() const {
    int64_t count = *this ? 1 : 0;
    for (int axis = 0; axis < dim_; ++axis) count *= sizes_[axis];
    return count;
  }

  int element_bytes() const {
    if (dtype_ == DType::kFloat64 || dtype_ == DType::kInt64) return 8;
    if (dtype_ == DType::kFloat32 || dtype_ == DType::kInt32) return 4;
    return dtype_ == DType::kFloat16 || dtype_ == DType::kBFloat16 ? 2 : 1;
  }

  // Whether every row along the last axis is dense and starts on a 16-byte boundary.
  bool has_aligned_rows() const {
    if (numel() == 0) return true;
    for (int axis = 0; axis < dim_; ++axis) {
      const bool fits = axis == dim_ - 1 ? strides_[axis] == 1 : strides_[axis] * element_bytes() % 16 == 0;
      if (sizes_[axis] != 1 && !fits) return false;
    }
    return reinterpret_cast<uintptr_t>(data_) % 16 == 0;
  }

  // Along the last axis.
  IndexView indices() const { return {data_, dim_ ? stride(-1) : 1, dtype_ == DType::kInt64}; }
  FloatView floats() const { return *this ? FloatView{data_, dim_ ? stride(-1) : 1, dtype_} : FloatView{}; }

  // Of [outer, heads, size] or [outer, heads, inner, size].
  HeadsView heads() const {
    return *this ? HeadsView{data_, stride(0), stride(1), dim_ == 4 ? stride(2) : 0, stride(-1)} : HeadsView{};
  }

 private:
  void* data_ = nullptr;
  DType dtype_ = DType::kOther;
  int dim_ = 0;
  const int64_t* sizes_ = nullptr;
  const int64_t* strides_ = nullptr;
};

template <typename... Views>
bool have_aligned_rows(const Views&... views) {
  return (views.has_aligned_rows() && ...);
}

}  // namespace ex::portable

// A tensor behind torch's stable C interface, with its metadata read once.
#pragma once

#include <torch/csrc/stable/c/shim.h>

#include <initializer_list>
#include <string>
#include <vector>

#include "core/types.h"

namespace ex {

using Shape = std::vector<int64_t>;

class Tensor {
 public:
  explicit Tensor(AtenTensorHandle owned);
  Tensor(const Tensor& other);  // another handle to the same tensor
  Tensor(Tensor&& other) noexcept;
  Tensor& operator=(Tensor other) noexcept;
  ~Tensor();

  AtenTensorHandle handle() const { return state_.handle; }
  AtenTensorHandle release();

  int dim() const { return static_cast<int>(state_.dim); }
  // A negative axis counts from the end.
  int64_t size(int axis) const { return state_.sizes[axis < 0 ? axis + dim() : axis]; }
  int64_t stride(int axis) const { return state_.strides[axis < 0 ? axis + dim() : axis]; }
  Shape shape() const { return {state_.sizes, state_.sizes + dim()}; }
  Shape strides() const { return {state_.strides, state_.strides + dim()}; }
  int64_t numel() const;
  DType dtype() const { return state_.dtype; }
  int32_t torch_dtype() const { return state_.torch_dtype; }
  int element_bytes() const;
  int cuda_index() const { return state_.cuda_index; }  // -1 on any other kind of device

  template <typename T = void>
  T* data() const {
    return static_cast<T*>(state_.data);
  }

  bool is_contiguous() const;
  // Whether every row along `axis` is dense and starts on a 16-byte boundary.
  bool has_aligned_rows(int axis = -1) const;
  bool overlaps_itself() const;

  // The same memory, from the same first element.
  Tensor view(const Shape& sizes, const Shape& strides) const;
  // Converts the dtype too. Queued on the current stream.
  void copy_from(const Tensor& source) const;

  // Along one axis; the tensor is int32 or int64, or of a floating-point type.
  IndexView indices(int axis = -1) const { return {data(), dim() ? stride(axis) : 1, dtype() == DType::kInt64}; }
  FloatView floats(int axis = -1) const { return {data(), dim() ? stride(axis) : 1, dtype()}; }

  std::string dtype_name() const;
  std::string device_name() const;

 private:
  struct State {
    AtenTensorHandle handle = nullptr;
    void* data = nullptr;
    int64_t dim = 0;
    int64_t* sizes = nullptr;
    int64_t* strides = nullptr;
    int32_t torch_dtype = 0;
    int32_t cuda_index = -1;
    DType dtype = DType::kOther;
  } state_;
};

int32_t torch_dtype_of(DType dtype);
const char* dtype_name(DType dtype);

Shape dense_strides(const Shape& shape);

// "[2, 3]"
std::string to_text(const Shape& shape);

// Throws unless a call into torch succeeded.
void check_torch(AOTITorchError status, const char* action);

}  // namespace ex

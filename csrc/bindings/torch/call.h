// One call of an op on a GPU: its stream, its argument checks and its allocations.
#pragma once

#include <string_view>

#include "bindings/torch/tensor.h"
#include "runtime/device.h"

namespace ex {

// Sizes that kernels keep in 32 bits stay below this, which leaves room to round them up to a tile.
constexpr int64_t kMaxCount = (int64_t{1} << 31) - (1 << 20) - 1;

// One expected size: a number, or a name such as "K" that any size matches.
struct Extent {
  Extent(int64_t size) : size(size) {}
  Extent(int size) : size(size) {}
  Extent(const char* name) : name(name) {}
  int64_t size = -1;
  const char* name = nullptr;
};

// "value 0.5", spelt as Python does.
std::string value_text(double value);

class Call {
 public:
  Call(const char* op, const Device& device);

  const Stream stream;

  // Throws "OP: ARGUMENT has GOT, but needs NEEDS".
  [[noreturn]] void refuse(std::string_view argument, const std::string& got, const std::string& needs) const;

  // Each dtype check also checks that the tensor is on this call's GPU.
  void check_dtype(const char* name, const Tensor& tensor, std::initializer_list<DType> allowed) const;
  void check_matrix_dtype(const char* name, const Tensor& tensor) const;  // what this tier's tensor cores take
  void check_float(const char* name, const Tensor& tensor) const;         // float16, bfloat16 or float32
  void check_any_float(const char* name, const Tensor& tensor) const;     // float64 too
  void check_index(const char* name, const Tensor& tensor) const;         // int32 or int64
  void check_shape(const char* name, const Tensor& tensor, std::initializer_list<Extent> shape) const;
  void check_range(const char* name, int64_t value, int64_t low, int64_t high) const;
  void check_float32(const char* name, double value) const;  // stays finite in the kernels' arithmetic
  // Refuses "ARGUMENT has COUNT UNIT, but needs at most LIMIT".
  void check_limit(const char* name, int64_t count, const char* unit, int64_t limit = kMaxCount) const;
  void check_writable(const char* name, const Tensor& tensor) const;  // does not overlap itself

  // Whether EX_KERNELS_CHECK=1 asks for values on the device to be checked.
  bool checks_values() const;
  // An index tensor's values in row-major order. Synchronises.
  std::vector<int64_t> read_values(const Tensor& tensor) const;
  // Under EX_KERNELS_CHECK=1, refuses an entry outside [low, high].
  void check_values(const char* name, const Tensor& tensor, int64_t low, int64_t high) const;

  Tensor empty(const Shape& shape, DType dtype) const;
  Tensor scratch(int64_t bytes) const;  // garbage, on a 16-byte boundary
  void fill_with_zeros(const Tensor& contiguous) const;
  Tensor contiguous(const Tensor& tensor) const;  // itself if it can be
  Tensor contiguous_copy(const Tensor& tensor) const;
  // A copy whose rows are padded with zeros to whole 16-byte chunks; it has the padded shape.
  Tensor padded_copy(const Tensor& tensor) const;
  // Warns, once for each op and argument, that a layout costs a copy of something large.
  void warn_of_copy(
      const char* name, const Tensor& tensor,
      const char* remedy = "Rows that are dense, 16-byte aligned and a multiple of 8 long need no copy.") const;
  bool has_warned_of_copy() const { return copied_; }  // or would have, were it the first

 private:
  const char* op_;
  mutable bool copied_ = false;
};

}  // namespace ex

#include "bindings/torch/tensor.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <utility>

namespace ex {
namespace {

struct KnownDType {
  int32_t code;
  DType dtype;
  const char* name;
  int bytes;
};

// The first eight are in the order of DType; the rest only lend their names to error messages.
const std::vector<KnownDType>& known_dtypes() {
  static const std::vector<KnownDType> table{
      {aoti_torch_dtype_float16(), DType::kFloat16, "float16", 2},
      {aoti_torch_dtype_bfloat16(), DType::kBFloat16, "bfloat16", 2},
      {aoti_torch_dtype_float32(), DType::kFloat32, "float32", 4},
      {aoti_torch_dtype_float64(), DType::kFloat64, "float64", 8},
      {aoti_torch_dtype_int32(), DType::kInt32, "int32", 4},
      {aoti_torch_dtype_int64(), DType::kInt64, "int64", 8},
      {aoti_torch_dtype_uint8(), DType::kUInt8, "uint8", 1},
      {aoti_torch_dtype_float8_e4m3fn(), DType::kFloat8, "float8_e4m3fn", 1},
      {aoti_torch_dtype_int8(), DType::kOther, "int8", 1},
      {aoti_torch_dtype_int16(), DType::kOther, "int16", 2},
      {aoti_torch_dtype_bool(), DType::kOther, "bool", 1},
      {aoti_torch_dtype_float8_e5m2(), DType::kOther, "float8_e5m2", 1},
      {aoti_torch_dtype_complex64(), DType::kOther, "complex64", 8},
  };
  return table;
}

const KnownDType& find_dtype(int32_t code) {
  static const KnownDType unknown{-1, DType::kOther, "of another kind", 1};
  for (const KnownDType& known : known_dtypes()) {
    if (known.code == code) return known;
  }
  return unknown;
}

AtenTensorHandle duplicate(AtenTensorHandle handle) {
  AtenTensorHandle copy = nullptr;
  check_torch(aoti_torch_new_tensor_handle(handle, &copy), "sharing a tensor");
  return copy;
}

// Whether index steps along axes [0, count), not all zero unless `moved`, can add up to `distance`.
bool reaches(const std::vector<std::pair<int64_t, int64_t>>& axes, size_t count, int64_t distance, bool moved) {
  if (count == 0) return moved && distance == 0;
  int64_t span = 0;
  for (size_t i = 0; i + 1 < count; ++i) span += axes[i].first * (axes[i].second - 1);
  const auto [stride, size] = axes[count - 1];
  const int64_t first = std::max(moved ? 1 - size : 0, (distance - span) / stride - 1);
  const int64_t last = std::min(size - 1, (distance + span) / stride + 1);
  for (int64_t steps = first; steps <= last; ++steps) {
    const int64_t rest = distance - steps * stride;
    if (std::abs(rest) <= span && reaches(axes, count - 1, rest, moved || steps != 0)) return true;
  }
  return false;
}

}  // namespace

Tensor::Tensor(AtenTensorHandle owned) {
  static const int32_t cuda = aoti_torch_device_type_cuda();
  state_.handle = owned;
  int32_t device_type = 0;
  const AOTITorchError status =
      aoti_torch_get_dim(owned, &state_.dim) | aoti_torch_get_sizes(owned, &state_.sizes) |
      aoti_torch_get_strides(owned, &state_.strides) | aoti_torch_get_dtype(owned, &state_.torch_dtype) |
      aoti_torch_get_device_type(owned, &device_type) | aoti_torch_get_data_ptr(owned, &state_.data);
  if (status != AOTI_TORCH_SUCCESS) aoti_torch_delete_tensor_object(owned);
  check_torch(status, "reading a tensor's layout");
  if (device_type == cuda) aoti_torch_get_device_index(owned, &state_.cuda_index);
  state_.dtype = find_dtype(state_.torch_dtype).dtype;
}

Tensor::Tensor(const Tensor& other) : state_(other.state_) { state_.handle = duplicate(other.handle()); }

Tensor::Tensor(Tensor&& other) noexcept : state_(other.state_) { other.state_.handle = nullptr; }

Tensor& Tensor::operator=(Tensor other) noexcept {
  std::swap(state_, other.state_);
  return *this;
}

Tensor::~Tensor() {
  if (state_.handle) aoti_torch_delete_tensor_object(state_.handle);
}

AtenTensorHandle Tensor::release() { return std::exchange(state_.handle, nullptr); }

int64_t Tensor::numel() const {
  return std::accumulate(state_.sizes, state_.sizes + dim(), int64_t{1}, std::multiplies<>());
}

int Tensor::element_bytes() const { return find_dtype(state_.torch_dtype).bytes; }

bool Tensor::is_contiguous() const {
  int64_t expected = 1;
  for (int axis = dim() - 1; axis >= 0; --axis) {
    if (size(axis) != 1 && stride(axis) != expected) return numel() == 0;
    expected *= size(axis);
  }
  return true;
}

bool Tensor::has_aligned_rows(int axis) const {
  if (numel() == 0) return true;
  if (axis < 0) axis += dim();
  if (reinterpret_cast<uintptr_t>(data()) % 16 != 0) return false;
  const int bytes = element_bytes();
  for (int other = 0; other < dim(); ++other) {
    if (size(other) != 1 && (other == axis ? stride(other) != 1 : stride(other) * bytes % 16 != 0)) return false;
  }
  return true;
}

bool Tensor::overlaps_itself() const {
  if (is_contiguous()) return false;
  std::vector<std::pair<int64_t, int64_t>> axes;  // stride, size
  for (int axis = 0; axis < dim(); ++axis) {
    if (size(axis) == 1) continue;
    if (stride(axis) == 0) return true;
    axes.emplace_back(stride(axis), size(axis));
  }
  std::sort(axes.begin(), axes.end());
  return reaches(axes, axes.size(), 0, false);
}

Tensor Tensor::view(const Shape& sizes, const Shape& strides) const {
  AtenTensorHandle result = nullptr;
  check_torch(aoti_torch__reinterpret_tensor(handle(), sizes.size(), sizes.data(), strides.data(), 0, &result),
              "making a view");
  return Tensor(result);
}

void Tensor::copy_from(const Tensor& source) const {
  check_torch(aoti_torch_copy_(handle(), source.handle(), 0), "copying a tensor");
}

std::string Tensor::dtype_name() const { return find_dtype(state_.torch_dtype).name; }

std::string Tensor::device_name() const {
  if (cuda_index() >= 0) return "cuda:" + std::to_string(cuda_index());
  int32_t type = 0;
  aoti_torch_get_device_type(handle(), &type);
  return type == aoti_torch_device_type_cpu() ? "cpu" : "of another kind";
}

int32_t torch_dtype_of(DType dtype) { return known_dtypes()[static_cast<int>(dtype)].code; }
const char* dtype_name(DType dtype) { return known_dtypes()[static_cast<int>(dtype)].name; }

Shape dense_strides(const Shape& shape) {
  Shape strides(shape.size());
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return strides;
}

std::string to_text(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

void check_torch(AOTITorchError status, const char* action) {
  if (status != AOTI_TORCH_SUCCESS) throw std::runtime_error(std::string("torch failed while ") + action);
}

}  // namespace ex

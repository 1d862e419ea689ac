#include "bindings/ops/packed_weight.h"

#include <iterator>
#include <set>

namespace ex {
namespace {

constexpr int kPitchMultiple = 16;

// Of the smallest group size that cuts K into this many, or 0.
int group_shift(int64_t size_k, int64_t groups) {
  for (int shift = 5; shift <= 7; ++shift) {
    if (ceil_div(size_k, 1 << shift) == groups) return shift;
  }
  return 0;
}

// Contiguous and aligned, with axis 2 padded by zeros to a multiple of `multiple`.
void make_readable(const Call& call, const std::string& name, Tensor& tensor, int multiple) {
  const bool aligned = reinterpret_cast<uintptr_t>(tensor.data()) % 16 == 0;
  if (tensor.numel() == 0 || (tensor.is_contiguous() && aligned && tensor.size(2) % multiple == 0)) return;
  call.warn_of_copy(name.c_str(), tensor,
                    "A packed weight needs no copy if its tensors are contiguous and N is a multiple of 16.");
  Shape shape = tensor.shape();
  shape[2] = round_up(shape[2], multiple);
  const Tensor padded = zeros(call, shape, tensor.dtype());
  padded.view(tensor.shape(), padded.strides()).copy_from(tensor);
  tensor = padded;
}

}  // namespace

Format format_named(const Call& call, const std::string& argument, const std::string& name) {
  if (const auto format = find_format(name); format && format != Format::kPlain) return *format;
  std::set<std::string> names;
  for (size_t i = 1; i < std::size(kFormats); ++i) names.insert(kFormats[i].name);
  std::string needs;
  for (const std::string& known : names) {
    needs += (needs.empty() ? "\"" : known == *names.rbegin() ? " or \"" : ", \"") + known + "\"";
  }
  call.refuse(argument, "value \"" + name + "\"", needs);
}

void check_whole_runs(const Call& call, const char* name, const Tensor& x, const char* letter) {
  if (x.size(-1) % 32 != 0)
    call.refuse(name, "shape " + to_text(x.shape()), letter + std::string(" to be a multiple of 32"));
}

void PackedWeight::check_codes(const Call& call, Extent experts, Extent rows, int64_t size_k) {
  const std::string name = prefix + codes_name;
  format = format_named(call, prefix + "format", format_name);
  call.check_dtype(name.c_str(), codes, {DType::kInt32});
  check_matrix(call, name.c_str(), codes, {experts, rows, size_k * info_of(format).bits / 32});
  check_expert_count(call, name.c_str(), codes.size(0));
}

void PackedWeight::check_scales(const Call& call, DType activations) const {
  const FormatInfo info = info_of(format);
  const int64_t experts = codes.size(0), rows = codes.size(1), size_k = codes.size(2) * 32 / info.bits;
  std::string name = prefix + "scales";
  call.check_dtype(name.c_str(), scales, {info.scale_dtype == DType::kOther ? activations : info.scale_dtype});
  const Extent groups = info.fixed_group ? Extent(size_k / info.fixed_group) : Extent("K/g");
  const int parts = info.scale_bytes / scales.element_bytes();
  parts > 1 ? call.check_shape(name.c_str(), scales, {experts, groups, rows, parts})
            : call.check_shape(name.c_str(), scales, {experts, groups, rows});
  if (!group_shift(size_k, scales.size(1))) {
    call.refuse(name, std::to_string(scales.size(1)) + " groups for K = " + std::to_string(size_k),
                "groups of 32, 64 or 128");
  }
  if (zeros) {
    name = prefix + "zeros";
    if (!info.default_zero) call.refuse(name, "a tensor", "None in format " + format_name);
    call.check_dtype(name.c_str(), *zeros, {DType::kUInt8});
    call.check_shape(name.c_str(), *zeros, {experts, scales.size(1), rows});
  }
  if (!global_scales && !info.has_global_scales) return;
  name = prefix + "global_scales";
  if (!global_scales) call.refuse(name, "value None", "a tensor in format " + format_name);
  if (!info.has_global_scales) call.refuse(name, "a tensor", "None in format " + format_name);
  call.check_dtype(name.c_str(), *global_scales, {DType::kFloat32});
  call.check_shape(name.c_str(), *global_scales, {experts, "M"});
  if (global_scales->size(1) == 0 || rows % global_scales->size(1) != 0) {
    call.refuse(name, "shape " + to_text(global_scales->shape()), "an M that divides N = " + std::to_string(rows));
  }
}

Projection PackedWeight::projection(const Call& call) {
  make_readable(call, prefix + codes_name, codes, 1);
  make_readable(call, prefix + "scales", scales, kPitchMultiple);
  if (zeros) make_readable(call, prefix + "zeros", *zeros, kPitchMultiple);
  const int rows = static_cast<int>(codes.size(1)), groups = static_cast<int>(scales.size(1));
  const int64_t row_elements = 2 * codes.size(2);
  Projection w{rows,
               static_cast<int>(row_elements * 16 / info_of(format).bits),
               {codes.data(), rows * row_elements, row_elements}};
  w.format = format;
  w.scaling = {scales.data(), zeros ? zeros->data<uint8_t>() : nullptr, group_shift(w.size_k, groups), groups,
               static_cast<int>(scales.size(2))};
  if (global_scales && rows > 0) {
    if (!global_scales->is_contiguous()) global_scales = call.contiguous_copy(*global_scales);
    w.scaling.global = global_scales->data<float>();
    w.scaling.matrices = static_cast<int>(global_scales->size(1));
    w.scaling.matrix_rows = Divisor(rows / w.scaling.matrices);
  }
  return w;
}

}  // namespace ex

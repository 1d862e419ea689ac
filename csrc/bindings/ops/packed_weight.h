// A packed weight as the ops take it. ex_kernels/quant/checks.py has the same checks.
#pragma once

#include <optional>

#include "bindings/ops/operands.h"

namespace ex {

using OptionalTensor = std::optional<Tensor>;

struct PackedWeight {
  std::string prefix;  // of the arguments' names
  std::string format_name;
  Tensor codes, scales;
  OptionalTensor zeros, global_scales;
  const char* codes_name = "codes";
  Format format = Format::kPlain;  // set by the checks

  // In this order. K is a multiple of 32.
  void check_codes(const Call& call, Extent experts, Extent rows, int64_t size_k);
  void check_scales(const Call& call, DType activations) const;

  // Replaces tensors that the kernels cannot read by copies, with a warning.
  Projection projection(const Call& call);
};

// Refuses a name that is not that of a packed format.
Format format_named(const Call& call, const std::string& argument, const std::string& name);

// Refuses a last size that is no multiple of 32, and calls it `letter`.
void check_whole_runs(const Call& call, const char* name, const Tensor& x, const char* letter);

}  // namespace ex

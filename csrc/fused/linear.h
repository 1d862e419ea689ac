// Linear layers of a few tokens, in one launch with the norm or the gate that makes their input.
#pragma once

#include <variant>
#include <vector>

#include "fused/inputs.h"
#include "gemm/gemm.h"

namespace ex {

constexpr int kMaxProjections = 4;

struct ProjectionAndOutput {
  Projection projection;  // with at least one column; k runs along its rows
  void* out;
  int64_t out_stride;
};

// Whether so many rows are few enough for each block to work them out for itself, and keep them.
bool fuses_input(int rows, int chunks, int projections, const Device& device);

// The projections have one format. If `weights_ready`, the kernel ahead in the stream does not write them.
void fused_linear(const std::variant<ResidualNorm, GatedRows>& input,
                  const std::vector<ProjectionAndOutput>& projections, DType dtype, bool weights_ready,
                  const Stream& stream);

}  // namespace ex

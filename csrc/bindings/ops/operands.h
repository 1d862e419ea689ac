// Checks and layouts that the routing, GEMM and expert bindings share. ex_kernels/ has the same checks in Python.
#pragma once

#include <optional>

#include "bindings/torch/call.h"
#include "gemm/gemm.h"
#include "moe/routing/routing.h"

namespace ex {

// Refuses "NAME has WHAT VALUE, but needs LOW to HIGH".
void check_between(const Call& call, const char* name, const char* what, int64_t value, int64_t low, int64_t high);
void check_matrix(const Call& call, const char* name, const Tensor& tensor, std::initializer_list<Extent> shape);
void check_index_list(const Call& call, const char* name, const Tensor& tensor, int64_t length);
void check_slots(const Call& call, const char* name, int64_t slots);
void check_topk(const Call& call, const char* name, const char* what, int64_t topk, int64_t experts = kMaxTopk);
void check_expert_count(const Call& call, const char* name, int64_t experts);

// The tensor as dense rows at one stride, copied if its layout has no such stride.
Tensor dense_rows(const Call& call, const Tensor& tensor);

// Whether the kernels can read the rows along `axis` as they are.
bool has_matrix_rows(const Tensor& tensor, int axis = -1);
// The tensor, or a padded copy, with such rows along its last axis.
Tensor with_matrix_rows(const Call& call, const Tensor& tensor);
Tensor weights_with_matrix_rows(const Call& call, const char* name, const Tensor& weights);

// The kernels write whole chunks of 8: `padded_output` has room for them, and `trimmed` cuts it back.
Tensor padded_output(const Call& call, int64_t rows, int64_t columns, DType dtype);
Tensor trimmed(const Call& call, Tensor padded, int64_t columns);

Tensor zeros(const Call& call, const Shape& shape, DType dtype);

// Of [E][N][K] weights with matrix rows.
Projection projection_of(const Tensor& weights);

// `x` has matrix rows, and `out` comes from `padded_output`.
GemmParams product_of(const Tensor& x, const Projection& projection, const Tensor& out);
void run_dense_product(const Call& call, const Tensor& x, const Projection& projection,
                       const std::optional<Tensor>& bias, const Tensor& out, bool weights_ready);

inline Router router_of(const Tensor& logits, bool renormalize) {
  return {logits.floats(), logits.stride(0), renormalize};
}

}  // namespace ex

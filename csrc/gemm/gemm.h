// The grouped GEMM behind linear, hgemm, group_gemm and the fused layer: group g multiplies its rows by its own
// weights.
//
// All rows are 16-byte aligned and padded with zeros to whole 16-byte chunks. Output rows are written in whole
// chunks too; past `columns` they hold products with zero weights, or with the last row of packed ones.
#pragma once

#include "activation/gating.h"
#include "gemm/plan.h"

namespace ex {

// Where each output column's weights (or bias) lie, in elements. A gated product has a gate and an up for each column.
struct ColumnLayout {
  const void* data = nullptr;
  int64_t group_stride = 0;
  int64_t column_stride = 0;
  int64_t up_offset = 0;

  EX_HOST_DEVICE int64_t offset(int group, int column, bool up) const {
    return group * group_stride + column * column_stride + (up ? up_offset : 0);
  }
};

// The weight side of a product.
struct Projection {
  int columns = 0;
  int size_k = 0;
  ColumnLayout weights;
  int64_t k_stride = 1;  // if not 1, the weights are [K][N]: never gated, and `columns` is a multiple of 8
  ColumnLayout bias;     // optional, of the activations' dtype; in whole chunks, for a dense product
  Gating gating;
  Format format = Format::kPlain;  // `weights` counts in 16 bits, whatever the format
  Scaling scaling;
};

struct GemmParams {
  DType dtype;
  Projection projection;

  int groups = 1;
  int rows = 0;      // of all groups together, at most
  IndexView counts;  // rows of each group, clamped to fit; without it one group owns all rows

  const void* x;
  int64_t x_stride;
  const int* source_rows = nullptr;  // row p reads this row of x

  void* out;
  int64_t out_stride;
  IndexView target_rows;              // row p is stored at this row, or nowhere if that is outside [0, rows)
  const float* row_scales = nullptr;  // applied in fp32
  uint8_t* escaped_rows = nullptr;    // optional, and zero; a gated product marks rows with an escape (overflow.cuh)

  // The kernel just ahead in the stream writes no weights, counts or starts, so they may be read before it ends.
  bool weights_ready = false;
  const int* group_starts = nullptr;  // optional: the counts' running sum, from 0 to their total
  int* tile_counter = nullptr;    // optional, and zero; with it, persistent blocks take the next tile as they come free
  float* partial_sums = nullptr;  // as many as partial_sum_count says
};

inline GemmProblem problem_of(const Projection& w, int rows, int groups, bool routed = true, bool gathered = false) {
  return {w.format, rows, w.columns, w.size_k, groups, routed, gathered, static_cast<bool>(w.gating), w.k_stride != 1};
}

inline GemmProblem problem_of(const GemmParams& p) {
  return problem_of(p.projection, p.rows, p.groups, static_cast<bool>(p.counts), p.source_rows != nullptr);
}

// The mma.sync kernels add their splits through memory.
inline int64_t partial_sum_count(const GemmParams& p, const GemmPlan& plan) {
  const bool by_mma = plan.kernel == GemmKernel::kMma || plan.kernel == GemmKernel::kDirect;
  return by_mma && plan.splits > 1 ? int64_t{plan.splits} * p.rows * p.out_stride : 0;
}

void run_gemm(GemmParams params, GemmPlan plan, const Stream& stream);

// Zeroes the output rows past the sum of the counts.
void zero_unowned_rows(const GemmParams& params, const Stream& stream);

// From `partial_sums` to `out`.
void add_splits(const GemmParams& params, int splits, const Stream& stream);

// The kernels between which run_gemm chooses.
void dense_gemv(const GemmParams& params, const GemmPlan& plan, const Stream& stream);
void direct_gemm(const GemmParams& params, const GemmPlan& plan, const Stream& stream);
void mma_gemm(const GemmParams& params, const GemmPlan& plan, const Stream& stream);
void mma_pair_gemm(const GemmParams& params, const GemmPlan& plan, const Stream& stream);
void split_sm90_gemm(const GemmParams& params, const GemmPlan& plan, const Stream& stream);
void plain_sm90_gemm(const GemmParams& params, const GemmPlan& plan, const Stream& stream);
void flipped_sm90_gemm(const GemmParams& params, const GemmPlan& plan, const Stream& stream);
void packed_sm90_gemm(const GemmParams& params, const GemmPlan& plan, const Stream& stream);
void short_packed_sm90_gemm(const GemmParams& params, const GemmPlan& plan, const Stream& stream);

}  // namespace ex

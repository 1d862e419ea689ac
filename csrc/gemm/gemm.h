// The grouped GEMM behind hgemm, group_gemm and the fused layer: group g multiplies its rows by its own weights.
//
// All rows are 16-byte aligned and padded with zeros to whole 16-byte chunks. Output rows are written in whole
// chunks too; past `columns` they hold products with zero weights.
#pragma once

#include "activation/gating.h"
#include "runtime/device.h"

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

// What turns 4-bit codes into weights. Both arrays are contiguous [groups][K >> shift][rows].
struct Int4Scales {
  const void* scales = nullptr;    // of the activations' dtype
  const uint8_t* zeros = nullptr;  // 8 if there are none
  int shift = 0;                   // 32, 64 or 128 codes share a scale
  int rows = 0;                    // if gated: the gate rows, then the up rows

  EX_HOST_DEVICE explicit operator bool() const { return scales != nullptr; }
};

// The weight side of a product.
struct Projection {
  int columns = 0;
  int size_k = 0;
  ColumnLayout weights;
  int64_t k_stride = 1;  // if not 1, the weights are [K][N]: never gated, and `columns` is a multiple of 8
  ColumnLayout bias;     // optional, of the activations' dtype
  Gating gating;
  Int4Scales int4;  // if set, each 16-bit element of `weights` is four codes, laid out as in formats/int4.cuh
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

  // The kernel just ahead in the stream is ours and writes nothing but x, so the weights may be read before it ends.
  bool weights_ready = false;
  int* tile_counter = nullptr;    // optional, and zero; with it, persistent blocks take the next tile as they come free
  float* partial_sums = nullptr;  // partial_sum_count() of them
};

// A dense GEMM with too few tiles for the GPU is split along K, and needs this much scratch.
int64_t partial_sum_count(const GemmParams& params, const Device& device);

// Whether a tile counter is worth a launch of its own to zero it.
bool repays_tile_counter(const GemmParams& params, const Device& device);

// Whether gathered rows are worth copying into order first.
bool repays_copying_rows(const GemmParams& params, const Device& device);

void grouped_gemm(const GemmParams& params, const Stream& stream);

// Zeroes the output rows past the sum of the counts.
void zero_unowned_rows(const GemmParams& params, const Stream& stream);

// The kernels between which grouped_gemm chooses.
int64_t mma_partial_sum_count(const GemmParams& params, const Device& device);
void mma_gemm(const GemmParams& params, const Stream& stream);
void routed_sm90_gemm(GemmParams params, const Stream& stream);        // [N][K] weights
void dense_sm90_gemm(const GemmParams& params, const Stream& stream);  // one group, without bias, gating or row tables
void int4_sm90_gemm(const GemmParams& params, const Stream& stream);

}  // namespace ex

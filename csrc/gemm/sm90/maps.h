// The tensor maps of Hopper's GEMM kernels.
#pragma once

#include "gemm/gemm.h"
#include "runtime/tensor_map.h"

namespace ex {

struct Sm90Maps {
  CUtensorMap weights, rows, scales, zeros;
};

// All but `rows`. A box is one stage of `weight_rows` rows: if gated, half of them gate rows and half up rows.
// [K][N] weights come in boxes of 64 by 64.
Sm90Maps weight_maps(const GemmParams& params, int weight_rows, bool read_once, const Device& device);

}  // namespace ex

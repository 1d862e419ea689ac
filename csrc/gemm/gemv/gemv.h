// The product of up to kGemvRows tokens with weights that stream past them.
#pragma once

#include "gemm/gemm.h"

namespace ex {

struct GemvParams {
  GemvParams() = default;
  GemvParams(const Projection& projection, const GemmPlan& plan, const void* x, int64_t x_stride, void* out,
             int64_t out_stride)
      : projection(projection),
        x(x),
        x_stride(x_stride),
        out(out),
        out_stride(out_stride),
        teams(plan.teams),
        tile_columns(plan.tile_columns),
        prefetch_k(plan.prefetch_k),
        team_warps(plan.splits),
        tiles(ceil_div(projection.columns, plan.tile_columns)),
        k_steps(ceil_div(projection.size_k, gemv_step_k(projection.format))) {
    const Scaling& scaling = projection.scaling;
    for (int part = 0; part <= kGemvMaxParts; ++part) {
      zero_offsets[part] = int64_t{part * gemv_part_k(projection.format) >> scaling.shift} * scaling.pitch;
      scale_offsets[part] = zero_offsets[part] * info_of(projection.format).scale_bytes;
    }
  }

  Projection projection;
  const void* x;
  int64_t x_stride;
  void* out;
  int64_t out_stride;

  int teams, tile_columns, prefetch_k;
  Divisor team_warps, tiles, k_steps;
  int64_t scale_offsets[kGemvMaxParts + 1], zero_offsets[kGemvMaxParts + 1];  // in bytes, after so many parts
};

}  // namespace ex

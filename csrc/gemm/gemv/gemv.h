// The product of up to kGemvRows tokens with weights that stream past them.
#pragma once

#include "gemm/gemm.h"

namespace ex {

struct GemvParams {
  GemvParams(const Projection& projection, const GemmPlan& plan, const void* x, int64_t x_stride, void* out,
             int64_t out_stride)
      : projection(projection),
        x(x),
        x_stride(x_stride),
        out(out),
        out_stride(out_stride),
        teams(plan.teams),
        stages(plan.stages),
        tile_columns(plan.tile_columns),
        prefetch_k(plan.prefetch_k),
        line_pairs(plan.line_pairs),
        team_warps(plan.splits),
        tiles(ceil_div(projection.columns, plan.tile_columns)),
        k_steps(ceil_div(projection.size_k, gemv_step_k(projection.format))) {}

  Projection projection;
  const void* x;
  int64_t x_stride;
  void* out;
  int64_t out_stride;
  bool x_has_escapes = false;  // see activation/overflow.cuh

  int teams, stages, tile_columns, prefetch_k;
  bool line_pairs;
  int dry = tuned("T_DRY", 0);  // TUNING
  uint64_t* trace =
      reinterpret_cast<uint64_t*>(std::getenv("T_TRACE") ? std::atoll(std::getenv("T_TRACE")) : 0);  // TUNING
  Divisor team_warps, tiles, k_steps;
};

}  // namespace ex

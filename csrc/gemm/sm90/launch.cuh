// The host side that all forms of Hopper's persistent GEMM share.
#pragma once

#include "gemm/sm90/kernel.cuh"
#include "runtime/launch.cuh"

namespace ex {

template <typename Form>
void launch_sm90(const GemmParams& p, const GemmPlan& plan, const Stream& stream) {
  const Device& device = stream.device;
  const int columns = tile_columns(p.projection) * plan.cluster * Form::kWeightRows / kTileWeightRows;
  const int panel_rows = round_up(plan.tile_rows, plan.box_rows);
  const Sm90Schedule schedule{{plan.tile_rows, Form::kRowStep, ceil_div(p.projection.columns, columns), plan.band},
                              plan.cluster,
                              plan.box_rows,
                              panel_rows * kLineBytes,
                              sm90_stage_bytes(p.projection.format, Form::kWeightRows, panel_rows),
                              plan.stages,
                              plan.prefetch_k,
                              plan.streams_weights};
  Sm90Maps maps = weight_maps(p, Form::kWeightRows, mean_rows(problem_of(p)) <= kPlainMaxRows, device);
  const TensorMapDim k{p.projection.size_k, p.x_stride, kPanelK}, rows{p.rows, p.x_stride, plan.box_rows};
  if (!p.source_rows) {
    maps.rows =
        Form::kRowsTransposed ? make_tensor_map(device, p.x, {rows, k}) : make_tensor_map(device, p.x, {k, rows});
  }
  const LaunchShape shape{dim3(plan.blocks), dim3(3 * kWarpgroup), plan.shared_bytes, dim3(plan.cluster)};
  dispatch_half(p.dtype,
                [&](auto zero) { launch(gemm_sm90_kernel<decltype(zero), Form>, shape, stream, p, schedule, maps); });
}

}  // namespace ex

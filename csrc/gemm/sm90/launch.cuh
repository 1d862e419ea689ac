// The host side that all forms of Hopper's grouped GEMM share.
#pragma once

#include "gemm/sm90/kernel.cuh"
#include "runtime/launch.cuh"
#include "runtime/tensor_map.h"

namespace ex {

struct Sm90Tiling {
  int rows;  // of a tile, at most
  int cluster;
  int box_rows;
  int blocks_per_sm = 1;
};

inline int mean_rows(const GemmParams& p) { return ceil_div(p.rows, std::min(p.groups, p.rows)); }

// For routed groups. Small tiles leave room for more stages of weights, but a busy expert should still fit one.
template <typename Form>
Sm90Tiling routed_tiling(const GemmParams& p, int column_tiles) {
  const int mean = mean_rows(p);
  const int rows = std::min<int64_t>(Form::kMaxRows, round_up(int64_t{mean} * (kIsInt4<Form> ? 2 : 4), 32));
  // An odd count gains an empty tile. Among many, that costs less than sharing saves, unless unpacking is the limit.
  const bool pairs_up = column_tiles % 2 == 0 || (column_tiles > 16 && !kIsInt4<Form>);
  const int cluster = !p.source_rows && mean >= 96 && pairs_up ? 2 : 1;
  return {rows, cluster, mean <= 16 ? 16 : rows % 32 ? 48 : 32};
}

// A box is `columns` rows of one line each, or as many gate and as many up rows.
inline CUtensorMap weight_map(const GemmParams& p, const Device& device, int size_k, int box_k, int columns) {
  const Projection& w = p.projection;
  const int halves = w.gating ? 2 : 1;
  const bool read_once = mean_rows(p) <= PlainForm::kMaxRows;
  return make_tensor_map(device, w.weights.data,
                         {{size_k, 1, box_k},
                          {w.columns, w.weights.column_stride, columns},
                          {halves, w.weights.up_offset, halves},
                          {p.groups, w.weights.group_stride, 1}},
                         {2, 2 * box_k, device.prefers_line_pairs && read_once});
}

// `maps` comes with everything about the weights.
template <typename Form>
void launch_sm90(const GemmParams& p, const Sm90Tiling& tiling, Sm90Maps maps, const Stream& stream) {
  const Device& device = stream.device;
  const int columns = tile_columns(p.projection) * tiling.cluster * (Form::kSharing == Sharing::kColumns ? 2 : 1);
  constexpr int kReservedBytes = 1024;
  const int band = p.counts || kIsWide<Form> ? 8 : 16;
  Sm90Plan plan{
      {tiling.rows, Form::kRowStep, ceil_div(p.projection.columns, columns), band}, tiling.cluster, tiling.box_rows};
  plan.panel_bytes = round_up(tiling.rows, tiling.box_rows) * kLineBytes;
  plan.stage_bytes = Form::kHeadBytes + Form::kPanels * plan.panel_bytes;
  const int shared_bytes =
      std::min(device.shared_bytes, device.shared_bytes_per_sm / tiling.blocks_per_sm - kReservedBytes);
  plan.stages = std::min(kMaxStages, (shared_bytes - Sm90Plan::kStagesOffset) / plan.stage_bytes);

  const TensorMapDim size_k{p.projection.size_k, p.x_stride, kPanelK}, rows{p.rows, p.x_stride, tiling.box_rows};
  if (!p.source_rows) {
    maps.rows = Form::kRowsTransposed ? make_tensor_map(device, p.x, {rows, size_k})
                                      : make_tensor_map(device, p.x, {size_k, rows});
  }
  const int64_t clusters =
      std::min<int64_t>(tiling.blocks_per_sm * device.sm_count / plan.cluster, plan.grid.max_tiles(p));
  const LaunchShape shape{dim3(clusters * plan.cluster), dim3(3 * kWarpgroup), plan.shared_bytes(), dim3(plan.cluster)};
  dispatch_half(p.dtype,
                [&](auto zero) { launch(gemm_sm90_kernel<decltype(zero), Form>, shape, stream, p, plan, maps); });
}

// Its kernel is built once, for routed groups and a dense GEMM.
void plain_sm90_gemm(const GemmParams& p, const Sm90Tiling& tiling, const Stream& stream);

}  // namespace ex

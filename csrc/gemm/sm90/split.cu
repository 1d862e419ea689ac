#include <iterator>

#include "formats/dispatch.cuh"
#include "gemm/sm90/maps.h"
#include "gemm/sm90/split.cuh"
#include "runtime/launch.cuh"

namespace ex {
namespace {

template <typename T, typename F, bool kNMajor, size_t... kIndex>
auto kernel_for(int tile_rows, std::index_sequence<kIndex...>) {
  void (*kernel)(GemmParams, SplitSchedule, Sm90Maps) = nullptr;
  const auto consider = [&](auto rows) {
    if constexpr (has_split_tile(F::kFormat, rows())) {
      if (rows() == tile_rows) kernel = gemm_split_kernel<T, F, kNMajor, rows()>;
    }
  };
  (consider(std::integral_constant<int, kSplitTileRows[kIndex]>{}), ...);
  return kernel;
}

}  // namespace

void split_sm90_gemm(const GemmParams& p, const GemmPlan& plan, const Stream& stream) {
  const Projection& w = p.projection;
  const Device& device = stream.device;
  const int row_tiles = ceil_div(p.rows, plan.tile_rows), tile_rows = ceil_div(p.rows, row_tiles);
  const int box_rows = plan.tile_rows > 256 ? split_box_rows(plan.tile_rows) : tile_rows;
  Sm90Maps maps = weight_maps(p, plan.tile_columns, w.format == Format::kPlain && row_tiles == 1, device);
  maps.rows = make_tensor_map(device, p.x, {{w.size_k, 1, kPanelK}, {p.rows, p.x_stride, box_rows}});
  const int split_k = round_up(ceil_div(w.size_k, plan.splits), sm90_stage_k(w.format));
  const int last_column = std::max(round_up(w.columns, 16) - plan.tile_columns, 0);  // aligned, for a copy of scales
  const SplitSchedule schedule{plan.stages,        split_k,   plan.prefetch_k, plan.tile_columns / 64,
                               Divisor(row_tiles), tile_rows, box_rows,        last_column};
  const LaunchShape shape{dim3(plan.blocks / plan.splits, plan.splits), dim3(schedule.consumers * kWarpgroup + 32),
                          plan.shared_bytes, dim3(1, plan.splits)};
  dispatch_half(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    constexpr std::make_index_sequence<std::size(kSplitTileRows)> kEachTile;
    if (w.k_stride != 1)
      return launch(kernel_for<T, Plain, true>(plan.tile_rows, kEachTile), shape, stream, p, schedule, maps);
    dispatch_format(w.format, [&](auto format) {
      launch(kernel_for<T, decltype(format), false>(plan.tile_rows, kEachTile), shape, stream, p, schedule, maps);
    });
  });
}

}  // namespace ex

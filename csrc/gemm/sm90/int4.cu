// Hopper's grouped GEMM for 4-bit weights. Unpacking is the limit, so both consumers work on every stage.
#include "gemm/sm90/launch.cuh"

namespace ex {

void int4_sm90_gemm(const GemmParams& p, const Stream& stream) {
  constexpr int kTileK = Int4Form::kPanels * kPanelK;
  const Projection& w = p.projection;
  const int halves = w.gating ? 2 : 1, columns = Int4Form::kWeightRows / halves;
  const int64_t scale_groups = w.size_k >> w.int4.shift;
  const auto scale_map = [&](const void* data, int element_bytes) {
    return make_tensor_map(stream.device, data,
                           {{w.columns, 1, columns},
                            {halves, w.columns, halves},
                            {scale_groups, w.int4.rows, kTileK >> w.int4.shift},
                            {p.groups, scale_groups * w.int4.rows, 1}},
                           {element_bytes, 0});
  };
  Sm90Maps maps{weight_map(p, stream.device, w.size_k / 4, kTileK / 4, columns)};
  maps.scales = scale_map(w.int4.scales, 2);
  if (w.int4.zeros) maps.zeros = scale_map(w.int4.zeros, 1);
  const int mean = mean_rows(p), column_tiles = ceil_div(w.columns, columns);
  if (mean > 22) {  // more than a few groups would not fit a short tile
    return launch_sm90<Int4Form>(p, routed_tiling<Int4Form>(p, column_tiles), maps, stream);
  }
  // Two blocks might share an SM while another idles.
  const bool few_tiles = int64_t{std::min(p.groups, p.rows)} * column_tiles <= stream.device.sm_count;
  const Sm90Tiling tiling{mean <= 6 ? 16 : ShortInt4Form::kMaxRows, 1, 16, few_tiles ? 1 : 2};
  launch_sm90<ShortInt4Form>(p, tiling, maps, stream);
}

}  // namespace ex

#include "gemm/sm90/maps.h"

#include <algorithm>

namespace ex {

Sm90Maps weight_maps(const GemmParams& p, int weight_rows, bool read_once, const Device& device) {
  const Projection& w = p.projection;
  const FormatInfo format = info_of(w.format);
  const int halves = w.gating ? 2 : 1, columns = weight_rows / halves;
  const int stage_k = sm90_stage_k(w.format), element_k = 16 / format.bits;
  const TensorMapFormat lines{2, 2 * stage_k / element_k, device.prefers_line_pairs && read_once};
  Sm90Maps maps{};
  if (w.k_stride != 1) {
    maps.weights = make_tensor_map(device, w.weights.data,
                                   {{w.columns, 1, 64}, {w.size_k, w.k_stride, kPanelK}, {1, 0, 1}, {1, 0, 1}}, lines);
    return maps;
  }
  maps.weights = make_tensor_map(device, w.weights.data,
                                 {{w.size_k / element_k, 1, stage_k / element_k},
                                  {w.columns, w.weights.column_stride, columns},
                                  {halves, w.weights.up_offset, halves},
                                  {p.groups, w.weights.group_stride, 1}},
                                 lines);
  const Scaling& scaling = w.scaling;
  const auto scale_map = [&](const void* data, int element_bytes) {
    return make_tensor_map(device, data,
                           {{w.columns, 1, columns},
                            {halves, w.columns, halves},
                            {scaling.groups, scaling.pitch, std::max(stage_k >> scaling.shift, 1)},
                            {p.groups, int64_t{scaling.groups} * scaling.pitch, 1}},
                           {element_bytes, 0});
  };
  if (scaling.scales) maps.scales = scale_map(scaling.scales, format.scale_bytes);
  if (scaling.zeros) maps.zeros = scale_map(scaling.zeros, 1);
  return maps;
}

}  // namespace ex

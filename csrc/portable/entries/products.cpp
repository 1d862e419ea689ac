// Dense and grouped products, and the expert layer. A weight comes as six arguments: whether its values are bfloat16,
// its Format, its codes or values [E, N, words], its scales and zero points [E, G, N], and its global scales [E, M].
#include "moe/rows.h"
#include "portable/entry.h"
#include "portable/gemv/gemv.h"

namespace ex::portable {
namespace {

GroupTable group_table_of(TensorView table) {
  return {table.data(), table.stride(0) * table.element_bytes(), table.stride(1) * table.element_bytes()};
}

Weights weights_of(bool bfloat16, int format, TensorView codes, TensorView scales, TensorView zeros,
                   TensorView global) {
  Weights w{static_cast<Format>(format), bfloat16 ? DType::kBFloat16 : DType::kFloat16, codes.size(1)};
  w.k = codes.size(2) * (8 * codes.element_bytes() / info_of(w.format).bits);
  w.data = codes.data();
  w.expert_stride = codes.stride(0) * codes.element_bytes();
  w.row_stride = codes.stride(1) * codes.element_bytes();
  w.scales = group_table_of(scales);
  w.zeros = group_table_of(zeros);
  w.group_shift = 5;
  while (w.group_shift < 7 && ceil_div(w.k, 1 << w.group_shift) > scales.size(1)) ++w.group_shift;
  w.global_scales = global.data<const float>();
  w.matrices = global.size(1);
  return w;
}

// `bias` is [E, N].
Product product_of(const Weights& weights, TensorView x, TensorView bias) {
  Product p{weights};
  p.x = x.floats(), p.x_stride = x.stride(0);
  p.bias = bias.floats(), p.bias_stride = bias.stride(0);
  return p;
}

void write_to(Product& p, TensorView out) { p.out = out.floats(), p.out_stride = out.stride(0), p.rows = out.size(0); }

Tile* tiles_for(const Launch& call, int rows, int experts) {
  return call.scratch<Tile>(most_tiles(rows, experts) * sizeof(Tile));
}

void linear(const Launch& call, TensorView out, TensorView x, bool bfloat16, int format, TensorView codes,
            TensorView scales, TensorView zeros, TensorView global, TensorView bias) {
  Product p = product_of(weights_of(bfloat16, format, codes, scales, zeros, global), x, bias);
  write_to(p, out);
  multiply(p, call.stream);
}

// Rows of `out` that get no product are left alone.
void group_gemm(const Launch& call, TensorView out, TensorView x, bool bfloat16, int format, TensorView codes,
                TensorView scales, TensorView zeros, TensorView global, TensorView counts, TensorView targets) {
  Product p = product_of(weights_of(bfloat16, format, codes, scales, zeros, global), x, {});
  write_to(p, out);
  p.experts = codes.size(0);
  Tile* const tiles = tiles_for(call, p.rows, p.experts);
  tile_groups(counts.indices(), p.experts, p.rows, tiles, call.stream);
  p.tiles = tiles;
  p.targets = targets.indices();
  multiply(p, call.stream);
}

// `ids` and `weights` are contiguous [T, k], and are written first if there are `logits`. `inner` is fp32 [T * k, K of
// w2], with zeros in its padding.
void expert_layer(const Launch& call, TensorView out, TensorView hidden, TensorView inner, TensorView logits,
                  bool renormalize, TensorView ids, TensorView weights, bool w13_bfloat16, int w13_format,
                  TensorView w13_codes, TensorView w13_scales, TensorView w13_zeros, TensorView w13_global,
                  TensorView w13_bias, bool w2_bfloat16, int w2_format, TensorView w2_codes, TensorView w2_scales,
                  TensorView w2_zeros, TensorView w2_global, TensorView w2_bias, int kind, bool interleaved,
                  float alpha, float limit, float up_offset) {
  const DType dtype = hidden.dtype();
  const int tokens = ids.size(0), topk = ids.size(1), experts = w13_codes.size(0), width = out.size(1);
  const IndexView slot_ids{ids.data(), 1, ids.dtype() == DType::kInt64};
  const Router router{logits.floats(), logits.stride(0), renormalize};
  const bool routes_itself = tokens == 1 && w13_codes.size(1) > 0;  // an empty product has no block to do it
  Tile* const tiles = routes_itself ? nullptr : tiles_for(call, tokens * topk, experts);
  void* const weighted = call.scratch(int64_t{tokens} * topk * width * out.element_bytes());
  const Slots slots = route_if_large({tokens, topk, experts, router, slot_ids, weights.data<float>()}, call.stream);
  if (tiles) tile_slots(slots, tiles, call.stream);

  Product up =
      product_of(weights_of(w13_bfloat16, w13_format, w13_codes, w13_scales, w13_zeros, w13_global), hidden, w13_bias);
  write_to(up, inner);
  up.experts = experts, up.tiles = tiles, up.topk = topk;
  if (!tiles) up.lone_token = slots;
  up.gating = {static_cast<Gating::Kind>(kind), alpha, limit, up_offset};
  up.interleaved = interleaved;
  multiply(up, call.stream);

  Product down =
      product_of(weights_of(w2_bfloat16, w2_format, w2_codes, w2_scales, w2_zeros, w2_global), inner, w2_bias);
  down.out = {weighted, 1, dtype}, down.out_stride = width, down.rows = up.rows;
  down.experts = experts, down.tiles = tiles;
  down.lone_token = up.lone_token, down.lone_token.router = {};
  down.row_weights = {weights.data(), 1, weights.dtype()};
  multiply(down, call.stream);

  Combination combination{topk};
  if (!router.logits) combination.ids = slot_ids, combination.experts = experts;  // a router's are all in range
  combine_rows({dtype, weighted, width, out.data(), tokens, width}, combination, call.stream);
}

void unpack_weights(const Launch& call, TensorView out, bool bfloat16, int format, TensorView codes, TensorView scales,
                    TensorView zeros, TensorView global, int expert, int first_row) {
  unpack_rows(weights_of(bfloat16, format, codes, scales, zeros, global), expert, first_row, out.size(0),
              out.data<float>(), call.stream);
}

}  // namespace

EX_PORTABLE_ENTRY(linear)
EX_PORTABLE_ENTRY(group_gemm)
EX_PORTABLE_ENTRY(expert_layer)
EX_PORTABLE_ENTRY(unpack_weights)

}  // namespace ex::portable

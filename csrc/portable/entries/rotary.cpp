// Rotary embedding. Heads are [outer, heads, inner, head_size], and positions [1 or 3, outer, inner].
#include "rotary/rotary.h"

#include "portable/entry.h"

namespace ex::portable {
namespace {

void rotate(const Launch& call, TensorView positions, TensorView query, TensorView key, TensorView cos_sin, bool neox,
            int time_pairs, int height_pairs, int width_pairs, bool interleaved) {
  RotaryParams params{query.heads(),    key.heads(),       positions.indices(),  positions.stride(1),
                      cos_sin.floats(), cos_sin.stride(0), cos_sin.wide_size(0), query.dtype()};
  params.tokens = positions.size(1) * positions.size(2);
  params.inner_tokens = positions.size(2);
  params.query_heads = query.size(1);
  params.key_heads = key.size(1);
  params.pairs = cos_sin.size(1) / 2;
  params.neox = neox;
  params.aligned = have_aligned_rows(query, key, cos_sin);
  if (positions.size(0) == 1) return launch_rotary(params, call.stream);
  launch_rotary(params, {positions.stride(0), time_pairs, height_pairs, width_pairs, interleaved}, call.stream);
}

}  // namespace

EX_PORTABLE_ENTRY(rotate)

}  // namespace ex::portable

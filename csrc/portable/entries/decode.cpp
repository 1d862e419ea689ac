// Paged and latent decode. Caches are [blocks, kv_heads, block_size, size].
#include "portable/decode/decode.h"

#include "portable/entry.h"

namespace ex::portable {
namespace {

void attend(const Launch& call, TensorView out, TensorView query, TensorView keys, TensorView values, TensorView tables,
            TensorView lengths, int bound, float scale, float value_scale, int window_left, float softcap,
            TensorView slopes, TensorView sinks, TensorView starts, TensorView lse) {
  Decode p{{query.size(0), query.size(1), keys.size(1), keys.size(3), values.size(3), bound, window_left}};
  p.dtype = query.dtype(), p.cache_dtype = keys.dtype();
  p.query = query.heads(), p.out = out.heads(), p.keys = keys.heads(), p.values = values.heads();
  p.blocks = keys.size(0), p.block_size = Divisor(keys.size(2));
  p.tables = tables.indices(), p.table_stride = tables.stride(0);
  p.lengths = lengths.indices(), p.starts = starts.indices();
  p.scale = scale, p.value_scale = value_scale, p.softcap = softcap;
  p.slopes = slopes.floats(), p.sinks = sinks.floats(), p.lse = lse.heads();
  decode_attention(p, call.scratch<float>(decode_scratch_floats(p, call.stream.device) * sizeof(float)), call.stream);
}

}  // namespace

EX_PORTABLE_ENTRY(attend)

}  // namespace ex::portable

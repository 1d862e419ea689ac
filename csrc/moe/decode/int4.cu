// The few-token kernels for 4-bit weights.
#include "moe/decode/kernels.cuh"

namespace ex {

void decode_int4_expert_layer(const LayerParams& p, void* inner, const Stream& stream) {
  dispatch_mma(stream.device, p.dtype, [&](auto mma) {
    using Mma = decltype(mma);
    launch_decode_gate_up<Mma, PackedRun<Mma, 4>, 4, 4>(p, inner, stream);
    launch_decode_down<Mma, PackedRun<Mma, 4>, 16, 1>(p, inner, p.down.size_k, stream);
  });
}

}  // namespace ex

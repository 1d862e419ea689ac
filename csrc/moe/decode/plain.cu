// The few-token kernels for 16-bit weights.
#include "moe/decode/kernels.cuh"

namespace ex {
namespace {

template <typename Mma>
void launch_down(const LayerParams& p, const void* inner, int64_t inner_stride, const Stream& stream) {
  launch_decode_down<Mma, PlainRun<Mma, 8>, 12, 1>(p, inner, inner_stride, stream);
}

}  // namespace

void decode_expert_layer(const LayerParams& p, void* inner, const Stream& stream) {
  dispatch_mma(stream.device, p.dtype, [&](auto mma) {
    using Mma = decltype(mma);
    launch_decode_gate_up<Mma, PlainRun<Mma, 8>, 4, 4>(p, inner, stream);
    launch_down<Mma>(p, inner, p.down.size_k, stream);
  });
}

void gemv(const GemmParams& gemm, const Stream& stream) {
  LayerParams p{gemm.dtype, gemm.rows};
  p.down = gemm.projection;
  p.out = gemm.out;
  p.out_stride = gemm.out_stride;
  dispatch_mma(stream.device, p.dtype, [&](auto mma) { launch_down<decltype(mma)>(p, gemm.x, gemm.x_stride, stream); });
}

}  // namespace ex

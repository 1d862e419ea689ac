// The delta rule and the convolution. The rows of their inputs and outputs are aligned.
#include <climits>

#include "linear_attention/conv.h"
#include "linear_attention/delta_rule.h"
#include "portable/entry.h"

namespace ex::portable {
namespace {

using namespace linear_attention;

Sequences batch_of(TensorView offsets, TensorView state_ids, TensorView tokens, TensorView state) {
  return {offsets.indices(), state_ids.indices(), state_ids.size(0), tokens.size(0), state.size(0)};
}

// Token by token at any length, since the chunked kernels need tensor cores.
void delta_rule(const Launch& call, TensorView out, TensorView state, TensorView query, TensorView key,
                TensorView value, TensorView log_decay, TensorView beta, TensorView a_log, TensorView dt_bias,
                TensorView state_ids, TensorView offsets, float scale, bool normalize) {
  DeltaRuleParams params{query.heads(), key.heads(), value.heads(), out.heads(), state.heads()};
  params.gates[kLogDecay] = {log_decay.floats(), log_decay.stride(0)};
  params.gates[kBeta] = {beta.floats(), beta.stride(0)};
  params.gates[kALog] = {a_log.floats()};
  params.gates[kDtBias] = {dt_bias.floats()};
  params.batch = batch_of(offsets, state_ids, query, state);
  params.dtype = query.dtype();
  params.key_heads = query.size(1);
  params.value_heads = value.size(1);
  params.key_size = query.size(2);
  params.value_size = value.size(2);
  params.scale = scale;
  params.normalize = normalize;
  launch_recurrent(params, INT_MAX, call.stream);
}

void convolve(const Launch& call, TensorView out, TensorView x, TensorView weight, TensorView bias, TensorView state,
              TensorView state_ids, TensorView offsets, bool silu) {
  ConvParams params{x.data(), out.data(), x.stride(0), out.stride(0), weight.floats(), weight.stride(0), bias.floats()};
  params.state = state.data();
  params.slot_stride = state.stride(0);
  params.channel_stride = state.stride(1);
  params.history_stride = state.stride(2);
  params.batch = batch_of(offsets, state_ids, x, state);
  params.dtype = x.dtype();
  params.channels = weight.size(0);
  params.width = weight.size(1);
  params.history = state.size(2);
  params.silu = silu;
  launch_conv(params, call.stream);
}

}  // namespace

EX_PORTABLE_ENTRY(delta_rule)
EX_PORTABLE_ENTRY(convolve)

}  // namespace ex::portable

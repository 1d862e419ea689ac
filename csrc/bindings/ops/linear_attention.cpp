// gated_delta_rule and causal_conv1d. The checks follow those of ex_kernels/linear_attention.py.
#include <algorithm>
#include <climits>

#include "bindings/ops/operands.h"
#include "bindings/torch/register.h"
#include "linear_attention/conv.h"
#include "linear_attention/delta_rule.h"

namespace ex {
namespace {

using namespace linear_attention;

Sequences checked_batch(const Call& call, const Tensor& state, const Tensor& state_ids, const Tensor& cu_seqlens,
                        int64_t tokens) {
  call.check_limit("state", state.size(0), "slots");
  call.check_writable("state", state);
  call.check_index("state_ids", state_ids);
  call.check_shape("state_ids", state_ids, {"B"});
  call.check_limit("state_ids", state_ids.size(0), "sequences", kMaxSequences);
  check_index_list(call, "cu_seqlens", cu_seqlens, state_ids.size(0) + 1);
  return {cu_seqlens.indices(), state_ids.indices(), static_cast<int>(state_ids.size(0)), static_cast<int>(tokens),
          static_cast<int>(state.size(0))};
}

void check_batch_values(const Call& call, const Sequences& batch, const Tensor& state_ids, const Tensor& cu_seqlens,
                        int64_t longest) {
  if (!call.checks_values()) return;
  const std::vector<int64_t> offsets = call.read_values(cu_seqlens), ids = call.read_values(state_ids);
  for (const int64_t offset : offsets) call.check_range("cu_seqlens", offset, 0, batch.tokens);
  for (int i = 0; i < batch.count; ++i) {
    check_between(call, "cu_seqlens", "length", offsets[i + 1] - offsets[i], 0, longest);
  }
  std::vector<int64_t> used;
  for (int i = 0; i < batch.count; ++i) {
    if (ids[i] < 0 || offsets[i + 1] == offsets[i]) continue;
    if (ids[i] >= batch.slots) {
      call.refuse("state_ids", "value " + std::to_string(ids[i]), "less than " + std::to_string(batch.slots));
    }
    used.push_back(ids[i]);
  }
  std::sort(used.begin(), used.end());
  if (const auto twice = std::adjacent_find(used.begin(), used.end()); twice != used.end()) {
    call.refuse("state_ids", "value " + std::to_string(*twice) + " twice", "each slot at most once");
  }
}

void check_head_size(const Call& call, const char* name, int64_t size) {
  if (size % 16 == 0 && size >= 16 && size <= kMaxHeadSize) return;
  call.refuse(name, "head size " + std::to_string(size), "a multiple of 16 up to " + std::to_string(kMaxHeadSize));
}

void check_heads(const Call& call, const Tensor& out, const Tensor& query, const Tensor& key, const Tensor& value) {
  call.check_writable("out", out);
  call.check_shape("query", query, {"T", "Hk", "K"});
  call.check_matrix_dtype("query", query);
  check_between(call, "query", "head count", query.size(1), 1, kMaxHeads);
  check_head_size(call, "query", query.size(2));
  call.check_shape("key", key, {query.size(0), query.size(1), query.size(2)});
  call.check_dtype("key", key, {query.dtype()});
  call.check_shape("value", value, {query.size(0), "Hv", "V"});
  call.check_dtype("value", value, {query.dtype()});
  check_between(call, "value", "head count", value.size(1), 1, kMaxHeads);
  if (value.size(1) % query.size(1) != 0) {
    call.refuse("value", "head count " + std::to_string(value.size(1)),
                "a multiple of the " + std::to_string(query.size(1)) + " key heads");
  }
  check_head_size(call, "value", value.size(2));
  call.check_limit("value", value.size(0) * value.size(1), "rows");
  call.check_shape("out", out, {value.size(0), value.size(1), value.size(2)});
  call.check_dtype("out", out, {query.dtype()});
}

Gates checked_gates(const Call& call, const char* name, const Tensor& gates, const Tensor& value) {
  call.check_shape(name, gates, {value.size(0), value.size(1)});
  call.check_any_float(name, gates);
  return {gates.floats(), gates.stride(0)};
}

Gates checked_head_constants(const Call& call, const char* name, const std::optional<Tensor>& constants,
                             const Tensor& value) {
  if (!constants) call.refuse(name, "value None", "a tensor, since a_log and dt_bias go together");
  call.check_shape(name, *constants, {value.size(1)});
  call.check_any_float(name, *constants);
  return {constants->floats(), 0};
}

HeadsView heads_of(const Tensor& tensor) {
  return {tensor.data(), tensor.stride(0), tensor.stride(1), tensor.dim() == 4 ? tensor.stride(2) : 0};
}

void gated_delta_rule(const Call& call, const Tensor& out, const Tensor& query, const Tensor& key, const Tensor& value,
                      const Tensor& log_decay, const Tensor& beta, const Tensor& state, const Tensor& state_ids,
                      const Tensor& cu_seqlens, int64_t max_seqlen, double scale, bool normalize_qk,
                      const std::optional<Tensor>& a_log, const std::optional<Tensor>& dt_bias) {
  DeltaRuleParams params;
  check_heads(call, out, query, key, value);
  params.gates[kLogDecay] = checked_gates(call, "log_decay", log_decay, value);
  params.gates[kBeta] = checked_gates(call, "beta", beta, value);
  call.check_shape("state", state, {"slots", value.size(1), query.size(2), value.size(2)});
  call.check_dtype("state", state, {DType::kFloat32});
  params.batch = checked_batch(call, state, state_ids, cu_seqlens, query.size(0));
  if (max_seqlen < 0) call.refuse("max_seqlen", "value " + std::to_string(max_seqlen), "0 or more");
  call.check_float32("scale", scale);
  if (a_log || dt_bias) {
    params.gates[kALog] = checked_head_constants(call, "a_log", a_log, value);
    params.gates[kDtBias] = checked_head_constants(call, "dt_bias", dt_bias, value);
  }
  const int64_t longest = std::min(max_seqlen, query.size(0));
  check_batch_values(call, params.batch, state_ids, cu_seqlens, longest);
  if (params.batch.tokens == 0 || params.batch.count == 0) return;

  // `out` is copied in as well, for the rows that no sequence owns.
  const auto aligned = [&](const Tensor& t) { return t.has_aligned_rows() ? t : call.contiguous_copy(t); };
  if (!state.has_aligned_rows()) call.warn_of_copy("state", state);
  const Tensor q = aligned(query), k = aligned(key), v = aligned(value), result = aligned(out), pool = aligned(state);
  params.query = heads_of(q);
  params.key = heads_of(k);
  params.value = heads_of(v);
  params.out = heads_of(result);
  params.state = heads_of(pool);
  params.dtype = query.dtype();
  params.key_heads = query.size(1);
  params.value_heads = value.size(1);
  params.key_size = query.size(2);
  params.value_size = value.size(2);
  params.scale = scale;
  params.normalize = normalize_qk;
  if (longest <= kMaxRecurrentTokens) {
    launch_recurrent(params, INT_MAX, call.stream);
  } else {
    // Before any launch, so that no state has changed if it does not fit.
    const int64_t gates_offset = round_up(chunked_scratch_bytes(params, call.stream.device), 16);
    const Tensor scratch = call.scratch(gates_offset + gates_scratch_bytes(params));
    launch_recurrent(params, kMaxRecurrentTokens, call.stream);
    void* const gates = static_cast<char*>(scratch.data()) + gates_offset;
    launch_chunked(with_activated_gates(params, gates, call.stream), scratch.data(), call.stream);
  }
  if (!out.has_aligned_rows()) out.copy_from(result);
  if (!state.has_aligned_rows()) state.copy_from(pool);
}

void causal_conv1d(const Call& call, const Tensor& out, const Tensor& x, const Tensor& weight,
                   const std::optional<Tensor>& bias, const Tensor& state, const Tensor& state_ids,
                   const Tensor& cu_seqlens, const std::optional<std::string>& activation) {
  call.check_writable("out", out);
  call.check_shape("x", x, {"T", "C"});
  call.check_float("x", x);
  const int64_t tokens = x.size(0), channels = x.size(1);
  call.check_limit("x", tokens, "tokens");
  call.check_limit("x", channels, "channels", kMaxTokenColumns);
  call.check_shape("out", out, {tokens, channels});
  call.check_dtype("out", out, {x.dtype()});
  call.check_shape("weight", weight, {channels, "W"});
  call.check_float("weight", weight);
  check_between(call, "weight", "width", weight.size(1), 1, kMaxConvWidth);
  if (bias) {
    call.check_shape("bias", *bias, {channels});
    call.check_float("bias", *bias);
  }
  call.check_shape("state", state, {"slots", channels, "L"});
  call.check_dtype("state", state, {x.dtype()});
  check_between(call, "state", "length", state.size(2), weight.size(1) - 1, kMaxCount);
  ConvParams params;
  params.batch = checked_batch(call, state, state_ids, cu_seqlens, tokens);
  if (activation && *activation != "silu") call.refuse("activation", "value '" + *activation + "'", "'silu' or None");
  check_batch_values(call, params.batch, state_ids, cu_seqlens, tokens);
  if (x.numel() == 0 || params.batch.count == 0) return;

  // In place, a block would overwrite the inputs of the next.
  const Tensor input = x.data() == out.data() ? call.padded_copy(x) : with_matrix_rows(call, x);
  const Tensor result = with_matrix_rows(call, out);
  params.x = input.data();
  params.x_stride = input.stride(0);
  params.out = result.data();
  params.out_stride = result.stride(0);
  params.weight = weight.floats();
  params.weight_stride = weight.stride(0);
  if (bias) params.bias = bias->floats();
  params.state = state.data();
  params.slot_stride = state.stride(0);
  params.channel_stride = state.stride(1);
  params.history_stride = state.stride(2);
  params.dtype = x.dtype();
  params.channels = channels;
  params.width = weight.size(1);
  params.history = state.size(2);
  params.silu = activation.has_value();
  launch_conv(params, call.stream);
  if (result.data() != out.data()) out.copy_from(result.view(out.shape(), result.strides()));
}

const CudaOp<gated_delta_rule> gated_delta_rule_op("gated_delta_rule");
const CudaOp<causal_conv1d> causal_conv1d_op("causal_conv1d");

}  // namespace
}  // namespace ex

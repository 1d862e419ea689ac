#include "bindings/ops/operands.h"
#include "bindings/torch/register.h"

namespace ex {
namespace {

void check_gating(const Call& call, const Tensor& gating) {
  call.check_float("gating", gating);
  call.check_shape("gating", gating, {"T", "E"});
  check_expert_count(call, "gating", gating.size(1));
}

void route(const Call& call, const Tensor& gating, bool renormalize, const Tensor& weights, const Tensor& ids,
           IndexView token_expert_indices) {
  topk_softmax({router_of(gating, renormalize),
                static_cast<int>(gating.size(0)),
                static_cast<int>(gating.size(1)),
                static_cast<int>(ids.size(1)),
                weights.data<float>(),
                {ids.data(), 1, ids.dtype() == DType::kInt64},
                token_expert_indices},
               call.stream);
}

std::tuple<Tensor, Tensor> topk_softmax_new(const Call& call, const Tensor& gating, int64_t topk, bool renormalize) {
  check_gating(call, gating);
  check_topk(call, "topk", "value", topk, gating.size(1));
  check_slots(call, "gating", gating.size(0) * topk);
  Tensor weights = call.empty({gating.size(0), topk}, DType::kFloat32);
  Tensor ids = call.empty({gating.size(0), topk}, DType::kInt32);
  route(call, gating, renormalize, weights, ids, {});
  return {std::move(weights), std::move(ids)};
}

void topk_softmax_out(const Call& call, const Tensor& topk_weights, const Tensor& topk_ids,
                      const Tensor& token_expert_indices, const Tensor& gating, bool renormalize) {
  check_gating(call, gating);
  const int64_t tokens = gating.size(0);
  call.check_any_float("topk_weights", topk_weights);
  call.check_shape("topk_weights", topk_weights, {tokens, "k"});
  const int64_t topk = topk_weights.size(1);
  check_topk(call, "topk_weights", "top-k", topk, gating.size(1));
  check_slots(call, "gating", tokens * topk);
  call.check_index("topk_ids", topk_ids);
  call.check_shape("topk_ids", topk_ids, {tokens, topk});
  call.check_index("token_expert_indices", token_expert_indices);
  call.check_shape("token_expert_indices", token_expert_indices, {tokens, topk});
  call.check_writable("topk_weights", topk_weights);
  call.check_writable("topk_ids", topk_ids);
  call.check_writable("token_expert_indices", token_expert_indices);

  const auto target = [&](const Tensor& out, DType dtype) {
    return out.is_contiguous() && out.dtype() == dtype ? out : call.empty(out.shape(), dtype);
  };
  const Tensor weights = target(topk_weights, DType::kFloat32), ids = target(topk_ids, topk_ids.dtype());
  const Tensor indices = target(token_expert_indices, token_expert_indices.dtype());
  route(call, gating, renormalize, weights, ids, {indices.data(), 1, indices.dtype() == DType::kInt64});
  if (weights.data() != topk_weights.data()) topk_weights.copy_from(weights);
  if (ids.data() != topk_ids.data()) topk_ids.copy_from(ids);
  if (indices.data() != token_expert_indices.data()) token_expert_indices.copy_from(indices);
}

void check_ids(const Call& call, const char* name, const Tensor& ids, int64_t num_experts) {
  call.check_index(name, ids);
  if (ids.dim() != 1 && ids.dim() != 2) call.refuse(name, "shape " + to_text(ids.shape()), "shape [S] or [T, k]");
  check_slots(call, name, ids.numel());
  call.check_range("num_experts", num_experts, 1, kMaxExperts);
}

// Fills in the ids and the scratch, and sorts.
void sort(const Call& call, const Tensor& ids, int64_t num_experts, SortParams params) {
  const Tensor flat = call.contiguous(ids);
  params.ids = {flat.data(), 1, flat.dtype() == DType::kInt64};
  params.slots = static_cast<int>(ids.numel());
  params.experts = static_cast<int>(num_experts);
  const Tensor scratch = call.empty({sort_scratch_ints(params.slots, params.experts)}, DType::kInt32);
  params.scratch = scratch.data<int>();
  sort_slots(params, call.stream);
}

void check_buffer(const Call& call, const char* name, const Tensor& buffer, int64_t least) {
  call.check_index(name, buffer);
  call.check_shape(name, buffer, {"length"});
  check_between(call, name, "length", buffer.size(0), least, kMaxCount);
}

void moe_align_block_size(const Call& call, const Tensor& topk_ids, int64_t num_experts, int64_t block_size,
                          const Tensor& sorted_ids, const Tensor& expert_ids, const Tensor& num_tokens_post_pad) {
  check_ids(call, "topk_ids", topk_ids, num_experts);
  call.check_range("block_size", block_size, 1, kMaxCount);
  // The most blocks that any routing can fill: every expert in use is one slot into its last block.
  const int64_t slots = topk_ids.numel();
  const int64_t blocks = (slots + std::min(slots, num_experts) * (block_size - 1)) / block_size;
  check_buffer(call, "sorted_ids", sorted_ids, blocks * block_size);
  check_buffer(call, "expert_ids", expert_ids, blocks);
  call.check_index("num_tokens_post_pad", num_tokens_post_pad);
  if (num_tokens_post_pad.numel() != 1) {
    call.refuse("num_tokens_post_pad", "shape " + to_text(num_tokens_post_pad.shape()), "one element");
  }
  call.check_writable("sorted_ids", sorted_ids);
  call.check_writable("expert_ids", expert_ids);

  SortParams params{};
  params.block_size = static_cast<int>(block_size);
  params.sorted_slots = sorted_ids.indices();
  params.sorted_length = static_cast<int>(sorted_ids.size(0));
  params.filler = static_cast<int>(slots);
  params.block_experts = expert_ids.indices();
  params.block_experts_length = static_cast<int>(expert_ids.size(0));
  params.padded_total = num_tokens_post_pad.indices();
  sort(call, topk_ids, num_experts, params);
}

std::tuple<Tensor, Tensor, Tensor, Tensor> moe_gen_idx(const Call& call, const Tensor& expert_ids,
                                                       int64_t num_experts) {
  check_ids(call, "expert_ids", expert_ids, num_experts);
  const int64_t slots = expert_ids.numel();
  Tensor src_dst = call.empty({slots}, DType::kInt32), dst_src = call.empty({slots}, DType::kInt32);
  Tensor sizes = call.empty({num_experts}, DType::kInt32), cumsum = call.empty({num_experts}, DType::kInt64);
  SortParams params{};
  params.sorted_slots = {dst_src.data()};
  params.sorted_length = static_cast<int>(slots);
  params.slot_rows = src_dst.data<int>();
  params.sizes = sizes.data<int>();
  params.ends = cumsum.data<int64_t>();
  sort(call, expert_ids, num_experts, params);
  return {std::move(src_dst), std::move(dst_src), std::move(sizes), std::move(cumsum)};
}

const CudaOp<topk_softmax_new> topk_softmax_op("topk_softmax");
const CudaOp<topk_softmax_out> topk_softmax_out_op("topk_softmax", "out");
const CudaOp<moe_align_block_size> align_op("moe_align_block_size");
const CudaOp<moe_gen_idx> gen_idx_op("moe_gen_idx");

}  // namespace
}  // namespace ex

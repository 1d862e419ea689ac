// What EX_KERNELS_CHECK=1 checks in the lengths and page tables of an attention call.
#pragma once

#include <optional>

#include "attention/attention.h"
#include "bindings/torch/call.h"

namespace ex {

struct AttentionIndices {
  const Tensor* block_tables;  // null for packed keys
  int64_t blocks;
  const std::optional<Tensor>& kv_starts;
};

void check_decode_values(const Call& call, const attention::Params& params, const AttentionIndices& indices,
                         const Tensor& seq_lens);

void check_prefill_values(const Call& call, const attention::Params& params, const AttentionIndices& indices,
                          const Tensor& cu_seqlens_q, const Tensor& cu_seqlens_k);

}  // namespace ex

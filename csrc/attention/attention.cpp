// Picks the kernel for a call, and sizes what the kernels share.
#include <cmath>

#include "attention/common/launchers.h"

namespace ex::attention {

Scoring::Scoring(double score_scale, double softcap, FloatView slopes, FloatView sinks) : slopes(slopes), sinks(sinks) {
  // Beyond these bounds a cap changes no float32 score, or makes every score 0.
  const bool capped = softcap > 0 && softcap < 1e30;
  softcap = std::max(softcap, 1e-20);
  // The softmax takes the maximum before it applies `factor`, and multiplies -inf by it.
  plain = !capped && !slopes && score_scale > 1e-30;
  const auto finite = [](double x) { return std::clamp(x, -0x1p126, 0x1p126); };
  factor = plain ? finite(score_scale * M_LOG2E) : 1;
  huge = std::min(0x1p26 / factor, 0x1p127);
  exact_factor = std::exp2(std::ceil(std::log2(double{factor})));
  scale = finite(capped ? score_scale / softcap : score_scale * M_LOG2E);
  cap = capped ? softcap * M_LOG2E : 0;
}

int most_visible_keys(const Params& params) {
  return std::min<int64_t>(params.max_keys, int64_t{params.window_left} + params.max_queries);
}

int token_bytes(const Params& params) {
  return (params.key_size + params.value_size) * (params.cache_dtype == DType::kFloat8 ? 1 : 2);
}

int resident_blocks(const Device& device, int blocks_per_sm, int shared_bytes) {
  const int reserved = device.tier >= Tier::kSm80 ? 1024 : 0;
  return device.sm_count * std::clamp(device.shared_bytes_per_sm / (shared_bytes + reserved), 1, blocks_per_sm);
}

WorkList allocate_works(const Params& params, int works, int partials, int rows, const Allocate& allocate) {
  const int64_t partial_rows = int64_t{partials} * rows;
  const int64_t row_bytes = params.value_size * sizeof(float) + sizeof(RowWeight);
  WorkList list{};
  list.works = static_cast<Work*>(allocate(works * sizeof(Work) + partial_rows * row_bytes + sizeof(int)));
  list.count = works;
  list.partials.values = reinterpret_cast<float*>(list.works + works);
  list.partials.weights = reinterpret_cast<RowWeight*>(list.partials.values + partial_rows * params.value_size);
  list.partials.rows = rows;
  list.next = reinterpret_cast<int*>(list.partials.weights + partial_rows);
  return list;
}

void finish_prefill(const Params& params, const WorkList& list, const Stream& stream) {
  if (list.front > 0) return merge_pieces(params, {list.works, list.front, 1, 0, 0, list.partials}, stream);
  if (list.splits == 1) return;
  merge_pieces(params, {list.works, list.count / list.splits, list.splits, 0, list.splits, list.partials}, stream);
}

void run(const Params& params, const Stream& stream, const Allocate& allocate) {
  if (int64_t{params.max_queries} * params.group.value <= kDecodeRows) return run_decode(params, stream, allocate);
  if (stream.device.tier == Tier::kSm90) return run_prefill_sm90(params, stream, allocate);
  run_prefill_mma(params, stream, allocate);
}

}  // namespace ex::attention

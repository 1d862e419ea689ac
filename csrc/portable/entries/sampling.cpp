// The choice of each row's next token.
#include "portable/entry.h"
#include "sampling/sample.h"

namespace ex::portable {
namespace {

void sample(const Launch& call, TensorView tokens, TensorView logits, TensorView uniform, TensorView temperature,
            TensorView top_k, TensorView top_p, TensorView min_p, TensorView penalty, TensorView seen) {
  SampleParams params{logits.floats(), logits.stride(0)};
  params.uniform = uniform.floats();
  params.temperature = temperature.floats();
  params.top_k = top_k.indices();
  params.top_p = top_p.floats();
  params.min_p = min_p.floats();
  params.penalty = penalty.floats();
  params.seen = seen.data<uint8_t>();
  params.seen_row_stride = seen.stride(0);
  params.seen_stride = seen.stride(1);
  params.rows = logits.size(0);
  params.vocabulary = logits.size(1);
  params.tokens = tokens.data<int64_t>();
  launch_sample(params, call.scratch(sample_scratch_bytes(params)), call.stream);
}

}  // namespace

EX_PORTABLE_ENTRY(sample)

}  // namespace ex::portable

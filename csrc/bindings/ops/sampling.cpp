// sample. The checks follow those of ex_kernels/sampling.py.
#include "bindings/ops/operands.h"
#include "bindings/torch/register.h"
#include "sampling/sample.h"

namespace ex {
namespace {

using Optional = std::optional<Tensor>;

FloatView checked_setting(const Call& call, const char* name, const Optional& setting, int64_t rows) {
  if (!setting) return {};
  call.check_dtype(name, *setting, {DType::kFloat32});
  call.check_shape(name, *setting, {rows});
  return setting->floats();
}

void check_seen(const Call& call, const Tensor& seen, const Tensor& logits) {
  call.check_dtype("seen", seen, {seen.dtype()});  // for its device: no kernel computes in bool, so DType lacks it
  if (seen.dtype_name() != "bool") call.refuse("seen", "dtype " + seen.dtype_name(), "bool");
  call.check_shape("seen", seen, {logits.size(0), logits.size(1)});
}

Tensor sample(const Call& call, const Tensor& logits, const Optional& uniform, const Optional& temperature,
              const Optional& top_k, const Optional& top_p, const Optional& min_p, const Optional& repetition_penalty,
              const Optional& seen) {
  call.check_float("logits", logits);
  call.check_shape("logits", logits, {"B", "V"});
  const int64_t rows = logits.size(0);
  call.check_limit("logits", rows, "rows");
  check_between(call, "logits", "vocabulary size", logits.size(1), 1, kMaxVocabulary);
  SampleParams params;
  params.uniform = checked_setting(call, "uniform", uniform, rows);
  params.temperature = checked_setting(call, "temperature", temperature, rows);
  if (top_k) {
    check_index_list(call, "top_k", *top_k, rows);
    params.top_k = top_k->indices();
  }
  params.top_p = checked_setting(call, "top_p", top_p, rows);
  params.min_p = checked_setting(call, "min_p", min_p, rows);
  params.penalty = checked_setting(call, "repetition_penalty", repetition_penalty, rows);
  if (seen) {
    check_seen(call, *seen, logits);
    params.seen = seen->data<uint8_t>();
    params.seen_row_stride = seen->stride(0);
    params.seen_stride = seen->stride(1);
  } else if (repetition_penalty) {
    call.refuse("seen", "value None", "a tensor beside repetition_penalty");
  }
  Tensor tokens = call.empty({rows}, DType::kInt64);
  if (rows == 0) return tokens;
  params.logits = logits.floats();
  params.logits_row_stride = logits.stride(0);
  params.rows = static_cast<int>(rows);
  params.vocabulary = static_cast<int>(logits.size(1));
  params.tokens = tokens.data<int64_t>();
  const Tensor scratch = call.scratch(sample_scratch_bytes(params));
  launch_sample(params, scratch.data(), call.stream);
  return tokens;
}

const CudaOp<sample> sample_op("sample");

}  // namespace
}  // namespace ex

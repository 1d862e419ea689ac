// merge_attention.
#include "attention/combine.h"
#include "portable/entry.h"

namespace ex::portable {
namespace {

attention::CombineParams::Result result_of(TensorView values, TensorView log_sums) {
  return {values.heads(), {log_sums.data(), log_sums.stride(0), log_sums.stride(1)}};
}

void merge_attention(const Launch& call, TensorView out, TensorView first, TensorView first_lse, TensorView second,
                     TensorView second_lse, TensorView lse) {
  attention::combine(
      {result_of(first, first_lse), result_of(second, second_lse), result_of(out, lse), first.dtype(),
       first.size(0) * first.size(1), first.size(1), first.size(2), have_aligned_rows(first, second, out)},
      call.stream);
}

}  // namespace

EX_PORTABLE_ENTRY(merge_attention)

}  // namespace ex::portable

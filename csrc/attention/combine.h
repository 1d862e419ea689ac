// The op merge_attention: one result from two, each over a part of the keys.
#pragma once

#include "core/heads_view.h"
#include "runtime/device.h"

namespace ex::attention {

// Tokens are the outer level of every view, and a log-sum-exp is a head of size 1.
struct CombineParams {
  struct Result {
    HeadsView values, log_sums;
  };
  Result first, second;
  Result merged;  // its log_sums may have no data; either tensor may be that of `first` or `second`
  DType dtype;
  int rows, heads, size;
  bool aligned;  // every row of values is dense and starts on a 16-byte boundary
};

void combine(const CombineParams& params, const Stream& stream);

}  // namespace ex::attention

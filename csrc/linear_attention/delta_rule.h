// The gated delta rule. All strides are in elements, and all rows are dense and start on a 16-byte boundary.
#pragma once

#include "core/heads_view.h"
#include "linear_attention/sequences.h"
#include "runtime/device.h"

namespace ex::linear_attention {

constexpr int kMaxHeadSize = 256;
constexpr int kMaxHeads = 1024;
constexpr float kNormEpsilon = 1e-6f;
// Longer sequences go in chunks. Up to here the recurrence's arithmetic hides behind the traffic of the state.
constexpr int kMaxRecurrentTokens = 16;

// One number for each token and value head.
struct Gates {
  FloatView heads;
  int64_t token_stride = 0;
};

// With the last two, which all tokens share, the first two are the projections a and b that gates.cuh activates.
enum GateInput { kLogDecay, kBeta, kALog, kDtBias, kGateInputs };

struct DeltaRuleParams {
  HeadsView query, key, value, out;  // the outer index is the token
  HeadsView state;                   // slot, value head, row of K
  Gates gates[kGateInputs];
  Sequences batch;
  DType dtype = DType::kOther;
  int key_heads = 0;
  int value_heads = 0;
  int key_size = 0;
  int value_size = 0;
  float scale = 1;
  bool normalize = true;

  EX_HOST_DEVICE bool has_raw_gates() const { return static_cast<bool>(gates[kALog].heads); }
};

// Serves padding, and the sequences of up to `max_tokens`.
void launch_recurrent(const DeltaRuleParams& params, int max_tokens, const Stream& stream);

// Activates raw gates into the scratch, and returns the call that reads them there.
int64_t gates_scratch_bytes(const DeltaRuleParams& params);
DeltaRuleParams with_activated_gates(const DeltaRuleParams& params, void* scratch, const Stream& stream);

// Serves the sequences of more than kMaxRecurrentTokens. The gates must not be raw.
int64_t chunked_scratch_bytes(const DeltaRuleParams& params, const Device& device);
void launch_chunked(const DeltaRuleParams& params, void* scratch, const Stream& stream);

}  // namespace ex::linear_attention

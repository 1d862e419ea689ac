// For the chunked kernels, in which one warp fetches the gates while the others wait.
#include "linear_attention/gates.cuh"
#include "ptx/arch.cuh"
#include "runtime/launch.cuh"

namespace ex::linear_attention {
namespace {

constexpr int kGateThreads = 256;

__global__ void __launch_bounds__(kGateThreads)
    delta_rule_gates(const EX_GRID_CONSTANT DeltaRuleParams p, float* log_decay, float* beta) {
  const int index = blockIdx.x * kGateThreads + threadIdx.x, token = index / p.value_heads,
            head = index % p.value_heads;
  ptx::begin_kernel();
  if (token >= p.batch.tokens) return;
  const auto input = [&](GateInput which) { return load_gate(p.gates[which], token, head); };
  const TokenGates gates = activate_gates(input(kLogDecay), input(kBeta), input(kALog), input(kDtBias));
  log_decay[index] = gates.log_decay;
  beta[index] = gates.beta;
}

}  // namespace

int64_t gates_scratch_bytes(const DeltaRuleParams& p) {
  return p.has_raw_gates() ? 2 * int64_t{p.batch.tokens} * p.value_heads * sizeof(float) : 0;
}

DeltaRuleParams with_activated_gates(const DeltaRuleParams& p, void* scratch, const Stream& stream) {
  if (!p.has_raw_gates()) return p;
  const int count = p.batch.tokens * p.value_heads;
  float* const log_decay = static_cast<float*>(scratch);
  float* const beta = log_decay + count;
  launch(delta_rule_gates, {dim3(ceil_div(count, kGateThreads)), dim3(kGateThreads)}, stream, p, log_decay, beta);
  DeltaRuleParams activated = p;
  activated.gates[kLogDecay] = {{log_decay}, p.value_heads};
  activated.gates[kBeta] = {{beta}, p.value_heads};
  activated.gates[kALog] = activated.gates[kDtBias] = {};
  return activated;
}

}  // namespace ex::linear_attention

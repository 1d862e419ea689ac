// Picks the kernel for a call, and sizes its grid and scratch.
#include <algorithm>

#include "attention/latent/plan.h"

namespace ex::latent {
namespace {

Plan make_plan(const Params& params, const Device& device, int group_heads, int tile_keys) {
  Plan plan{};
  plan.groups = ceil_div(params.heads, group_heads);
  plan.parts = Divisor(std::max(device.sm_count / plan.groups, 1));
  plan.head_runs = Divisor(params.rank / 8);
  const int64_t most_keys = int64_t{params.sequences} * params.max_keys;
  while (1 << plan.unit_shift < tile_keys || most_keys >> plan.unit_shift > 1 << 30) ++plan.unit_shift;
  return plan;
}

void allocate_scratch(Plan& plan, const Params& params, const attention::Allocate& allocate) {
  const int64_t rows = int64_t{slot_of(plan.parts.value, false)} * params.heads, row_bytes = 2 * params.rank;
  char* scratch = static_cast<char*>(allocate(rows * (row_bytes + sizeof(Mass)) + plan.parts.value * sizeof(Split)));
  plan.partials = {scratch, params.heads * row_bytes, row_bytes};
  plan.masses = reinterpret_cast<Mass*>(scratch + rows * row_bytes);
  plan.splits = reinterpret_cast<Split*>(plan.masses + rows);
}

}  // namespace

void run(const Params& params, const Stream& stream, const attention::Allocate& allocate) {
  const Device& device = stream.device;
  // With one block of 16 heads, mma.sync keeps up with memory.
  const bool uses_wgmma = device.tier == Tier::kSm90 && params.heads > 16;
  Plan plan = uses_wgmma ? make_plan(params, device, kSm90Heads, kSm90Keys)
                         : make_plan(params, device, kMostMmaHeads, kMmaKeys);
  allocate_scratch(plan, params, allocate);
  (uses_wgmma ? launch_sm90 : launch_mma)(params, plan, stream);
  launch_merge(params, plan, stream);
}

}  // namespace ex::latent

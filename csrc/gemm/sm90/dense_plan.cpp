// The plan of a dense product on Hopper: of all kernels, tiles and splits, the one with the least estimated time.
#include <cmath>
#include <map>
#include <tuple>

#include "gemm/sm90/plan.h"

namespace ex {
namespace {

GemmProblem with_roles_flipped(GemmProblem p) {
  std::swap(p.rows, p.columns);
  return p;
}

GemmPlan persistent(const GemmProblem& given, GemmKernel kernel, int rows, const Device& device) {
  const bool flips = kernel == GemmKernel::kSm90Flipped || kernel == GemmKernel::kSm90Wide;
  const GemmProblem p = flips ? with_roles_flipped(given) : given;
  const int cluster = block_column_tiles(p) % 2 == 0 && rows > tuned("T_CLUSTER", 64) ? 2 : 1;
  return plan_persistent(p, kernel, rows, cluster, p.n_major ? 64 : rows / cluster, device);
}

GemmPlan split(const GemmProblem& p, int tile_rows, int tile_columns, int splits, int blocks_per_sm,
               const Device& device) {
  const int steps = ceil_div(p.size_k, sm90_stage_k(p.format)), own_steps = ceil_div(steps, splits);
  GemmPlan plan{GemmKernel::kSm90Split, tile_rows, tile_columns};
  plan.splits = ceil_div(steps, own_steps);
  plan.blocks = ceil_div(p.rows, tile_rows) * ceil_div(p.columns, tile_columns) * plan.splits;
  const int stage_bytes = sm90_stage_bytes(p.format, tile_columns, tile_rows);
  const int room = shared_bytes_of_block(blocks_per_sm, device) - kSplitStagesOffset;
  plan.stages = std::min({kMaxStages, room / stage_bytes, own_steps});
  plan.shared_bytes = kSplitStagesOffset + std::max(plan.stages * stage_bytes, tile_rows * kSplitRowFloats * 4);
  // Or one SM might take a third block while another idles.
  plan.shared_bytes = std::max(plan.shared_bytes, shared_bytes_of_block(blocks_per_sm + 1, device) + 1024);
  if (int64_t{p.columns} * p.size_k * info_of(p.format).bits <= int64_t{tuned("T_PREFETCH", 8)} << 23)
    plan.prefetch_k = p.size_k;
  return plan;
}

}  // namespace

GemmPlan plan_sm90_dense(const GemmProblem& p, const Device& device) {
  const bool tail = p.columns != tuned("T_N", p.columns);  // TUNING
  const auto T = [&](const char* name, int otherwise) {
    return tuned((std::string(tail ? "T_TAIL_" : "T_") + name).c_str(), otherwise);
  };
  const auto which = static_cast<GemmKernel>(T("KERNEL", 2));
  GemmProblem head = p;
  head.columns = T("COLUMNS", p.columns);
  GemmPlan plan = which == GemmKernel::kSm90Split
                      ? split(head, T("ROWS", 64), T("COLS", 128), T("SPLITS", 1), T("PER_SM", 1), device)
                      : persistent(head, which, T("ROWS", 0), device);
  plan.columns = T("COLUMNS", 0);
  return plan;
}

}  // namespace ex

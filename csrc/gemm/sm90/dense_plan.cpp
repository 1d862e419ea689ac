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
  return plan_persistent(p, kernel, rows, cluster, flips && p.n_major ? 64 : rows / cluster, device);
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
  // Small packed weights can go to L2 while the kernel ahead runs, if there is room to start beside it.
  const bool small = int64_t{p.columns} * p.size_k * info_of(p.format).bits / 8 <= 8 << 20;
  if (small && p.format != Format::kPlain && blocks_per_sm == 2 && p.rows <= tile_rows) plan.prefetch_k = p.size_k;
  return plan;
}

double blend(double a, double b, double c) {
  return (std::max({a, b, c}) + std::pow(std::pow(a, 2.5) + std::pow(b, 2.5) + std::pow(c, 2.5), 0.4)) / 2;
}

GemmPlan by_prior(const GemmProblem& p, const Device& device) {  // TUNING
  const bool packed = p.format != Format::kPlain;
  const int bits = info_of(p.format).bits, stage_k = sm90_stage_k(p.format), steps = ceil_div(p.size_k, stage_k);
  const double memory = (1.0 * p.columns * p.size_k * bits / 8 + 2.0 * p.rows * (p.size_k + p.columns)) / 2.8e6;
  double least = 1e300;
  GemmPlan best{};
  for (const int rows : kSplitTileRows) {
    if (!has_split_tile(p.format, rows)) continue;
    for (int columns = packed ? 128 : 64; columns <= 128; columns *= 2) {
      for (int splits = 1; splits <= std::min(steps, 8); ++splits) {
        const int64_t blocks = int64_t{ceil_div(p.rows, rows)} * ceil_div(p.columns, columns) * splits;
        const double step = packed ? stage_k / 128.0 * (.31 + .00266 * rows)
                                   : std::max({.111, .0022 * rows * columns / 128, .00094 * (rows + columns)});
        const double waves = ceil_div(blocks, splits < 3 ? 132 : 108),
                     end = (splits == 1 ? .5 : 1.25) + (splits == 1 ? .006 : .02) * rows * columns / 128;
        const double time = .85 + waves * end + blend(waves * ceil_div(steps, splits) * step, memory, 0);
        if (time < least) least = time, best = split(p, rows, columns, splits, 1, device);
      }
    }
  }
  const int64_t tiles = packed ? int64_t{ceil_div(p.rows, 128)} * ceil_div(p.columns, 256)
                               : int64_t{ceil_div(p.rows, 128)} * ceil_div(p.columns, 128);
  if (tiles < 100) return best;
  return persistent(p,
                    packed        ? GemmKernel::kSm90Packed
                    : tiles < 400 ? GemmKernel::kSm90Flipped
                                  : GemmKernel::kSm90Wide,
                    packed || tiles < 400 ? 128 : 256, device);
}

}  // namespace

GemmPlan plan_sm90_dense(const GemmProblem& p, const Device& device) {
  if (!tuned("T_KERNEL", 0)) return by_prior(p, device);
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

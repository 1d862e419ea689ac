// The choice between Hopper's GEMM kernels and their tiles.
#include "gemm/plan.h"

namespace ex {
namespace {

constexpr int kReservedBytes = 1024;  // of shared memory, for each block

int shared_bytes_of_block(int blocks_per_sm, const Device& device) {
  return std::min(device.shared_bytes, device.shared_bytes_per_sm / blocks_per_sm - kReservedBytes);
}

GemmProblem with_roles_flipped(GemmProblem p) {
  std::swap(p.rows, p.columns);
  return p;
}

// Packed weights' two consumers take neighbouring tiles, because unpacking is the limit.
int tiles_of_block(const GemmProblem& p) { return p.format == Format::kPlain ? 1 : 2; }
int block_column_tiles(const GemmProblem& p) { return ceil_div(column_tiles(p), tiles_of_block(p)); }

GemmPlan persistent(const GemmProblem& p, GemmKernel kernel, int tile_rows, int cluster, int box_rows,
                    const Device& device, int blocks_per_sm = 1) {
  GemmPlan plan{kernel, tile_rows};
  plan.cluster = cluster;
  plan.box_rows = box_rows;
  const int stage_bytes =
      sm90_stage_bytes(p.format, tiles_of_block(p) * kTileWeightRows, round_up(tile_rows, box_rows));
  plan.stages = std::min(kMaxStages, (shared_bytes_of_block(blocks_per_sm, device) - kStagesOffset) / stage_bytes);
  plan.shared_bytes = kStagesOffset + plan.stages * stage_bytes;
  const int64_t tiles = most_row_tiles(p, tile_rows) * ceil_div(block_column_tiles(p), cluster);
  plan.blocks = cluster * std::min<int64_t>(blocks_per_sm * device.sm_count / cluster, tiles);
  return plan;
}

int mean_row_tiles(const GemmProblem& p) { return ceil_div(mean_rows(p), kPlainMaxRows); }

// Small tiles leave room for more stages of weights, but a busy expert should still fit one.
GemmPlan plan_routed(const GemmProblem& p, const Device& device) {
  const bool packed = p.format != Format::kPlain;
  const int mean = mean_rows(p), columns = block_column_tiles(p);
  if (packed && mean <= tuned("T_SHORT_MEAN", 34)) {  // beyond that, more than a few groups would not fit a short tile
    // Two blocks might share an SM while another idles.
    const bool few_tiles = int64_t{std::min(p.groups, p.rows)} * columns <= device.sm_count;
    const int rows = mean <= 6 ? 16 : mean <= tuned("T_MID", 20) ? 32 : kShortPackedMaxRows;
    return persistent(p, GemmKernel::kSm90ShortPacked, rows, 1, rows % 16 ? rows : 16, device, few_tiles ? 1 : 2);
  }
  const int rows =
      std::min<int64_t>(packed ? kPackedMaxRows : kPlainMaxRows, round_up(int64_t{mean} * (packed ? 2 : 4), 32));
  // An odd count gains an empty tile. Among many, that costs less than sharing saves, unless unpacking is the limit.
  const bool pairs_up = columns % 2 == 0 || (columns > 16 && !packed);
  const int cluster = !p.gathered && mean >= 96 && pairs_up ? 2 : 1;
  return persistent(p, packed ? GemmKernel::kSm90Packed : GemmKernel::kSm90Plain, rows, cluster,
                    mean <= 16  ? 16
                    : rows % 32 ? 48
                                : 32,
                    device);
}

// Of one step along K, through all waves over the SMs.
int64_t cycles(const GemmProblem& p, int tile_rows, const Device& device) {
  const int multiply = 4 * tile_rows, load = (kTileWeightRows + tile_rows) * 9 / 4;  // an SM takes 57 bytes a cycle
  return ceil_div(ceil_div(int64_t{p.rows}, tile_rows) * block_column_tiles(p), device.sm_count) *
         std::max(multiply, load);
}

int best_tile_rows(const GemmProblem& p, int best, const Device& device) {
  for (int rows = best - 16; rows > 0; rows -= 16) {
    if (cycles(p, rows, device) < cycles(p, best, device)) best = rows;
  }
  return best;
}

GemmPlan dense(const GemmProblem& p, GemmKernel kernel, int rows, const Device& device) {
  const int cluster = block_column_tiles(p) % 2 == 0 && rows > 64 && tuned("T_CLUSTER", 1) ? 2 : 1;
  return persistent(p, kernel, rows, cluster, p.n_major ? 64 : rows / cluster, device);
}

GemmPlan split(const GemmProblem& p, int tile_rows, int splits, const Device& device) {
  const int stage_k = sm90_stage_k(p.format), steps = ceil_div(p.size_k, stage_k), own_steps = ceil_div(steps, splits);
  GemmPlan plan{GemmKernel::kSm90Split, tile_rows};
  plan.splits = ceil_div(steps, own_steps);
  plan.tile_columns = tuned("T_COLS", 128);
  plan.blocks = ceil_div(p.rows, tile_rows) * ceil_div(p.columns, plan.tile_columns) * plan.splits;
  const int stage_bytes = sm90_stage_bytes(p.format, plan.tile_columns, tile_rows),
            per_sm = tuned("T_PER_SM", split_blocks_per_sm(p.format, tile_rows));
  const int room = shared_bytes_of_block(per_sm, device) - kSplitStagesOffset;
  plan.stages = std::min({kMaxStages, room / stage_bytes, own_steps});
  plan.shared_bytes = kSplitStagesOffset + std::max(plan.stages * stage_bytes, tile_rows * kSplitRowFloats * 4);
  plan.shared_bytes = std::max(plan.shared_bytes, shared_bytes_of_block(per_sm + 1, device) + 1024);
  if (int64_t{p.columns} * p.size_k * info_of(p.format).bits <= int64_t{tuned("T_PREFETCH", 8)} << 23)
    plan.prefetch_k = p.size_k;
  return plan;
}

GemmPlan plan_dense(const GemmProblem& p, const Device& device) {
  const GemmProblem flipped = with_roles_flipped(p);
  if (const int kernel = tuned("T_KERNEL", 0)) {  // TUNING
    const auto which = static_cast<GemmKernel>(kernel);
    if (which == GemmKernel::kSm90Split) return split(p, tuned("T_ROWS", 0), tuned("T_SPLITS", 1), device);
    return dense(which == GemmKernel::kSm90Flipped || which == GemmKernel::kSm90Wide ? flipped : p, which,
                 tuned("T_ROWS", 0), device);
  }
  if (p.rows <= 256) {
    int rows = 8;
    for (const int candidate : kSplitTileRows)
      if (has_split_tile(p.format, candidate) && rows < std::min(p.rows, 128)) rows = candidate;
    const int tiles = ceil_div(p.rows, rows) * column_tiles(p);
    return split(p, rows, std::clamp(std::min(device.sm_count / tiles, p.size_k / 128), 1, kMaxSplits), device);
  }
  if (p.format != Format::kPlain)
    return dense(p, GemmKernel::kSm90Packed, best_tile_rows(p, kPackedMaxRows, device), device);
  const int rows = best_tile_rows(flipped, kPlainMaxRows, device);
  const int64_t in_turns = cycles(flipped, rows, device), wide = cycles(flipped, kWideRows, device);
  if (!p.n_major) {
    const int plain_rows = best_tile_rows(p, kPlainMaxRows, device);
    if (cycles(p, plain_rows, device) < std::min(in_turns, wide))
      return dense(p, GemmKernel::kSm90Plain, plain_rows, device);
  }
  return wide <= in_turns ? dense(flipped, GemmKernel::kSm90Wide, kWideRows, device)
                          : dense(flipped, GemmKernel::kSm90Flipped, rows, device);
}

}  // namespace

GemmPlan plan_sm90_gemm(const GemmProblem& p, const Device& device) {
  if (!p.routed) return plan_dense(p, device);
  GemmPlan plan = plan_routed(p, device);
  // A group's two tiles are about equal, so at a fixed stride their blocks stay in step, which is faster still.
  plan.claims_tiles = !(p.format == Format::kPlain && p.gathered && mean_row_tiles(p) == 2);
  return plan;
}

// A cluster can share rows that lie in order, but not gathered ones. Sharing spares L2, which repays the copy where
// groups are tall and each row meets many weights.
bool repays_copying_rows(const GemmProblem& p, const Device& device) {
  return device.tier == Tier::kSm90 && p.format == Format::kPlain && mean_row_tiles(p) > 2 && p.columns >= 2048;
}

}  // namespace ex

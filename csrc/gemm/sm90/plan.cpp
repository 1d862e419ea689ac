// The plan of a grouped product on Hopper.
#include "gemm/sm90/plan.h"

namespace ex {
namespace {

int mean_row_tiles(const GemmProblem& p) { return ceil_div(mean_rows(p), kPlainMaxRows); }

// Small tiles leave room for more stages of weights, but a busy expert should still fit one.
GemmPlan choose_tiles(const GemmProblem& p, const Device& device) {
  const bool packed = p.format != Format::kPlain;
  const int mean = mean_rows(p), columns = block_column_tiles(p);
  if (packed && mean <= 26) {  // beyond that, more than a few groups would not fit a short tile
    // Two blocks might share an SM while another idles.
    const bool few_tiles = int64_t{std::min(p.groups, p.rows)} * columns <= device.sm_count;
    const int rows = mean <= 6 ? 16 : mean <= 20 ? 32 : kShortPackedMaxRows;
    return plan_persistent(p, GemmKernel::kSm90ShortPacked, rows, 1, rows % 16 ? rows : 16, device, few_tiles ? 1 : 2);
  }
  const int rows =
      std::min<int64_t>(packed ? kPackedMaxRows : kPlainMaxRows, round_up(int64_t{mean} * (packed ? 2 : 4), 32));
  // An odd count gains an empty tile. Among many, that costs less than sharing saves, unless unpacking is the limit.
  const bool pairs_up = columns % 2 == 0 || (columns > 16 && !packed);
  const int cluster = !p.gathered && mean >= 96 && pairs_up ? 2 : 1;
  return plan_persistent(p, packed ? GemmKernel::kSm90Packed : GemmKernel::kSm90Plain, rows, cluster,
                         mean <= 16  ? 16
                         : rows % 32 ? 48
                                     : 32,
                         device);
}

}  // namespace

GemmPlan plan_persistent(const GemmProblem& p, GemmKernel kernel, int tile_rows, int cluster, int box_rows,
                         const Device& device, int blocks_per_sm) {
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

GemmPlan plan_sm90_groups(const GemmProblem& p, const Device& device) {
  GemmPlan plan = choose_tiles(p, device);
  // A group's two tiles are about equal, so at a fixed stride their blocks stay in step, which is faster still.
  plan.claims_tiles = !(p.format == Format::kPlain && p.gathered && mean_row_tiles(p) == 2);
  if (p.gathered && p.rows >= 2 * p.groups) {  // so that most groups have rows
    const int64_t bits = int64_t{4} << 23, rows = plan.blocks * tiles_of_block(p) * kTileWeightRows;
    plan.prefetch_k = std::min<int64_t>(p.size_k, bits / rows / info_of(p.format).bits);
  }
  return plan;
}

// A cluster can share rows that lie in order, but not gathered ones. Sharing spares L2, which repays the copy where
// groups are tall and each row meets many weights.
bool repays_copying_rows(const GemmProblem& p, const Device& device) {
  return device.tier == Tier::kSm90 && p.format == Format::kPlain && mean_row_tiles(p) > 2 && p.columns >= 2048;
}

}  // namespace ex

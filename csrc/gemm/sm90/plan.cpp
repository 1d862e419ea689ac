// The plan of a grouped product on Hopper.
#include "gemm/sm90/plan.h"

namespace ex {
namespace {

int mean_row_tiles(const GemmProblem& p) { return ceil_div(mean_rows(p), kPlainMaxRows); }

// Fetching their rows is the limit, and L2 serves those faster to blocks that ask at the same time.
bool gathers_tall_groups(const GemmProblem& p) {
  return p.gathered && p.format == Format::kPlain && mean_row_tiles(p) > 2;
}

// Whether L2 is better spent on what surrounds the weights. Large results would fill it with lines still to be written,
// and a line of packed weights must last for several stages.
bool streams_weights(const GemmProblem& p, const Device& device) {
  const bool small = 2 * int64_t{p.rows} * (p.size_k + p.columns) <= device.l2_bytes / 8;
  // Among many groups, a token's row comes again only after more weights than L2 holds.
  const bool rows_return_late = p.gathered && p.groups >= 32 && mean_row_tiles(p) <= 2;
  return p.format == Format::kPlain && ((small && mean_rows(p) <= 32) || rows_return_late);
}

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
  const int cluster = pairs_up && (p.gathered ? gathers_tall_groups(p) : mean >= 96) ? 2 : 1;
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
  plan.band = p.routed || kernel == GemmKernel::kSm90Wide ? 8 : 16;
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
  plan.streams_weights = streams_weights(p, device);
  const int64_t group_bytes = int64_t{p.columns} * p.size_k * (p.gated ? 4 : 2);
  if (gathers_tall_groups(p) && group_bytes <= device.l2_bytes / 3) plan.band = 1;
  // The producer guesses its first tile as if every group had one tile of rows, and no block a partner.
  if (p.gathered && p.rows >= 2 * p.groups && plan.cluster == 1) {
    const int64_t bits = int64_t{4} << 23, rows = plan.blocks * tiles_of_block(p) * kTileWeightRows;
    plan.prefetch_k = std::min<int64_t>(p.size_k, bits / rows / info_of(p.format).bits);
  }
  return plan;
}

// A cluster can multicast rows that lie in order, but not gathered ones. That spares L2, which repays the copy where
// groups are tall and each row meets many weights.
bool repays_copying_rows(const GemmProblem& p, const Device& device) {
  return device.tier == Tier::kSm90 && gathers_tall_groups(p) && p.columns >= 6144;
}

}  // namespace ex

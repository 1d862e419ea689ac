#include "gemm/plan.h"

namespace ex {
namespace {

constexpr int kMinSplitK = 512;
constexpr int kMostShortMean = 40;  // of the direct kernel's groups: two short tiles for some beat a tall one for all

// If as many groups as possible have rows.
int64_t least_tall_row_tiles(const GemmProblem& p) {
  return std::max(std::min(p.groups, p.rows), ceil_div(p.rows, TallTile::kTileRows));
}

bool prefers_short_tiles(const GemmProblem& p, const Device& device) {
  const int groups = std::min(p.groups, p.rows);
  const int64_t tall_tiles = least_tall_row_tiles(p) * column_tiles(p);
  // Routed groups differ in size, so their mean must leave some room.
  return p.rows / groups <= (p.routed ? 24 : ShortTile::kTileRows) || 2 * tall_tiles <= device.sm_count;
}

int count_splits(const GemmProblem& p, int64_t tiles, int resident_blocks) {
  return p.routed ? 1 : std::max<int64_t>(1, std::min<int64_t>(resident_blocks / tiles, p.size_k / kMinSplitK));
}

GemmPlan plan_direct(const GemmProblem& p, const Device& device) {
  const int tier = static_cast<int>(device.tier);
  const bool tall = tier > 70 && mean_rows(p) > (p.routed ? kMostShortMean : direct_short_rows(tier)) &&
                    2 * most_row_tiles(p, kDirectTallRows) * column_tiles(p) > device.sm_count;
  GemmPlan plan{GemmKernel::kDirect, tall ? kDirectTallRows : direct_short_rows(tier)};
  plan.stages = 2;
  plan.shared_bytes = plan.stages * plan.tile_rows * gemv_part_k(p.format) * 2;
  const int64_t tiles = most_row_tiles(p, plan.tile_rows) * column_tiles(p);
  plan.splits = count_splits(p, tiles, direct_blocks_per_sm(tier, plan.tile_rows) * device.sm_count);
  plan.blocks = tiles * plan.splits;
  return plan;
}

template <typename Tile>
GemmPlan plan_mma(const GemmProblem& p, const Device& device) {
  const int tier = static_cast<int>(device.tier);
  GemmPlan plan{GemmKernel::kMma, Tile::kTileRows};
  plan.stages = mma_stages<Tile>(tier);
  plan.shared_bytes = plan.stages * kMmaStageBytes<Tile>;
  const int64_t tiles = most_row_tiles(p, Tile::kTileRows) * column_tiles(p);
  if (Tile::kSplitsK) {
    // With cp.async two blocks keep an SM's loads in flight, and a third only adds partial sums.
    const int blocks_per_sm = mma_copies_async(tier)
                                  ? std::min(2, device.shared_bytes_per_sm / (plan.shared_bytes + 1024))
                                  : Tile::kBlocksPerSm;
    plan.splits = count_splits(p, tiles, blocks_per_sm * device.sm_count);
  }
  plan.blocks = tiles * plan.splits;
  return plan;
}

// A pair is about a tenth faster than two tiles on one SM. That does not repay an empty tile among a few.
bool prefers_pairs(const GemmProblem& p, const Device& device) {
  if (device.tier != Tier::kSm75 || p.n_major || p.format != Format::kPlain) return false;
  const int columns = column_tiles(p);
  return least_tall_row_tiles(p) * columns > device.sm_count && (columns % 2 == 0 || columns > 8);
}

GemmPlan plan_pairs(const GemmProblem& p) {
  GemmPlan plan{GemmKernel::kMmaPair, TallTile::kTileRows};
  plan.shared_bytes = kPairSharedBytes;
  plan.blocks = most_row_tiles(p, plan.tile_rows) * ceil_div(column_tiles(p), 2);
  return plan;
}

// For the kernels on mma.sync, where a block has one tile or pair.
GemmPlan choose_warp_tiles(const GemmProblem& p, const Device& device) {
  const bool packed = p.format != Format::kPlain;
  if (prefers_short_tiles(p, device)) return packed ? plan_direct(p, device) : plan_mma<ShortTile>(p, device);
  // Volta's short direct tile would unpack tall groups' weights four times as often as TallTile does.
  if (packed && (device.tier != Tier::kSm70 || mean_rows(p) <= kMostShortMean)) return plan_direct(p, device);
  return prefers_pairs(p, device) ? plan_pairs(p) : plan_mma<TallTile>(p, device);
}

}  // namespace

GemmPlan plan_gemv(const GemmProblem& p, Tier tier, int sms) {
  const bool second = p.routed && !p.gathered;
  GemmPlan plan{GemmKernel::kGemv, kGemvRows};
  plan.tile_columns = p.gated ? kGemvWeightRows / 2 : kGemvWeightRows;
  if (!p.gathered && p.format == Format::kPlain) {
    // One SM alone cannot take up another's share of the bandwidth, so the columns are dealt out to all of them.
    plan.tile_columns = round_up(ceil_div(int64_t{p.columns}, round_up(ceil_div(p.columns, kGemvWeightRows), sms)), 2);
  }
  const int64_t items = int64_t{ceil_div(p.columns, plan.tile_columns)} * (p.gathered ? p.groups : 1);
  const int64_t steps = int64_t{ceil_div(p.size_k, gemv_step_k(p.format))} * (p.gathered ? 1 : p.groups);
  const int64_t sm_items = ceil_div(items, sms);
  // With so little to read, the start of four more warps costs more than their loads gain.
  const bool brief = p.format != Format::kPlain && !second && sm_items * steps <= 96;
  const int warps = brief ? 12 : gemv_max_warps(static_cast<int>(tier));
  if (p.gathered && p.rows > 1 && sm_items >= warps) {
    // Only the device knows how many items there are. Short turns keep the last round short, whatever their count.
    while (2 * plan.splits * sm_items < 3 * warps && warps % (2 * plan.splits) == 0 && 8 * plan.splits <= steps)
      plan.splits *= 2;
    plan.teams = warps / plan.splits;
  } else {
    int64_t least = INT64_MAX;
    for (int splits = 1; splits <= warps; ++splits) {
      const int teams = std::min<int64_t>(warps / splits, sm_items);
      const int64_t cost = ceil_div(sm_items, teams) * (4 * ceil_div(steps, splits) + (splits > 1 ? 2 : 1));
      if (cost < least) least = cost, plan.splits = splits, plan.teams = teams;
    }
  }
  plan.teams = std::max(plan.teams, ceil_div(4, plan.splits));  // routing takes 128 threads
  plan.blocks = std::min<int64_t>(items, sms);
  if (tier == Tier::kSm90 && !p.routed) {
    const int64_t first_rows = std::min<int64_t>(p.columns, plan.blocks * plan.teams * plan.tile_columns);
    const bool large = p.format == Format::kPlain && int64_t{p.columns} * p.size_k >= 12 << 20;
    const int64_t budget_bits = int64_t{large ? 12 : 4} << 23;
    plan.prefetch_k = std::min<int64_t>(p.size_k, budget_bits / first_rows / info_of(p.format).bits / 256 * 256);
  }
  return plan;
}

GemmPlan plan_gemm(const GemmProblem& p, const Device& device) {
  const bool hopper = device.tier == Tier::kSm90;
  if (!p.routed && !p.n_major && p.rows <= kGemvRows) return plan_gemv(p, device);
  if (hopper && !p.routed) return plan_sm90_dense(p, device);
  if (hopper && !p.n_major) return plan_sm90_groups(p, device);
  GemmPlan plan = choose_warp_tiles(p, device);
  // Else spare tiles would outnumber the real ones, or spread a single wave unevenly over the SMs.
  plan.reads_starts = p.rows >= p.groups && p.groups > kFewGroups;
  return plan;
}

}  // namespace ex

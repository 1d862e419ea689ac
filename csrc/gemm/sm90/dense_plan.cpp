// The plan of a dense product on Hopper: of all kernels, tiles and splits, the one with the least estimated time.
#include <map>
#include <tuple>
#include <utility>
#include <vector>

#include "gemm/sm90/dense_time.h"
#include "gemm/sm90/plan.h"

namespace ex {
namespace {

constexpr int kMostSplitWaves = 6;  // beyond them, a persistent kernel hides its epilogues and is faster
constexpr int kMostTailSearches = 3;
constexpr double kTailFactor = 1.3;  // a tail cannot start early, since the launch ahead fills the SMs
constexpr size_t kRememberedPlans = 4096;

GemmPlan persistent(GemmProblem p, GemmKernel kernel, int tile_rows, int cluster, const Device& device) {
  if (flips_roles(kernel)) std::swap(p.rows, p.columns);
  const int box_rows = flips_roles(kernel) && p.n_major ? 64 : tile_rows / cluster;
  return plan_persistent(p, kernel, tile_rows, cluster, box_rows, device);
}

GemmPlan split(const GemmProblem& p, int tile_rows, int tile_columns, int splits, int blocks_per_sm,
               const Device& device) {
  GemmPlan plan{GemmKernel::kSm90Split, tile_rows, tile_columns};
  plan.splits = splits;
  plan.blocks = ceil_div(p.rows, tile_rows) * ceil_div(p.columns, tile_columns) * splits;
  plan.blocks_per_sm = blocks_per_sm;
  const int stage_bytes = sm90_stage_bytes(p.format, tile_columns, tile_rows);
  const int room = shared_bytes_of_block(blocks_per_sm, device) - kSplitStagesOffset;
  plan.stages = std::min({kMaxStages, room / stage_bytes, ceil_div(p.size_k, splits * sm90_stage_k(p.format))});
  plan.shared_bytes = kSplitStagesOffset + std::max(plan.stages * stage_bytes, tile_rows * kSplitRowFloats * 4);
  // Or one SM might take a third block while another idles.
  plan.shared_bytes = std::max(plan.shared_bytes, shared_bytes_of_block(blocks_per_sm + 1, device) + 1024);
  // Small packed weights can go to L2 while the kernel ahead runs, if there is room to start beside it.
  const bool small = int64_t{p.columns} * p.size_k * info_of(p.format).bits / 8 <= 8 << 20;
  if (small && p.format != Format::kPlain && blocks_per_sm == 2 && p.rows <= tile_rows) plan.prefetch_k = p.size_k;
  return plan;
}

// Lists each plan for all columns, and, where its last wave is ragged, for just those that fill the other waves.
class Candidates {
 public:
  Candidates(const GemmProblem& problem, const Device& device) : p_(problem), device_(device) {
    add_split_plans();
    if (p_.format != Format::kPlain) {
      add_persistent_plans(GemmKernel::kSm90Packed, 48, kPackedMaxRows);
    } else {
      add_persistent_plans(GemmKernel::kSm90Plain, 64, kPlainMaxRows);
      add_persistent_plans(GemmKernel::kSm90Flipped, 64, kPlainMaxRows);
      add_persistent_plans(GemmKernel::kSm90Wide, kWideRows, kWideRows);
    }
  }

  std::vector<GemmPlan> plans;

 private:
  // Whether the next smaller tile would need more tiles.
  static bool is_snug(int size, int tile, int smaller_tile) {
    return smaller_tile == 0 || ceil_div(size, tile) < ceil_div(size, smaller_tile);
  }

  // A wave is `wave_tiles` tiles. `make` gives the plan of a problem.
  template <typename Make>
  void add(int64_t row_tiles, int tile_columns, int wave_tiles, Make make) {
    plans.push_back(make(p_));
    const int64_t tiles = row_tiles * ceil_div(p_.columns, tile_columns);
    if (tiles < wave_tiles || tiles % wave_tiles == 0 || 2 * (tiles % wave_tiles) > wave_tiles) return;
    GemmProblem head = p_;
    head.columns = tiles / wave_tiles * wave_tiles / row_tiles * tile_columns;
    if (head.columns <= p_.columns / 2) return;
    plans.push_back(make(head));
    plans.back().columns = head.columns;
  }

  void add_split_plans() {
    const int steps = ceil_div(p_.size_k, sm90_stage_k(p_.format)), sms = device_.sm_count;
    int smaller = 0;
    for (const int rows : kSplitTileRows) {
      if (!has_split_tile(p_.format, rows) || !is_snug(p_.rows, rows, std::exchange(smaller, rows))) continue;
      const int64_t row_tiles = ceil_div(p_.rows, rows);
      for (int columns = p_.format == Format::kPlain ? 64 : 128; columns <= 128; columns *= 2) {
        const int64_t tiles = row_tiles * ceil_div(p_.columns, columns);
        for (int splits = 1; splits <= kMaxSplits && tiles * splits <= kMostSplitWaves * 2 * sms; ++splits) {
          if ((splits - 1) * ceil_div(steps, splits) >= steps) continue;  // the last block would get no step
          for (int per_sm = 1; per_sm <= split_blocks_per_sm(p_.format, rows); ++per_sm) {
            const auto make = [&](const GemmProblem& p) { return split(p, rows, columns, splits, per_sm, device_); };
            splits == 1 ? add(row_tiles, columns, sms, make) : plans.push_back(make(p_));
          }
        }
      }
    }
  }

  void add_persistent_plans(GemmKernel kernel, int least_rows, int most_rows) {
    const bool flips = flips_roles(kernel);
    const int weight_rows = tiles_of_block(p_) * kTileWeightRows;
    for (int rows = least_rows; rows <= most_rows; rows += 16) {
      if (!is_snug(flips ? p_.columns : p_.rows, rows, rows == least_rows ? 0 : rows - 16)) continue;
      const int row_tiles = ceil_div(p_.rows, flips ? weight_rows : rows);
      const bool pairs_up = ceil_div(flips ? p_.rows : p_.columns, weight_rows) % 2 == 0;
      for (int cluster = 1; cluster <= (pairs_up ? 2 : 1); ++cluster) {
        add(flips ? row_tiles / cluster : row_tiles, flips ? rows : cluster * weight_rows, device_.sm_count / cluster,
            [&](const GemmProblem& p) { return persistent(p, kernel, rows, cluster, device_); });
      }
    }
  }

  const GemmProblem& p_;
  const Device& device_;
};

struct TimedPlan {
  GemmPlan plan;
  double time;
};

// The fastest first. A plan for some of the columns counts as if it took them all at its own pace.
std::vector<TimedPlan> ranked_plans(const GemmProblem& p, const Device& device) {
  std::vector<TimedPlan> timed;
  for (const GemmPlan& plan : Candidates(p, device).plans) {
    GemmProblem head = p;
    if (plan.columns) head.columns = plan.columns;
    timed.push_back({plan, estimate_dense_time(head, plan, device) * p.columns / head.columns});
  }
  std::stable_sort(timed.begin(), timed.end(), [](const auto& a, const auto& b) { return a.time < b.time; });
  return timed;
}

TimedPlan first_whole(const std::vector<TimedPlan>& ranked) {
  return *std::find_if(ranked.begin(), ranked.end(), [](const auto& each) { return !each.plan.columns; });
}

GemmPlan fastest_plan(const GemmProblem& p, const Device& device) {
  const std::vector<TimedPlan> ranked = ranked_plans(p, device);
  TimedPlan best = first_whole(ranked);
  for (int i = 0; i < kMostTailSearches && ranked[i].plan.columns && ranked[i].time < best.time; ++i) {
    GemmProblem tail = p;
    tail.columns -= ranked[i].plan.columns;
    const double time = ranked[i].time * ranked[i].plan.columns / p.columns +
                        kTailFactor * first_whole(ranked_plans(tail, device)).time;
    if (time < best.time) best = {ranked[i].plan, time};
  }
  return best.plan;
}

}  // namespace

// The search takes longer than many a product, and a model has few shapes.
GemmPlan plan_sm90_dense(const GemmProblem& p, const Device& device) {
  thread_local std::map<std::tuple<Format, int, int, int, bool, int>, GemmPlan> remembered;
  const std::tuple key{p.format, p.rows, p.columns, p.size_k, p.n_major, device.sm_count};
  if (const auto found = remembered.find(key); found != remembered.end()) return found->second;
  if (remembered.size() == kRememberedPlans) remembered.clear();
  return remembered[key] = fastest_plan(p, device);
}

}  // namespace ex

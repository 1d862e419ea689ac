// A time is a fixed cost and a soft maximum of what each resource needs. Times are in microseconds, and a step is one
// stage of K. The constants are fitted to an H100 SXM's times of the candidate plans, on benchmarks/sweep.py's shapes
// and their like, so that the fastest plan comes first. They rank plans; they are not measurements of single effects.
#include "gemm/sm90/dense_time.h"

#include <cmath>
#include <initializer_list>

#include "gemm/sm90/plan.h"

namespace ex {
namespace {

// A cost with a part for each row of a tile that is 128 columns wide.
struct Cost {
  double fixed, per_row;
  constexpr double operator()(double rows) const { return fixed + per_row * rows; }
};

constexpr double kMemoryBytesPerUs = 3.27e6, kL2BytesPerUs = 35e6;
constexpr double kL2WeightFactor = 3.18;  // weights that several blocks ask for are mostly still on their way
constexpr double kOverlapPower = 2.4;
constexpr int kPackedStepK = 128;  // of the packed costs

double soft_max(double power, std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += std::pow(time, power);
  return std::pow(sum, 1 / power);
}

// Of `values` weights, with their scales.
double weight_bytes(Format format, double values) {
  return values * (info_of(format).bits / 8.0 + (format == Format::kPlain ? 0 : 2.0 / 128));
}

// The time of main loops that would take `alone` if data came at once. Over all steps, their tiles fetch `rows` rows of
// x and `columns` rows of weights from L2.
double with_traffic(const GemmProblem& p, double alone, double rows, double columns) {
  const double memory_bytes =
      weight_bytes(p.format, 1.0 * p.columns * p.size_k) + 2.0 * p.rows * (1.0 * p.size_k + p.columns);
  const double l2_bytes = sm90_stage_k(p.format) * (2 * rows + kL2WeightFactor * weight_bytes(p.format, columns));
  return soft_max(kOverlapPower, {alone, memory_bytes / kMemoryBytesPerUs, l2_bytes / kL2BytesPerUs});
}

// A long 16-bit product lowers the clocks, so the energy of an SM's steps bounds its time.
double power_bound(const GemmProblem& p, double steps, double full_rows, double fetched_rows) {
  constexpr double kPerRow = 0.00204, kPerFetchedRow = 0.00056, kBurst = 9.44;
  return p.format == Format::kPlain ? steps * (kPerRow * full_rows + kPerFetchedRow * fetched_rows) - kBurst : 0;
}

double split_step_time(const GemmProblem& p, const GemmPlan& plan, bool shares_sm) {
  const int rows = plan.tile_rows, columns = plan.tile_columns;
  if (p.format == Format::kPlain) {
    constexpr double kMultiplyRow = 0.00214, kFetchRow = 0.000457, kFetchColumn = 0.000759;
    return std::max(kMultiplyRow * rows * columns / kTileWeightRows, kFetchRow * rows + kFetchColumn * columns);
  }
  constexpr Cost kByMma{0.188, 0.00991}, kByWgmma{0.305, 0.00254};
  constexpr double kBesideAnotherBlock = 0.904;
  return (rows <= kShortPackedMaxRows ? kByMma : kByWgmma)(rows) * (shares_sm ? kBesideAnotherBlock : 1) *
         sm90_stage_k(p.format) / kPackedStepK;
}

double split_time(const GemmProblem& p, const GemmPlan& plan, const Device& device) {
  constexpr double kShortestStep = 0.0858, kLatency = 0.535, kHeldStages = 1.5, kLatencyPower = 1.5;
  constexpr Cost kEnds{2.35, 0.00365}, kClusterEnds{3.1, 0.0221};  // a block's start and its epilogue
  constexpr double kEachSplit = 0.0268, kUnhiddenEnds = 0.557, kSharingSm = 0.488, kEarlyStart = 0.705,
                   kPrefetched = 0.274;

  // A cluster cannot span two groups of SMs, so large ones leave some idle.
  const int sms = plan.splits <= 2 ? device.sm_count : device.sm_count * 9 / 11;
  const int sm_blocks = ceil_div(plan.blocks, sms), rounds = ceil_div(sm_blocks, plan.blocks_per_sm);
  const bool has_room = plan.blocks_per_sm > 1, shares_sm = has_room && sm_blocks > 1;
  const double steps = ceil_div(p.size_k, plan.splits * sm90_stage_k(p.format)), all_steps = steps * plan.blocks;
  const double full_rows = 1.0 * plan.tile_rows * plan.tile_columns / kTileWeightRows;

  const double working = steps * std::max(sm_blocks * split_step_time(p, plan, shares_sm), rounds * kShortestStep);
  const double waiting = rounds * (steps - plan.stages) * kLatency / std::max(plan.stages - kHeldStages, 0.5);
  double time = plan.splits == 1 ? kEnds(full_rows) : kClusterEnds(full_rows) + kEachSplit * plan.splits;
  time *= 1 + (rounds - 1) * (has_room ? kUnhiddenEnds : 1);
  if (shares_sm) time += kSharingSm;
  if (has_room && !shares_sm && p.format == Format::kPlain) time -= kEarlyStart;  // beside the kernel ahead
  if (plan.prefetch_k) time -= kPrefetched;
  time += with_traffic(p, soft_max(kLatencyPower, {working, waiting}), all_steps * plan.tile_rows,
                       all_steps * plan.tile_columns);
  return std::max(time, power_bound(p, all_steps / device.sm_count, full_rows, plan.tile_rows + plan.tile_columns));
}

double persistent_ends_time(const GemmPlan& plan, double waves) {
  constexpr double kLastEpilogueRow = 0.00393;
  constexpr double kPlain = 3.46, kFlipped = 2.46, kWide = 0.851, kWideTile = 0.184, kPacked = 2.71,
                   kPackedTileRow = 0.0141;
  const double last = kLastEpilogueRow * plan.tile_rows;
  if (plan.kernel == GemmKernel::kSm90Plain) return last + kPlain;
  if (plan.kernel == GemmKernel::kSm90Flipped) return last + kFlipped;
  if (plan.kernel == GemmKernel::kSm90Wide) return last + kWide + waves * kWideTile;
  return last + kPacked + waves * kPackedTileRow * plan.tile_rows;
}

double persistent_time(const GemmProblem& p, const GemmPlan& plan, const Device& device) {
  constexpr double kMultiplyRow = 0.00259, kFetchRow = 0.0013, kUnpack = 1.21, kPackedRow = 0.0105;
  constexpr double kUnalignedBoxes = 1.41, kWideMultiplyRow = 0.0025, kFillRow = 0.0024;
  const bool flips = flips_roles(plan.kernel);
  const int rows = plan.tile_rows, weight_rows = tiles_of_block(p) * kTileWeightRows;
  const int64_t tiles = int64_t{ceil_div(flips ? p.columns : p.rows, rows)} *
                        round_up(ceil_div(flips ? p.rows : p.columns, weight_rows), plan.cluster);
  const double waves = ceil_div(tiles, plan.blocks), steps = ceil_div(p.size_k, sm90_stage_k(p.format));
  const double copied = rows % plan.box_rows ? round_up(rows, plan.box_rows) * kUnalignedBoxes : rows;
  const double own_rows = copied / plan.cluster;

  const double multiply_row = plan.kernel == GemmKernel::kSm90Wide ? kWideMultiplyRow : kMultiplyRow;
  // TMA is slow to fill the lines past the edge, and the last tile's block holds up one wave.
  const auto step = [&](int filled) {
    if (p.format != Format::kPlain) return std::max(kUnpack, kPackedRow * rows) * sm90_stage_k(p.format) / kPackedStepK;
    return std::max(multiply_row * rows, kFetchRow * (weight_rows - filled + copied) + kFillRow * filled);
  };
  const int lines = flips ? p.rows : p.columns;
  const double alone = steps * ((waves - 1) * step(0) + step(round_up(int64_t{lines}, weight_rows) - lines));
  double x_rows = tiles * steps * own_rows, columns = tiles * steps * weight_rows;
  if (flips) std::swap(x_rows, columns);
  return std::max(persistent_ends_time(plan, waves) + with_traffic(p, alone, x_rows, columns),
                  power_bound(p, tiles * steps / device.sm_count, rows, weight_rows + own_rows));
}

}  // namespace

double estimate_dense_time(const GemmProblem& p, const GemmPlan& plan, const Device& device) {
  return plan.kernel == GemmKernel::kSm90Split ? split_time(p, plan, device) : persistent_time(p, plan, device);
}

}  // namespace ex

// Which kernel multiplies a problem on a card, and with which tiles. Host code that needs no GPU.
#pragma once

#include <algorithm>

#include "gemm/tiles.h"
#include "runtime/device.h"

namespace ex {

struct GemmProblem {
  Format format;
  int rows, columns, size_k;  // each at least 1
  int groups = 1;
  bool routed = false;    // only the device knows the groups' sizes
  bool gathered = false;  // the rows of x are not in order
  bool gated = false;
  bool n_major = false;  // [K][N] weights
};

inline int mean_rows(const GemmProblem& p) { return ceil_div(p.rows, std::min(p.groups, p.rows)); }
inline int column_tiles(const GemmProblem& p) { return ceil_div(p.columns, kTileWeightRows / (p.gated ? 2 : 1)); }

// An upper bound, whatever the groups' sizes are.
inline int64_t most_row_tiles(const GemmProblem& p, int tile_rows) {
  return (p.rows + int64_t{std::min(p.groups, p.rows)} * (tile_rows - 1)) / tile_rows;
}

enum class GemmKernel {
  kGemv,
  kDirect,
  kMma,
  kMmaPair,
  kSm90Split,
  kSm90Plain,
  kSm90Flipped,
  kSm90Wide,
  kSm90Packed,
  kSm90ShortPacked
};

constexpr const char* kGemmKernelNames[] = {"gemv",        "direct",           "mma",          "mma pair",
                                            "sm90 split",  "sm90 plain",       "sm90 flipped", "sm90 wide",
                                            "sm90 packed", "sm90 short packed"};

struct GemmPlan {
  GemmKernel kernel;
  int tile_rows = 0;     // at most; of columns, if the roles are flipped
  int tile_columns = 0;  // of the GEMV and the split kernel
  int columns = 0;       // if not 0, it covers only so many, which fill whole waves; the others get a plan of their own
  int splits = 1;        // of K: between blocks, or between the warps of a GEMV's team
  int stages = 1;
  int blocks = 0;
  int blocks_per_sm = 1;  // of the split kernel
  int shared_bytes = 0;
  int prefetch_k = 0;  // how much of a block's first weights goes to L2 while the kernel ahead runs

  bool reads_starts = false;  // a block finds its only tile from the groups' starts, if it gets them

  // The GEMV.
  int teams = 0;  // in a block

  // Hopper's persistent kernel.
  int cluster = 1;               // blocks with the same rows, which they share by multicast unless gathered: 1 or 2
  int box_rows = 0;              // in one TMA copy of the rows
  int band = 8;                  // row tiles that go through the columns together
  bool streams_weights = false;  // they are the first to leave L2
  bool claims_tiles = false;     // from a counter, if it gets one
};

GemmPlan plan_gemm(const GemmProblem& problem, const Device& device);

// For up to kGemvRows tokens, which each may use any of the groups. Unless the rows are gathered, by token, the
// groups' results are added.
GemmPlan plan_gemv(const GemmProblem& problem, Tier tier, int sms);
inline GemmPlan plan_gemv(const GemmProblem& problem, const Device& device) {
  return plan_gemv(problem, device.tier, device.sm_count);
}

// What plan_gemm gives on Hopper, for a problem that is not the GEMV's.
GemmPlan plan_sm90_groups(const GemmProblem& problem, const Device& device);
GemmPlan plan_sm90_dense(const GemmProblem& problem, const Device& device);

// Whether gathered rows are worth copying into order first.
bool repays_copying_rows(const GemmProblem& problem, const Device& device);

}  // namespace ex

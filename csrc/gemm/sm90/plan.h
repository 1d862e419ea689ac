// What the plans for Hopper's grouped and dense products share.
#pragma once

#include "gemm/plan.h"

namespace ex {

inline int shared_bytes_of_block(int blocks_per_sm, const Device& device) {
  constexpr int kReservedBytes = 1024;  // for each block
  return std::min(device.shared_bytes, device.shared_bytes_per_sm / blocks_per_sm - kReservedBytes);
}

inline bool flips_roles(GemmKernel kernel) {
  return kernel == GemmKernel::kSm90Flipped || kernel == GemmKernel::kSm90Wide;
}

// Packed weights' two consumers take neighbouring tiles, because unpacking is the limit.
inline int tiles_of_block(const GemmProblem& p) { return p.format == Format::kPlain ? 1 : 2; }
inline int block_column_tiles(const GemmProblem& p) { return ceil_div(column_tiles(p), tiles_of_block(p)); }

// Fills in the stages and blocks of the persistent kernel.
GemmPlan plan_persistent(const GemmProblem& problem, GemmKernel kernel, int tile_rows, int cluster, int box_rows,
                         const Device& device, int blocks_per_sm = 1);

}  // namespace ex

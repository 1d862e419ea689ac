#include "gemm/sm90/dense_time.h"

#include <cmath>

#include "gemm/sm90/plan.h"

namespace ex {
double estimate_dense_time(const GemmProblem& p, const GemmPlan& plan, const Device& device) {
  const bool packed = p.format != Format::kPlain;
  const int bits = info_of(p.format).bits, stage_k = sm90_stage_k(p.format), steps = ceil_div(p.size_k, stage_k);
  const double memory = (1.0 * p.columns * p.size_k * bits / 8 + 2.0 * p.rows * p.size_k) / 3.1e6;
  const auto blend = [](double a, double b) { return (std::max(a, b) + std::hypot(a, b)) / 2; };
  const int rows = plan.tile_rows;
  if (plan.kernel == GemmKernel::kSm90Split) {
    const int columns = plan.tile_columns, splits = plan.splits;
    const double step = packed ? stage_k / 128.0 * (.31 + .003 * rows)
                               : std::max({.09, .00226 * rows * columns / 128, .00094 * (rows + columns)});
    const double load = ceil_div(plan.blocks, splits < 3 ? 132 : 114),
                 end = (splits == 1 ? 1.0 : 1.4 + .1 * splits) + (splits == 1 ? .005 : .02) * rows * columns / 128;
    return .89 + std::ceil(load / plan.blocks_per_sm) * end + blend(load * ceil_div(steps, splits) * step, memory);
  }
  const bool flips = plan.kernel == GemmKernel::kSm90Flipped || plan.kernel == GemmKernel::kSm90Wide;
  const int m = flips ? p.columns : p.rows, n = flips ? p.rows : p.columns;
  const double waves = ceil_div(int64_t{ceil_div(m, rows)} * ceil_div(n, packed ? 256 : 128), plan.blocks);
  const double step = packed ? stage_k / 128.0 * std::max(1.1, .0116 * rows)
                             : std::max(.0025 * rows, .00094 * (128 + rows / plan.cluster));
  return 2.2 + rows * .006 + (packed ? waves * .017 * rows : 0) + blend(waves * steps * step, memory) -
         .01 * plan.cluster;
}

}  // namespace ex

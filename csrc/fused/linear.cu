// The GEMV of a dense product, with a prologue. Each block serves one of the projections.
//
// Schedule: prefetch the first weights into L2; wait for the kernel ahead; request the input's operands, and then the
// first step's weights, unless they were ready and requested before the wait; work out the whole input, into shared
// memory; meet; run the GEMV. The last block also writes the norm's results for later kernels.
#include "formats/dispatch.cuh"
#include "fused/inputs.cuh"
#include "fused/linear.h"
#include "gemm/gemv/dense.cuh"

namespace ex {
namespace {

// Each block reads the whole input, and so many values take it about as long as a launch that the fusion saves.
constexpr int kValuesForALaunch = 12288, kMostInputValues = 32768;
constexpr int kStaticSharedBytes = 17 << 10;

// A chunk more puts neighbouring tokens on other banks.
EX_HOST_DEVICE int staged_stride(int chunks) { return 8 * (chunks + 1); }

struct FusedLinearParams {
  int first_blocks[kMaxProjections];  // INT_MAX past the last projection
  int blocks[kMaxProjections];
  int rows, row_warps;
  bool normalizes, weights_ready;
  ResidualNorm norm;
  GatedRows gated;
  GemvParams projections[kMaxProjections];
};

struct StagedEntry : DenseEntry {
  static constexpr bool kStagesX = true;
  const void* x;
  int first_block, block_count;

  EX_DEVICE int block() const { return blockIdx.x - first_block; }
  EX_DEVICE int blocks() const { return block_count; }
};

// No kernel of a step touches a norm's weight, so it would come from memory.
EX_DEVICE void prefetch(const NormWeight& weight) {
  if (32 * threadIdx.x < weight.width) ptx::prefetch_l2(AnyFloats::address(weight.values, 32 * threadIdx.x));
}

template <typename Mma, typename F>
__global__ void __launch_bounds__(32 * gemv_max_warps(Mma::kTier), 1)
    fused_linear_kernel(const __grid_constant__ FusedLinearParams p) {
  if constexpr (builds_tier(Mma::kTier)) {
    using T = typename Mma::Element;
    extern __shared__ __align__(128) char staged[];
    int index = 0;
#pragma unroll
    for (int i = 1; i < kMaxProjections; ++i) index += blockIdx.x >= p.first_blocks[i];
    const GemvParams& own = p.projections[index];
    const StagedEntry entry{{{}, p.rows}, staged, p.first_blocks[index], p.blocks[index]};
    prefetch(p.normalizes ? p.norm.weight : p.gated.weight);
    prefetch_first_items<F>(own, entry);
    __syncwarp();
    Gemv<Mma, F, StagedEntry> gemv(own, entry);
    const bool early = EX_TIER == 90 && p.weights_ready;
    if (early) gemv.request_weights();
    ptx::begin_kernel();

    const auto start = [&] {
      if (!early) gemv.request_weights();
    };
    const auto stage = [&, stride = static_cast<int>(own.x_stride)](int row, int chunk, const Vector<T, 8>& values) {
      values.store(reinterpret_cast<T*>(staged) + row * stride + 8 * chunk);
    };
    if (p.normalizes) {
      normalize_rows<T>(p.norm, 0, p.rows, p.row_warps, blockIdx.x == gridDim.x - 1, start, stage);
    } else {
      gate_rows<T>(p.gated, 0, p.rows, p.row_warps, start, stage);
    }
    __syncthreads();
    gemv.finish();
  } else {
    __trap();
  }
}

// Each further SM goes to the projection whose SMs have most to read.
void deal_sms(const std::vector<ProjectionAndOutput>& projections, int sm_count, int (&sms)[kMaxProjections]) {
  std::fill_n(sms, kMaxProjections, 1);
  const auto columns = [&](size_t i) { return int64_t{projections[i].projection.columns}; };
  for (int dealt = projections.size(); dealt < sm_count; ++dealt) {
    size_t busiest = 0;
    for (size_t i = 1; i < projections.size(); ++i) {
      if (columns(i) * sms[busiest] > columns(busiest) * sms[i]) busiest = i;
    }
    ++sms[busiest];
  }
}

int staged_bytes(int rows, int chunks) { return 2 * rows * staged_stride(chunks); }

}  // namespace

bool fuses_input(int rows, int chunks, int projections, const Device& device) {
  const int most_values = std::min(projections * kValuesForALaunch, kMostInputValues);
  return rows <= kGemvRows && int64_t{8} * rows * chunks <= most_values &&
         staged_bytes(rows, chunks) + kStaticSharedBytes <= device.shared_bytes;
}

void fused_linear(const std::variant<ResidualNorm, GatedRows>& input,
                  const std::vector<ProjectionAndOutput>& projections, DType dtype, bool weights_ready,
                  const Stream& stream) {
  FusedLinearParams p{};
  p.normalizes = std::holds_alternative<ResidualNorm>(input);
  p.normalizes ? void(p.norm = std::get<ResidualNorm>(input)) : void(p.gated = std::get<GatedRows>(input));
  p.weights_ready = weights_ready;
  p.rows = p.normalizes ? p.norm.rows : p.gated.rows;
  const int chunks = p.normalizes ? p.norm.chunks : p.gated.chunks;

  GemmProblem all = problem_of(projections[0].projection, p.rows, 1, /*routed=*/false);
  int64_t columns = 0;
  for (const ProjectionAndOutput& each : projections) columns += each.projection.columns;
  all.columns = std::min<int64_t>(columns, INT_MAX / 2);
  const int prefetch_k = plan_gemv(all, stream.device).prefetch_k;

  int sms[kMaxProjections], blocks = 0;
  deal_sms(projections, stream.device.sm_count, sms);
  int warps = std::min(p.rows * ceil_div(chunks, kWarpSize), gemv_max_warps(static_cast<int>(stream.device.tier)));
  std::fill_n(p.first_blocks, kMaxProjections, INT_MAX);
  for (size_t i = 0; i < projections.size(); ++i) {
    const auto& [projection, out, out_stride] = projections[i];
    GemmPlan plan = plan_gemv(problem_of(projection, p.rows, 1, /*routed=*/false), stream.device.tier, sms[i]);
    plan.prefetch_k = prefetch_k;
    p.projections[i] = GemvParams(projection, plan, nullptr, staged_stride(chunks), out, out_stride);
    p.first_blocks[i] = blocks;
    blocks += p.blocks[i] = plan.blocks;
    warps = std::max(warps, plan.teams * plan.splits);
  }
  p.row_warps = warps / p.rows;
  const LaunchShape shape{dim3(blocks), dim3(kWarpSize * warps), staged_bytes(p.rows, chunks)};
  dispatch_mma(stream.device, dtype, [&](auto mma) {
    dispatch_format(projections[0].projection.format, [&](auto format) {
      launch(fused_linear_kernel<decltype(mma), decltype(format)>, shape, stream, p);
    });
  });
}

}  // namespace ex

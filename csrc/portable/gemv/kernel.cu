// A block multiplies 16 rows of weights by one tile's rows of activations.
//
// A step covers 32 runs of each weight row: each warp takes 8, and each group of 8 lanes reads them, 128 bytes in one
// piece, for 4 rows. The activations wait in shared memory as fp32, as many steps of them as fit, and are staged
// between two barriers while the weights are on their way. At the end shuffles add the lanes' sums, and a thread for
// each result adds those of the warps, always in the same order.
#include <climits>

#include "activation/gating.cuh"
#include "core/any_floats.cuh"
#include "portable/gemv/choices.cuh"
#include "portable/gemv/runs.cuh"
#include "portable/store.cuh"
#include "runtime/launch.cuh"

namespace ex::portable {
namespace gemv {

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;
constexpr int kRowLanes = 8, kLaneRows = 4, kBlockRows = kWarpSize / kRowLanes * kLaneRows;
constexpr int kStepRuns = kWarps * kRowLanes;
static_assert(kStepRuns == kWarpSize, "a warp stages one chunk of each of a step's runs");

// [row][step][chunk][half][run], so that lanes with neighbouring runs use different banks.
constexpr int kStagedChunks = 16;
using StagedChunk = float4[2][kStepRuns];
using Stage = StagedChunk[kStagedChunks];

EX_HOST_DEVICE int block_columns(const Product& p) { return p.gating ? kBlockRows / 2 : kBlockRows; }

// The block's row i of the weights. If they are gated, its first half are gate rows and the others their up rows.
EX_DEVICE int weight_row(const Product& p, int first_column, int i) {
  const int column = first_column + (p.gating ? i % (kBlockRows / 2) : i);
  const int up = p.gating && i >= kBlockRows / 2;
  return p.interleaved ? 2 * column + up : column + up * p.columns();
}

// Each of the `count` rows gets 1 << shift steps of the stage, from `first_step` on.
template <typename Run>
EX_DEVICE void stage_inputs(const Product& p, const int* input_rows, int count, int first_step, int shift,
                            Stage& stage) {
  constexpr int kBatch = Run::kChunks == 1 ? 1 : 2;  // loads in flight, as registers allow
  const int runs = p.weights.k / Run::kSize;
#pragma unroll 1
  for (int first = threadIdx.x / kWarpSize; first < count * Run::kChunks << shift; first += kBatch * kWarps) {
    AnyFloats chunks[kBatch];
    bool wanted[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int place = first + i * kWarps, row = place / Run::kChunks >> shift;
      const int run = (first_step + place / Run::kChunks - (row << shift)) * kStepRuns + lane_index();
      wanted[i] = row < count && run < runs;
      if (wanted[i]) chunks[i].load(p.x, input_rows[row] * p.x_stride + run * Run::kSize + place % Run::kChunks * 8);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (!wanted[i]) continue;
      float x[8];
      chunks[i].unpack(p.x.dtype, x);
#pragma unroll
      for (int j = 0; j < 8; ++j) x[j] *= Run::kFactor;  // once here, and not for each weight
      stage[first + i * kWarps][0][lane_index()] = make_float4(x[0], x[1], x[2], x[3]);
      stage[first + i * kWarps][1][lane_index()] = make_float4(x[4], x[5], x[6], x[7]);
    }
  }
}

EX_DEVICE float dot(const float (&codes)[8], float4 low, float4 high) {
  const float x[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  float sum = codes[0] * x[0];
#pragma unroll
  for (int i = 1; i < 8; ++i) sum = fmaf(codes[i], x[i], sum);
  return sum;
}

// Adds the products of a lane's runs with the first `count` rows, whose chunks begin `row_chunks` apart in `inputs`.
template <typename Run, int kRows>
EX_DEVICE void multiply_runs(const Weights& weights, const Run (&runs)[kLaneRows], const StagedChunk* inputs,
                             int row_chunks, int own_run, int count, float (&sums)[kRows][kLaneRows]) {
  constexpr int kAtOnce = Run::kChunks == 1 ? 2 : kLaneRows;  // 16-bit weights trade reads for registers
#pragma unroll
  for (int turn = 0; turn < Run::kChunks * kLaneRows; turn += kAtOnce) {
    const int chunk = turn / kLaneRows, first = turn % kLaneRows;
    float codes[kAtOnce][8], scales[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      runs[first + i].unpack(chunk, codes[i]);
      scales[i] = runs[first + i].scale(weights, chunk);
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (row > 0 && row >= count) break;
      const StagedChunk& x = inputs[row * row_chunks + chunk];
      const float4 low = x[0][own_run], high = x[1][own_run];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        sums[row][first + i] = fmaf(dot(codes[i], low, high), scales[i], sums[row][first + i]);
      }
    }
  }
}

using WarpSums = float[kWarps][kTileRows][kBlockRows];

// The finished product of the tile's row with the block's weight row i.
EX_DEVICE float total(const Product& p, const WarpSums& sums, int expert, int first_column, int row, int i) {
  float sum = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) sum += sums[warp][row][i];
  const int n = weight_row(p, first_column, i);
  sum *= global_scale(p.weights, expert, n);
  return p.bias ? sum + load_float(p.bias, expert * p.bias_stride, n) : sum;
}

// The expert of a lone token's slot, or -1. To route in every block is quicker than to wait for a launch that does.
EX_DEVICE int expert_of_slot(const Slots& p, int slot) {
  if (!p.router.logits) return p.ids.in_range(slot, p.experts);
  __shared__ int chosen;
  if (threadIdx.x < warpSize) {  // the hardware's, so that all its lanes take part in the shuffles
    Choices choices = choose_experts<kExpertsPerLane>(p.router, 0, p.experts, slot + 1);
    if (threadIdx.x == slot % kWarpSize) chosen = slot < kWarpSize ? choices.ids[0] : choices.ids[1];
    if (blockIdx.x == p.topk - 1) publish_choices(p, 0, choices, threadIdx.x < kWarpSize);
  }
  __syncthreads();
  return chosen;
}

// As many as leave a thread the registers that it needs. A block has 8 KB of weights in flight.
template <typename Run, int kRows>
constexpr int kBlocksPerSm = Run::kChunks == 1                    ? (kRows == 1 ? 8 : 6)
                             : kRows == 1                         ? 5
                             : std::is_same_v<Run, IntegerRun<4>> ? 3
                                                                  : 4;

// Tiles have up to kRows rows.
template <typename Run, int kRows>
__global__ void __launch_bounds__(kThreads, (kBlocksPerSm<Run, kRows>))  // a macro in HIP
    kernel(const Product p, const int tile_count, const int64_t column_stride) {
  __shared__ Stage stage;
  __shared__ WarpSums warp_sums;
  __shared__ int rows[kTileRows], input_rows[kTileRows];
  ptx::begin_kernel();
  // Tiles of one expert are neighbours, so the later ones find its weights in L2.
  const int tile = blockIdx.x % tile_count, first_column = blockIdx.x / tile_count * block_columns(p);
  const int own = threadIdx.x % kRows;
  int expert = 0, count = min(kRows, p.rows - tile * kRows), own_row = tile * kRows + own;
  if constexpr (kRows == 1) {
    count = 1;
    if (p.lone_token.ids) expert = expert_of_slot(p.lone_token, tile);
  } else if (p.tiles) {
    expert = p.tiles[tile].expert, count = p.tiles[tile].count, own_row = p.tiles[tile].rows[own];
  }
  if (count == 0 || expert < 0) return;

  const int warp = threadIdx.x / kWarpSize, first_row = lane_index() / kRowLanes * kLaneRows;
  const int own_run = warp * kRowLanes + lane_index() % kRowLanes, runs = p.weights.k / Run::kSize;
  Run held[kLaneRows];
  const int lane_row = weight_row(p, first_column, first_row);
  const int lane_rows = p.columns() - first_column - (first_row & (block_columns(p) - 1));  // those that exist
  const auto fetch = [&](int run) {
    if (run >= runs) return;
    RunPlace place = Run::locate(p.weights, expert, lane_row, run);
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i, place.codes += column_stride) {
      if (i < lane_rows) held[i].load(place, i);
    }
  };
  fetch(own_run);
  if (threadIdx.x < kRows) rows[own] = own_row, input_rows[own] = own_row / p.topk;

  constexpr int kStagedSteps = kStagedChunks / Run::kChunks, kMostShift = kStagedSteps == 16 ? 4 : kStagedSteps / 4 + 1;
  static_assert(1 << kMostShift == kStagedSteps && kStagedSteps >= kTileRows, "every row has room for a step");
  const int shift = kMostShift - min(count - 1, 2);
  float sums[kRows][kLaneRows] = {};
#pragma unroll 1
  for (int step = 0; step * kStepRuns < runs; ++step) {
    const int staged_step = step & ((1 << shift) - 1), run = step * kStepRuns + own_run;
    if (staged_step == 0) {
      __syncthreads();
      stage_inputs<Run>(p, input_rows, count, step, shift, stage);
      __syncthreads();
    }
    if (run >= runs) continue;
    multiply_runs(p.weights, held, stage + staged_step * Run::kChunks, Run::kChunks << shift, own_run, count, sums);
    fetch(run + kStepRuns);
  }

#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    if (row >= count) break;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const float sum = warp_sum<kRowLanes>(sums[row][i]);
      if (lane_index() % kRowLanes == 0) warp_sums[warp][row][first_row + i] = sum;
    }
  }
  __syncthreads();

  const int row = threadIdx.x / kBlockRows, i = threadIdx.x % kBlockRows;
  if (row >= count || i >= block_columns(p) || first_column + i >= p.columns()) return;
  float value = total(p, warp_sums, expert, first_column, row, i);
  if (p.gating) {
    value = apply_gating(p.gating, value, total(p, warp_sums, expert, first_column, row, i + kBlockRows / 2));
  }
  if (p.gating.kind == Gating::kReluSquared) apply_relu_squared<1>(&value);
  if (p.row_weights) value *= load_float(p.row_weights, rows[row]);
  const int target = p.targets ? p.targets.in_range(rows[row], p.rows) : rows[row];
  if (target >= 0) store_float(p.out.data, p.out.dtype, target * p.out_stride + first_column + i, value);
}

}  // namespace gemv

void multiply(const Product& p, const Stream& stream) {
  const bool single_rows = !p.tiles && (p.lone_token.ids || p.rows == 1);
  const int64_t tiles = single_rows ? p.rows : most_tiles(p.rows, p.experts);
  const int64_t blocks = tiles * ceil_div(p.columns(), gemv::block_columns(p));
  if (blocks > INT_MAX) throw std::runtime_error("the product is too large for the portable tier's few-token kernel");
  const int64_t column_stride = p.weights.row_stride * (p.interleaved ? 2 : 1);
  dispatch_run(p.weights, [&](auto run) {
    using Run = decltype(run);
    launch(single_rows ? gemv::kernel<Run, 1> : gemv::kernel<Run, kTileRows>, {dim3(blocks), dim3(gemv::kThreads)},
           stream, p, static_cast<int>(tiles), column_stride);
  });
}

}  // namespace ex::portable

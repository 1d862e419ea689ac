// Finishes the sequences whose keys were split among several parts. The order is fixed, so results repeat.
//
// A part (blockIdx.x) has its blocks help with the sequence that it took over. So the more pieces a sequence has, the
// more blocks share its columns, and each has about as much to read.
#include <algorithm>

#include "attention/latent/softmax.cuh"
#include "core/vector.cuh"
#include "runtime/launch.cuh"

namespace ex::latent {
namespace {

constexpr int kMergeThreads = 256, kBlocksPerSm = 4;
constexpr int kLeastRunsShift = 3;  // eight runs are a whole line
constexpr int kFanIn = 6;           // pieces that a thread merges in one round

// Eight columns of one head, normalised.
template <typename S>
struct Piece {
  Vector<S, 8> values;
  Mass mass = no_mass();
};

// Merges load(first), load(first + step) and so on below `end`, with kBatch loads in flight.
template <int kBatch, typename Load>
EX_DEVICE Piece<float> merge_pieces(int first, int end, int step, Load load) {
  Piece<float> merged;
#pragma unroll 1
  for (; first < end; first += kBatch * step) {
    decltype(load(0)) batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * step < end) batch[i] = load(first + i * step);
    }
    float top = merged.mass.reference;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) top = fmaxf(top, batch[i].mass.reference);
    const float decay = follow(merged.mass, top);
    merged.values.fill([&](int column) { return merged.values[column] * decay; });
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = batch[i].mass.sum * ptx::exp2_approx(batch[i].mass.reference - merged.mass.reference);
      merged.mass.sum += weight;
      merged.values.fill([&](int column) { return fmaf(weight, batch[i].values[column], merged.values[column]); });
    }
  }
  const float normalizer = normalizer_of(merged.mass);
  merged.values.fill([&](int column) { return merged.values[column] * normalizer; });
  return merged;
}

// A run is eight columns of one head. The block takes 2^shift of them, and deals the pieces of each to several threads.
template <typename T>
EX_DEVICE void merge_runs(const Params& params, const Plan& plan, const Split& split, int first_run, int shift) {
  __shared__ __align__(16) float shared_values[kMergeThreads][8];
  __shared__ Mass shared_masses[kMergeThreads];
  const int own_run = threadIdx.x & ((1 << shift) - 1), way = threadIdx.x >> shift, all_ways = kMergeThreads >> shift;
  const int head = plan.head_runs.quotient(first_run + own_run),
            column = plan.head_runs.remainder(first_run + own_run) * 8;
  Piece<float> merged = merge_pieces<kFanIn>(way, head < params.heads ? split.pieces : 0, all_ways, [&](int index) {
    const int slot = slot_of(split.first_part + index, index == 0);
    Piece<T> piece{{}, plan.masses[slot * params.heads + head]};
    piece.values.load(reinterpret_cast<const T*>(plan.partials.row(slot, head)) + column);
    return piece;
  });
  for (int ways = min(split.pieces, all_ways); ways > 1;) {
    merged.values.store(shared_values[threadIdx.x]);
    shared_masses[threadIdx.x] = merged.mass;
    __syncthreads();
    const int fewer = ceil_div(ways, kFanIn);
    merged = merge_pieces<kFanIn / 2>(way, way < fewer ? ways : 0, fewer, [&](int index) {
      Piece<float> piece{{}, shared_masses[(index << shift) + own_run]};
      piece.values.load(shared_values[(index << shift) + own_run]);
      return piece;
    });
    ways = fewer;
    __syncthreads();
  }
  if (way > 0 || head >= params.heads) return;
  Vector<T, 8> result;
  result.fill([&](int i) { return merged.values[i]; });
  result.store(reinterpret_cast<T*>(params.out.row(split.sequence, head)) + column);
}

template <typename T>
__global__ void __launch_bounds__(kMergeThreads, kBlocksPerSm)
    latent_merge_kernel(const __grid_constant__ Params params, const __grid_constant__ Plan plan) {
  ptx::begin_kernel();
  const Split split = plan.splits[blockIdx.x];
  if (split.pieces == 0) return;
  const int runs = params.heads * plan.head_runs.value, blocks = (split.pieces - 1) * gridDim.y;
  const int block = blockIdx.y * (split.pieces - 1) + blockIdx.x - split.first_part - 1;
  int shift = kLeastRunsShift;
  while (1 << shift < kMergeThreads && blocks << shift < runs) ++shift;
  for (int run = block << shift; run < runs; run += blocks << shift) merge_runs<T>(params, plan, split, run, shift);
}

}  // namespace

void launch_merge(const Params& params, const Plan& plan, const Stream& stream) {
  const int runs = params.heads * plan.head_runs.value, resident = stream.device.sm_count * kBlocksPerSm;
  const dim3 grid(plan.parts.value, std::min(ceil_div(runs, 2 * kMergeThreads), resident / plan.parts.value));
  dispatch_half(params.dtype, [&](auto zero) {
    launch(latent_merge_kernel<decltype(zero)>, {grid, dim3(kMergeThreads)}, stream, params, plan);
  });
}

}  // namespace ex::latent

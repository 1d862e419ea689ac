// Lists the tiles of a grouped product on the device, so that a CUDA graph follows new routing and counts.
#include "portable/gemv/choices.cuh"
#include "runtime/launch.cuh"

namespace ex::portable {
namespace tiling {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;

// Gives `rows` rows of an expert the tiles from `first` on. Their row numbers are left to the caller.
EX_DEVICE void open_tiles(Tile* tiles, int first, int expert, int rows, int start, int stride) {
  for (int i = start; i < ceil_div(rows, kTileRows); i += stride) {
    tiles[first + i].expert = expert;
    tiles[first + i].count = min(kTileRows, rows - i * kTileRows);
  }
}

EX_DEVICE void close_tiles(Tile* tiles, int first, int end) {
  for (int i = first + threadIdx.x; i < end; i += kThreads) tiles[i] = Tile{};
}

// One block. Atomics decide which tile a slot gets, which does not change a bit of its product.
__global__ void __launch_bounds__(kThreads) slots_kernel(const Slots p, Tile* tiles, const int tile_count) {
  __shared__ int places[kMaxExperts];  // each expert's number of slots, and later where its next slot goes
  __shared__ int used_tiles;
  ptx::begin_kernel();
  for (int expert = threadIdx.x; expert < p.experts; expert += kThreads) places[expert] = 0;
  if (threadIdx.x == 0) used_tiles = 0;
  if (p.router.logits) {
    // Spare warps repeat the last token, so that every lane of the hardware's warp takes part in the shuffles.
    const int warp = threadIdx.x / kWarpSize, token = min(warp, p.tokens - 1);
    Choices choices = choose_experts<kExpertsPerLane>(p.router, token, p.experts, p.topk);
    publish_choices(p, token, choices, warp == token);
  }
  __syncthreads();
  const int slots = p.tokens * p.topk;
  for (int slot = threadIdx.x; slot < slots; slot += kThreads) {
    if (const int expert = p.ids.in_range(slot, p.experts); expert >= 0) atomicAdd(&places[expert], 1);
  }
  __syncthreads();
  for (int expert = threadIdx.x; expert < p.experts; expert += kThreads) {
    const int rows = places[expert];
    if (rows == 0) continue;
    const int first = atomicAdd(&used_tiles, ceil_div(rows, kTileRows));
    open_tiles(tiles, first, expert, rows, 0, 1);
    places[expert] = first * kTileRows;
  }
  __syncthreads();
  for (int slot = threadIdx.x; slot < slots; slot += kThreads) {
    const int expert = p.ids.in_range(slot, p.experts);
    if (expert < 0) continue;
    const int place = atomicAdd(&places[expert], 1);
    tiles[place / kTileRows].rows[place % kTileRows] = slot;
  }
  close_tiles(tiles, used_tiles, tile_count);
}

// A block for each expert, which walks the counts before its own. They are cut to the rows that are left.
__global__ void __launch_bounds__(kThreads)
    groups_kernel(const IndexView counts, const int rows, Tile* tiles, const int tile_count) {
  __shared__ int sizes[kMaxExperts];
  ptx::begin_kernel();
  const int expert = blockIdx.x;
  for (int other = threadIdx.x; other <= expert; other += kThreads) sizes[other] = counts.clamped(other, 0, rows);
  __syncthreads();
  int first_row = 0, first_tile = 0;
  for (int other = 0; other < expert; ++other) {
    const int size = min(sizes[other], rows - first_row);
    first_row += size, first_tile += ceil_div(size, kTileRows);
  }
  const int size = min(sizes[expert], rows - first_row);
  open_tiles(tiles, first_tile, expert, size, threadIdx.x, kThreads);
  for (int i = threadIdx.x; i < size; i += kThreads) {
    tiles[first_tile + i / kTileRows].rows[i % kTileRows] = first_row + i;
  }
  if (blockIdx.x == gridDim.x - 1) close_tiles(tiles, first_tile + ceil_div(size, kTileRows), tile_count);
}

}  // namespace tiling

Slots route_if_large(Slots p, const Stream& stream) {
  if (p.router.logits && (p.tokens > tiling::kWarps || p.experts > kMaxRankedExperts)) {
    topk_softmax({p.router, p.tokens, p.experts, p.topk, p.weights, p.ids}, stream);
    p.router = {};
  }
  return p;
}

void tile_slots(const Slots& p, Tile* tiles, const Stream& stream) {
  const int tile_count = most_tiles(p.tokens * p.topk, p.experts);
  launch(tiling::slots_kernel, {dim3(1), dim3(tiling::kThreads)}, stream, p, tiles, tile_count);
}

void tile_groups(IndexView counts, int experts, int rows, Tile* tiles, const Stream& stream) {
  const int tile_count = most_tiles(rows, experts);
  launch(tiling::groups_kernel, {dim3(experts), dim3(tiling::kThreads)}, stream, counts, rows, tiles, tile_count);
}

}  // namespace ex::portable

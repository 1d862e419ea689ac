// Moves a tile whose rows lie anywhere in global memory. Each lane works out the address of one row, and shuffles
// hand it to the eight lanes that move that row, 64 columns at a time.
#pragma once

#include "formats/cache.cuh"
#include "ptx/memory.cuh"

namespace ex::attention {

template <int kRows, int kColumns, int kWarps>
struct RowLayout {
  static constexpr int kPasses = kRows / (4 * kWarps), kPanels = kColumns / 64, kChunks = kPasses * kPanels;
  static_assert(kRows % (4 * kWarps) == 0 && kPasses <= 8, "a warp takes rows four at a time, and 32 at most");

  static EX_DEVICE uint32_t warp() { return threadIdx.x / 32 % kWarps; }

  // The row whose address this lane supplies.
  static EX_DEVICE int own_row() { return (threadIdx.x % 8 % kPasses * kWarps + warp()) * 4 + threadIdx.x % 32 / 8; }

  // Where this thread's chunk i is in the tile. The swizzle repeats every 8 rows, so the second term is a constant.
  template <typename Tile>
  static EX_DEVICE uint32_t place(Tile tile, int i) {
    const int row = i / kPanels * kWarps * 4;
    return tile.chunk(row % 8 + warp() * 4 + threadIdx.x % 32 / 8, threadIdx.x % 8) +
           Tile{0}.chunk(row / 8 * 8, i % kPanels * 8);
  }

  // Calls body(i, address, valid) for this thread's chunks of 8 columns, which have kBytes each in global memory.
  // Null rows and columns past `width` are not valid.
  template <int kBytes = 2, typename Body>
  static EX_DEVICE void for_each_chunk(char* own_address, int width, Body body) {
    const int column = threadIdx.x % 8 * 8;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const auto own = reinterpret_cast<uintptr_t>(own_address);
      char* row = reinterpret_cast<char*>(kPasses == 1 ? own : __shfl_sync(kAllLanes, own, pass, 8));
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        body(pass * kPanels + panel, row + column * kBytes + panel * 64 * kBytes, row && column + panel * 64 < width);
      }
    }
  }
};

// The chunks at place(0) to place(kCount - 1) in shared memory, each of which starts with its 8 codes.
template <typename Cache, typename T, int kCount, typename Place>
EX_DEVICE void widen_in_place(Place place) {
  uint2 codes[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) codes[i] = ptx::load_shared_half_chunk(place(i));
#pragma unroll
  for (int i = 0; i < kCount; ++i) ptx::store_shared(place(i), Cache::template widen<T>(codes[i]));
}

// A copy to shared memory in two halves, with other work between them. What is not valid becomes zero, so a weight of
// 0 never meets a NaN. Without cp.async the tile waits in registers, and only one can be on its way.
// An 8-bit cache is widened to T in the second half. Until then cp.async keeps a chunk's codes in that chunk's place.
template <typename Layout, bool kAsync, typename Cache = PlainCache, typename T = void>
class Gather {
  static constexpr bool kWidens = Cache::kBytes == 1;

 public:
  template <typename Tile>
  EX_DEVICE void start(Tile tile, char* own_address, int width) {
    Layout::template for_each_chunk<Cache::kBytes>(own_address, width, [&](int i, char* address, bool valid) {
      if constexpr (kAsync && kWidens) {
        ptx::copy_words_async<8>(Layout::place(tile, i), address, valid);
      } else if constexpr (kAsync) {
        ptx::copy_async(Layout::place(tile, i), address, valid);
      } else if constexpr (kWidens) {
        staged_[i] = ptx::load_streaming_half_chunk(address, valid);
      } else {
        staged_[i] = ptx::load_streaming(address, valid);
      }
    });
  }

  // After start, or in place of it, so that kLater counts the same either way.
  EX_DEVICE void commit() {
    if constexpr (kAsync) ptx::commit_copies();
  }

  // This thread's part has arrived. kLater is the number of commits since this tile's.
  template <int kLater, typename Tile>
  EX_DEVICE void finish(Tile tile) {
    if constexpr (kAsync) {
      ptx::wait_for_copies<kLater>();
      if constexpr (kWidens) {
#pragma unroll
        for (int i = 0; i < Layout::kChunks; i += 4) {
          widen_in_place<Cache, T, 4>([&](int j) { return Layout::place(tile, i + j); });
        }
      }
    } else {
#pragma unroll
      for (int i = 0; i < Layout::kChunks; ++i) {
        if constexpr (kWidens) {
          ptx::store_shared(Layout::place(tile, i), Cache::template widen<T>(staged_[i]));
        } else {
          ptx::store_shared(Layout::place(tile, i), staged_[i]);
        }
      }
    }
  }

 private:
  std::conditional_t<kWidens, uint2, uint4> staged_[kAsync ? 1 : Layout::kChunks];
};

}  // namespace ex::attention

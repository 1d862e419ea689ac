// The tiles of one block of Hopper's grouped GEMM, in the order that it works on them.
//
// Ragged tiles take unequal times. At a fixed stride the blocks would drift apart, end unevenly, and no longer meet in
// L2. So with a counter, one thread of a cluster claims each tile after the first, and posts it in shared memory.
#pragma once

#include "gemm/sm90/stages.cuh"

namespace ex {

template <typename Form>
struct TileQueue {
  const GemmParams& p;
  const GemmRing& ring;

  EX_DEVICE bool is_dynamic() const { return !kIsFlipped<Form> && p.tile_counter; }
  EX_DEVICE bool leads() const { return is_dynamic() && threadIdx.x == 0 && ring.schedule.rank() == 0; }

  // By a whole warp: this block's tile at `position`, once that is posted. False past the last tile.
  EX_DEVICE bool find(TileWalk& walk, int position, GemmTile& tile) const {
    if (!walk.find(p, ring.schedule.grid, index_at(position), tile)) return false;
    tile.column_tile = tile.column_tile * ring.schedule.cluster + ring.schedule.rank();
    return true;
  }

  // By the leader. Nothing waits for the result before `post`.
  EX_DEVICE int claim() const { return ptx::count_up(p.tile_counter); }

  // By whole warps.
  EX_DEVICE void post(int position, int claimed) const {
    if (leads()) {
      const uint32_t word = ring.queued(entry(position)), barrier = ring.posted(entry(position));
      const int index = ring.schedule.tile_stride() + claimed;
      ptx::store_shared(word, index);
      ptx::mbarrier_arrive(barrier);
      if (ring.schedule.cluster > 1) ptx::send_word(word, barrier, 1, index);
    }
    __syncwarp();
  }

 private:
  static EX_DEVICE int entry(int position) { return (position - 1u) % kQueueEntries; }

  EX_DEVICE int index_at(int position) const {
    if (!is_dynamic() || position == 0) return ring.schedule.first_tile() + position * ring.schedule.tile_stride();
    ptx::mbarrier_wait(ring.posted(entry(position)), (position - 1u) / kQueueEntries % 2);
    // Lane 0 reads, so that its later release of a stage also orders this before the entry's reuse.
    return __shfl_sync(kAllLanes, lane_index() == 0 ? ptx::load_shared_word(ring.queued(entry(position))) : 0, 0);
  }
};

// Packed weights leave a consumer neither the time nor the registers to find its tiles, so each comes with its first
// stage. By the thread that then arrives on that stage's barrier.
EX_DEVICE void send_tile(const GemmRing& ring, const GemmTile& tile) {
  ptx::store_shared(ring.tile(ring.stage), bit_cast<uint4>(tile));
}

// False for the tile without rows that ends the queue.
template <typename Form>
EX_DEVICE bool receive_tile(const GemmRing& ring, GemmTile& tile) {
  ring.wait_until_full();
  if constexpr (kIsShort<Form>) {
    tile = bit_cast<GemmTile>(ptx::load_shared(ring.tile(ring.stage)));
  } else {
    // Only one lane releases the stage to this block's producer. It reads, so that this precedes the next tile's store.
    const int reader = ring.schedule.rank();
    const uint4 words = lane_index() == reader ? ptx::load_shared(ring.tile(ring.stage)) : uint4{};
    const auto spread = [&](uint32_t word) { return __shfl_sync(kAllLanes, word, reader); };
    tile = bit_cast<GemmTile>(uint4{spread(words.x), spread(words.y), spread(words.z), spread(words.w)});
  }
  return tile.rows > 0;
}

}  // namespace ex

// The shared memory of the Hopper prefill kernel, through which its producer feeds its consumers.
#pragma once

#include "attention/common/launchers.h"
#include "tile/shared_tile.cuh"
#include "tile/stage_ring.cuh"

namespace ex::attention {

constexpr int kGroupThreads = 128, kGroupRows = 64;  // of a warpgroup
constexpr int kProducerBarrier = 1, kFirstTurnBarrier = 2;
constexpr int kMostDerivedWorks = 31;  // of one block

// Panels of 64 columns, one after the other: the layout of TMA and wgmma.
template <int kRows>
struct PanelTile {
  static constexpr int kPanelBytes = kRows * 128;
  static_assert(kPanelBytes % 1024 == 0, "each panel starts a period of the swizzle");

  uint32_t base;

  EX_DEVICE uint32_t chunk(uint32_t row, uint32_t index) const {
    return SharedTile<64>{base}.chunk(row, index % 8) + index / 8 * kPanelBytes;
  }
};

// The stages of one ring. Both sides count the tiles that have passed, so ring[n] is the place of tile n.
template <int kStages, int kRows, int kColumns>
struct TileStages {
  using Tile = PanelTile<kRows>;
  static constexpr int kWidth = kColumns, kStageBytes = kRows * kColumns * 2;
  static constexpr int kBytes = kStages * kStageBytes, kBarrierBytes = kStages * 16;

  uint32_t buffers, barriers;

  static EX_DEVICE int stages() { return kStages; }
  static EX_DEVICE int cluster() { return 1; }
  EX_DEVICE uint32_t buffer(int stage) const { return buffers + stage * kStageBytes; }
  EX_DEVICE uint32_t full(int stage) const { return barriers + stage * 16; }
  EX_DEVICE uint32_t empty(int stage) const { return full(stage) + 8; }
};

template <typename Stages>
EX_DEVICE typename Stages::Tile tile_of(const StageRing<Stages>& position) {
  return {position.address()};
}

// Shape gives kKeySize, kValueSize, kGroups (of consumers), kKeys (of a tile), kKeyStages, kQueryStages,
// kHoldsQueries, kStagesOutput and kDerivesWorks.
template <typename Shape>
class Sm90Shared {
  using Keys = StageRing<TileStages<Shape::kKeyStages, Shape::kKeys, Shape::kKeySize>>;
  using Values = StageRing<TileStages<Shape::kKeyStages, Shape::kKeys, Shape::kValueSize>>;
  using Queries = StageRing<TileStages<Shape::kQueryStages, kGroupRows, Shape::kKeySize>>;
  // The producer lists a work before it waits for room for its queries, and a consumer finishes a work after it has
  // started the next.
  static constexpr int kWorkEntries = Shape::kDerivesWorks ? kMostDerivedWorks + 1 : 8;
  static_assert(kWorkEntries >= Shape::kQueryStages + 3, "a work would be overwritten while it is read");
  static constexpr int kQueriesAt = Keys::kBytes + Values::kBytes;
  static constexpr int kOutputAt = kQueriesAt + Shape::kGroups * Queries::kBytes;
  static constexpr int kWorksAt = kOutputAt + (Shape::kStagesOutput ? Shape::kRows * Shape::kValueSize * 2 : 0);
  static constexpr int kBarriersAt = kWorksAt + kWorkEntries * sizeof(Work);

 public:
  static constexpr int kBytes = kBarriersAt + 2 * Keys::kBarrierBytes + Shape::kGroups * Queries::kBarrierBytes;
  static_assert(kBytes <= kMaxSharedBytes<90>, "too large for Hopper's shared memory");

  static EX_DEVICE Keys keys() { return {{address(0), address(kBarriersAt)}}; }
  static EX_DEVICE Values values() { return {{address(Keys::kBytes), address(kBarriersAt + Keys::kBarrierBytes)}}; }

  // A work is published with its queries.
  static EX_DEVICE Queries queries(int group) {
    return {{address(kQueriesAt + group * Queries::kBytes),
             address(kBarriersAt + 2 * Keys::kBarrierBytes + group * Queries::kBarrierBytes)}};
  }

  // Of the warp that has these 16 rows of a work.
  static EX_DEVICE PanelTile<16> output(int first_row) {
    return {address(kOutputAt + first_row * Shape::kValueSize * 2)};
  }

  static EX_DEVICE Work& work(uint32_t n) { return reinterpret_cast<Work*>(bytes() + kWorksAt)[n % kWorkEntries]; }

  // By one thread, before a block-wide barrier.
  static EX_DEVICE void init(bool gathers) {
    keys().init(gathers ? kGroupThreads : 1, 4 * Shape::kGroups);
    values().init(gathers ? kGroupThreads : 1, 4 * Shape::kGroups);
    for (int group = 0; group < Shape::kGroups; ++group)
      queries(group).init(kGroupThreads + 1, Shape::kHoldsQueries ? kGroupThreads : 4);
    ptx::fence_mbarrier_init();
  }

 private:
  static EX_DEVICE char* bytes() {
    extern __shared__ __align__(1024) char sm90_shared[];
    return sm90_shared;
  }

  static EX_DEVICE uint32_t address(int offset) { return ptx::shared_address(bytes()) + offset; }
};

}  // namespace ex::attention

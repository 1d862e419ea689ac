// The plan of Hopper's grouped GEMM, and its ring of stages in shared memory.
#pragma once

#include "gemm/scheduler.cuh"
#include "ptx/hopper.cuh"
#include "tile/shared_tile.cuh"

namespace ex {

constexpr int kWarpgroup = 128;
constexpr int kPanelDepth = 64;  // a row of a panel is one swizzled line
constexpr int kLineBytes = 128;
constexpr int kWeightBytes = kTileWeightRows * kLineBytes;
constexpr int kMaxStages = 12;
constexpr int kQueueSlots = 16;
static_assert(kQueueSlots >= kMaxStages + 3, "the ring alone keeps a slot from reuse until its readers have passed it");
constexpr int kEpilogueRows = 16;
constexpr int kEpilogueBytes = kEpilogueRows * kTileWeightRows * 2;

// How the two consumers divide the work.
enum class Sharing {
  kTurns,    // whole tiles in turn, so that one's epilogue hides behind the other's products
  kBlocks,   // one each of a tile's two blocks of 64 weight rows
  kColumns,  // one each of two neighbouring tiles, which have the same rows
};

// The forms of the kernel. kMaxRows is what a consumer's registers hold, in steps of kRowStep; a stage holds
// kHeadBytes about the weights, then kPanels panels of rows. Transposed rows come in boxes of 64 by 64.
struct PlainForm {
  static constexpr int kMaxRows = 192, kRowStep = 8, kPanels = 1, kHeadBytes = kWeightBytes;
  static constexpr Sharing kSharing = Sharing::kTurns;
  static constexpr bool kRowsTransposed = false;
};

// For a @ b with the roles flipped: `a` plays the weights, and b's columns play the rows.
struct Flipped : PlainForm {};
template <bool kRowMajor>
struct FlippedForm : Flipped {
  static constexpr int kRowStep = 16;
  static constexpr bool kRowsTransposed = kRowMajor;
};

// The largest tile, and the instruction that reads the least shared memory.
constexpr int kWideRows = 256;
template <bool kRowMajor>
struct WideForm : FlippedForm<kRowMajor> {
  static constexpr int kMaxRows = kWideRows, kRowStep = kWideRows;
  static constexpr Sharing kSharing = Sharing::kBlocks;
};

// 256 rows of codes, 128 deep, then [4][256] scales and as many zeros.
struct Int4Form {
  static constexpr int kWeightRows = 2 * kTileWeightRows;
  static constexpr int kScalesOffset = kWeightBytes, kZerosOffset = kScalesOffset + 4 * kWeightRows * 2;
  static constexpr int kMaxRows = 144, kRowStep = 16, kPanels = 2, kHeadBytes = kZerosOffset + 4 * kWeightRows;
  static constexpr Sharing kSharing = Sharing::kColumns;
  static constexpr bool kRowsTransposed = false;
};

// With few rows, unpacking is all the time. mma.sync never makes it wait, and a second block hides the epilogue.
struct ShortInt4Form : Int4Form {
  static constexpr int kMaxRows = 32, kRowStep = 8;
};

template <typename Form>
constexpr bool kIsFlipped = std::is_base_of_v<Flipped, Form>;
template <typename Form>
constexpr bool kIsWide = Form::kSharing == Sharing::kBlocks;
template <typename Form>
constexpr bool kIsInt4 = std::is_base_of_v<Int4Form, Form>;
template <typename Form>
constexpr bool kIsShort = std::is_same_v<Form, ShortInt4Form>;

struct WgmmaMaps {
  CUtensorMap weights, rows, scales, zeros;
};

struct WgmmaPlan {
  TileGrid grid;  // its column tiles are `cluster` tiles wide, and twice that if consumers share columns
  int cluster;    // blocks that share their rows by multicast: 1 or 2
  int box_rows;   // in one tensor copy of the rows
  int panel_bytes;
  int stage_bytes;
  int stages;

  // In this order: the barriers, the queue of tiles, each consumer's row table, its two epilogue buffers, the stages.
  static constexpr int kQueueOffset = (2 * kMaxStages + 2 + kQueueSlots) * 8;
  static constexpr int kTablesOffset = kQueueOffset + kQueueSlots * 4;
  static constexpr int kEpilogueOffset = 4096;
  static constexpr int kStagesOffset = kEpilogueOffset + 4 * kEpilogueBytes;
  static_assert(kTablesOffset + 2 * PlainForm::kMaxRows * 8 <= kEpilogueOffset, "a target and a scale for each row");

  EX_HOST_DEVICE int shared_bytes() const { return kStagesOffset + stages * stage_bytes; }

  EX_DEVICE int rank() const { return blockIdx.x & (cluster - 1); }
  EX_DEVICE int first_tile() const { return blockIdx.x >> (cluster - 1); }
  EX_DEVICE int tile_stride() const { return gridDim.x >> (cluster - 1); }
};

// A position in the ring.
struct StageRing {
  const WgmmaPlan& plan;
  uint32_t shared;
  int stage = 0;
  uint32_t phase = 0;

  EX_DEVICE int offset() const { return WgmmaPlan::kStagesOffset + stage * plan.stage_bytes; }
  EX_DEVICE uint32_t address() const { return shared + offset(); }
  EX_DEVICE uint32_t filled(int which) const { return shared + 8 * which; }
  EX_DEVICE uint32_t emptied(int which) const { return filled(kMaxStages + which); }
  EX_DEVICE uint32_t turn(int consumer) const { return filled(2 * kMaxStages + consumer); }
  EX_DEVICE uint32_t posted(int slot) const { return turn(2 + slot); }
  EX_DEVICE uint32_t queued(int slot) const { return shared + WgmmaPlan::kQueueOffset + 4 * slot; }

  EX_DEVICE void wait_until_filled() const { ptx::mbarrier_wait(filled(stage), phase); }
  EX_DEVICE void wait_until_emptied() const { ptx::mbarrier_wait(emptied(stage), phase ^ 1); }

  // By each consumer warp. In a cluster, both producers write to the stage.
  EX_DEVICE void release(int which) const {
    if (plan.cluster == 1) {
      if (lane_index() == 0) ptx::mbarrier_arrive(emptied(which));
    } else if (lane_index() < 2) {
      ptx::mbarrier_arrive_in(emptied(which), lane_index());
    }
  }

  // By each consumer thread of the short form, which has no cluster and reads the gathered rows with ordinary loads.
  EX_DEVICE void release_own() const { ptx::mbarrier_arrive(emptied(stage)); }

  EX_DEVICE void advance() {
    if (++stage < plan.stages) return;
    stage = 0;
    phase ^= 1;
  }

  EX_DEVICE void skip(int steps) {
    const unsigned position = stage + steps;
    phase ^= position / plan.stages % 2;
    stage = position % plan.stages;
  }

  template <typename Form>
  EX_DEVICE void init_barriers(bool gathers, bool queues) const {
    constexpr int kReleases = kIsShort<Form> ? 2 * kWarpgroup : Form::kSharing == Sharing::kTurns ? 4 : 8;
    for (int i = 0; i < plan.stages; ++i) {
      ptx::mbarrier_init(filled(i), gathers ? 1 + kWarpgroup : 1);
      ptx::mbarrier_init(emptied(i), kReleases * plan.cluster);
    }
    for (int consumer = 0; consumer < 2; ++consumer) ptx::mbarrier_init(turn(consumer), 4);
    for (int slot = 0; queues && slot < kQueueSlots; ++slot) ptx::mbarrier_init(posted(slot), 1);
    ptx::fence_mbarrier_init();
  }
};

}  // namespace ex

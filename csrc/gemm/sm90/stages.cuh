// The forms of Hopper's persistent GEMM, and its ring of stages in shared memory.
#pragma once

#include "formats/policy.cuh"
#include "gemm/scheduler.cuh"
#include "gemm/sm90/maps.h"
#include "tile/shared_tile.cuh"
#include "tile/stage_ring.cuh"

namespace ex {

constexpr int kWarpgroup = 128;
constexpr int kWeightBytes = kTileWeightRows * kLineBytes;
constexpr int kQueueEntries = 16;
static_assert(kQueueEntries >= kMaxStages + 3,
              "the ring alone keeps an entry from reuse until its readers have passed it");

// How the two consumers divide the work.
enum class Sharing {
  kTurns,    // whole tiles in turn, so that one's epilogue hides behind the other's products
  kBlocks,   // one each of a tile's two blocks of 64 weight rows
  kColumns,  // one each of two neighbouring tiles, which have the same rows
};

// The forms of the kernel. kMaxRows is what a consumer's registers hold, in steps of kRowStep; a stage holds
// kHeadBytes about the weights, then kPanels panels of rows. Transposed rows come in boxes of 64 by 64.
struct PlainForm {
  using Policy = Plain;
  static constexpr int kWeightRows = kTileWeightRows;
  static constexpr int kMaxRows = kPlainMaxRows, kRowStep = 8, kPanels = 1, kHeadBytes = kWeightBytes;
  static constexpr Sharing kSharing = Sharing::kTurns;
  static constexpr bool kRowsTransposed = false;
};

// For one matrix of [K][N] weights, which come in boxes of 64 by 64.
struct NMajorForm : PlainForm {
  static constexpr int kRowStep = 16;
};

// For a @ b with the roles flipped: `a` plays the weights, and b's columns play the rows.
struct Flipped : PlainForm {};
template <bool kNMajor>
struct FlippedForm : Flipped {
  static constexpr int kRowStep = 16;
  static constexpr bool kRowsTransposed = kNMajor;
};

// The largest tile, and the instruction that reads the least shared memory.
template <bool kNMajor>
struct WideForm : FlippedForm<kNMajor> {
  static constexpr int kMaxRows = kWideRows, kRowStep = kWideRows;
  static constexpr Sharing kSharing = Sharing::kBlocks;
};

// Unpacking is the limit, so both consumers work on every stage.
template <typename F>
struct PackedForm {
  using Policy = F;
  static constexpr int kWeightRows = 2 * kTileWeightRows;
  static constexpr int kMaxRows = kPackedMaxRows, kRowStep = 16, kPanels = sm90_stage_k(F::kFormat) / kPanelK;
  static constexpr int kHeadBytes = sm90_head_bytes(F::kFormat, kWeightRows);
  static constexpr Sharing kSharing = Sharing::kColumns;
  static constexpr bool kRowsTransposed = false;
};

// For few rows, by mma.sync. A second block on the SM hides the epilogue.
template <typename F>
struct ShortPackedForm : PackedForm<F> {
  static constexpr int kMaxRows = kShortPackedMaxRows, kRowStep = 8;
};

template <typename Form>
constexpr bool kIsFlipped = std::is_base_of_v<Flipped, Form>;
template <typename Form>
constexpr bool kIsNMajor = std::is_same_v<Form, NMajorForm>;
template <typename Form>
constexpr bool kIsWide = Form::kSharing == Sharing::kBlocks;
template <typename Form>
constexpr bool kIsPacked = Form::Policy::kPacked;
template <typename Form>
constexpr bool kIsShort = Form::kMaxRows == kShortPackedMaxRows;

struct Sm90Schedule {
  TileGrid grid;  // its column tiles are `cluster` tiles wide, and twice that if consumers share columns
  int cluster;    // blocks with the same rows: 1 or 2
  int box_rows;   // in one tensor copy of the rows
  int panel_bytes;
  int stage_bytes;
  int stages;
  int prefetch_k;
  bool streams_weights;

  // In this order: the barriers, the queue of tiles, each stage's tile, each consumer's row table, its two epilogue
  // buffers, the stages.
  static constexpr int kQueueOffset = (2 * kMaxStages + 2 + kQueueEntries) * 8;
  static constexpr int kTilesOffset = kQueueOffset + kQueueEntries * 4;
  static constexpr int kTablesOffset = kTilesOffset + kMaxStages * sizeof(GemmTile);
  static_assert(kTilesOffset % 16 == 0 && sizeof(GemmTile) == 16);
  static_assert(kTablesOffset + 2 * PlainForm::kMaxRows * 8 <= kEpilogueOffset, "a target and a scale for each row");

  EX_DEVICE int rank() const { return blockIdx.x & (cluster - 1); }
  EX_DEVICE int first_tile() const { return blockIdx.x >> (cluster - 1); }
  EX_DEVICE int tile_stride() const { return gridDim.x >> (cluster - 1); }
};

// Where a block's stages and barriers lie.
struct GemmStages {
  const Sm90Schedule& schedule;
  uint32_t shared;

  EX_DEVICE int stages() const { return schedule.stages; }
  EX_DEVICE int cluster() const { return schedule.cluster; }
  EX_DEVICE int panel_bytes() const { return schedule.panel_bytes; }
  EX_DEVICE int offset(int stage) const { return kStagesOffset + stage * schedule.stage_bytes; }
  EX_DEVICE uint32_t buffer(int stage) const { return shared + offset(stage); }
  EX_DEVICE uint32_t full(int stage) const { return shared + 8 * stage; }
  EX_DEVICE uint32_t empty(int stage) const { return full(kMaxStages + stage); }
  EX_DEVICE uint32_t turn(int consumer) const { return full(2 * kMaxStages + consumer); }
  EX_DEVICE uint32_t posted(int entry) const { return turn(2 + entry); }
  EX_DEVICE uint32_t queued(int entry) const { return shared + Sm90Schedule::kQueueOffset + 4 * entry; }
  EX_DEVICE uint32_t tile(int stage) const { return shared + Sm90Schedule::kTilesOffset + 16 * stage; }
};

using GemmRing = StageRing<GemmStages>;

template <typename Form>
EX_DEVICE void init_barriers(const GemmRing& ring, bool gathers, bool queues) {
  constexpr int kReleases = kIsShort<Form> ? 2 * kWarpgroup : Form::kSharing == Sharing::kTurns ? 4 : 8;
  ring.init(gathers ? 1 + kWarpgroup : 1, kReleases);
  for (int consumer = 0; consumer < 2; ++consumer) ptx::mbarrier_init(ring.turn(consumer), 4);
  for (int entry = 0; queues && entry < kQueueEntries; ++entry) ptx::mbarrier_init(ring.posted(entry), 1);
  ptx::fence_mbarrier_init();
}

}  // namespace ex

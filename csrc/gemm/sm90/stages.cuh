// The plan of Hopper's grouped GEMM, and its ring of stages in shared memory.
#pragma once

#include "gemm/scheduler.cuh"
#include "tile/shared_tile.cuh"
#include "tile/stage_ring.cuh"

namespace ex {

constexpr int kWarpgroup = 128;
constexpr int kPanelK = 64;  // a row of a panel is one swizzled line
constexpr int kLineBytes = 128;
constexpr int kWeightBytes = kTileWeightRows * kLineBytes;
constexpr int kMaxStages = 12;
constexpr int kQueueEntries = 16;
static_assert(kQueueEntries >= kMaxStages + 3,
              "the ring alone keeps an entry from reuse until its readers have passed it");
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
template <bool kNMajor>
struct FlippedForm : Flipped {
  static constexpr int kRowStep = 16;
  static constexpr bool kRowsTransposed = kNMajor;
};

// The largest tile, and the instruction that reads the least shared memory.
constexpr int kWideRows = 256;
template <bool kNMajor>
struct WideForm : FlippedForm<kNMajor> {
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

struct Sm90Maps {
  CUtensorMap weights, rows, scales, zeros;
};

struct Sm90Plan {
  TileGrid grid;  // its column tiles are `cluster` tiles wide, and twice that if consumers share columns
  int cluster;    // blocks that share their rows by multicast: 1 or 2
  int box_rows;   // in one tensor copy of the rows
  int panel_bytes;
  int stage_bytes;
  int stages;

  // In this order: the barriers, the queue of tiles, each consumer's row table, its two epilogue buffers, the stages.
  static constexpr int kQueueOffset = (2 * kMaxStages + 2 + kQueueEntries) * 8;
  static constexpr int kTablesOffset = kQueueOffset + kQueueEntries * 4;
  static constexpr int kEpilogueOffset = 4096;
  static constexpr int kStagesOffset = kEpilogueOffset + 4 * kEpilogueBytes;
  static_assert(kTablesOffset + 2 * PlainForm::kMaxRows * 8 <= kEpilogueOffset, "a target and a scale for each row");

  EX_HOST_DEVICE int shared_bytes() const { return kStagesOffset + stages * stage_bytes; }

  EX_DEVICE int rank() const { return blockIdx.x & (cluster - 1); }
  EX_DEVICE int first_tile() const { return blockIdx.x >> (cluster - 1); }
  EX_DEVICE int tile_stride() const { return gridDim.x >> (cluster - 1); }
};

// Where a block's stages and barriers lie.
struct GemmStages {
  const Sm90Plan& plan;
  uint32_t shared;

  EX_DEVICE int stages() const { return plan.stages; }
  EX_DEVICE int cluster() const { return plan.cluster; }
  EX_DEVICE int offset(int stage) const { return Sm90Plan::kStagesOffset + stage * plan.stage_bytes; }
  EX_DEVICE uint32_t buffer(int stage) const { return shared + offset(stage); }
  EX_DEVICE uint32_t full(int stage) const { return shared + 8 * stage; }
  EX_DEVICE uint32_t empty(int stage) const { return full(kMaxStages + stage); }
  EX_DEVICE uint32_t turn(int consumer) const { return full(2 * kMaxStages + consumer); }
  EX_DEVICE uint32_t posted(int entry) const { return turn(2 + entry); }
  EX_DEVICE uint32_t queued(int entry) const { return shared + Sm90Plan::kQueueOffset + 4 * entry; }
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

// The sizes of each GEMM kernel's tiles and stages: what the plans and the kernels must agree on.
#pragma once

#include "formats/format.h"

namespace ex {

// Every tile multiplies this many weight rows: as many columns, or half as many if they are gated.
constexpr int kTileWeightRows = 128;

constexpr int kFewGroups = 64;  // which a warp that walks their counts passes in two rounds

// gemv/. A tile has 16 weight rows. A warp's step has some parts, which each take 64 bytes from every row.
constexpr int kGemvRows = 8, kGemvWeightRows = 16, kGemvMaxParts = 4;

constexpr int gemv_max_warps(int tier) { return tier == 70 ? 12 : 16; }  // Volta has twice the accumulators
constexpr int gemv_parts(Format format) { return format == Format::kPlain ? kGemvMaxParts : 2; }
constexpr int gemv_part_k(Format format) { return 512 / info_of(format).bits; }
constexpr int gemv_step_k(Format format) { return gemv_parts(format) * gemv_part_k(format); }

// mma/. For groups of a few rows, where reading the weights is all the time. Without cp.async the bytes in flight are
// the staged registers, so one stage and more blocks beat two stages.
struct ShortTile {
  static constexpr int kTileRows = 32, kTileK = 64, kRowWarps = 1, kRegisterStages = 1, kBlocksPerSm = 3;
  static constexpr bool kSplitsK = true;
};

// Each warp has 64x64 accumulators. With two blocks on an SM, one multiplies while the other waits or stores.
struct TallTile {
  static constexpr int kTileRows = 128, kTileK = 32, kRowWarps = 2, kRegisterStages = 2, kBlocksPerSm = 2;
  static constexpr bool kSplitsK = false;
};

// mma/pair.cuh: two tall tiles in a block, whose results both pass through shared memory.
constexpr int kPairSharedBytes = 2 * TallTile::kTileRows * kTileWeightRows * 2;

constexpr bool mma_copies_async(int tier) { return tier >= 80; }

template <typename Tile>
constexpr int mma_stages(int tier) {
  return mma_copies_async(tier) ? 3 : Tile::kRegisterStages;
}

template <typename Tile>
constexpr int kMmaStageBytes = (Tile::kTileRows + kTileWeightRows) * Tile::kTileK * 2;

// direct/. A step is one part of the GEMV's. Volta has four times the accumulators, and no room for the tall tile.
constexpr int kDirectTallRows = 64;

constexpr int direct_short_rows(int tier) { return tier == 70 ? 24 : 32; }
constexpr int direct_blocks_per_sm(int tier, int tile_rows) { return tier > 70 && tile_rows < kDirectTallRows ? 3 : 2; }

// sm90/. A stage holds a head with the weights, then panels of rows. A row of a panel is one swizzled line.
constexpr int kPanelK = 64, kLineBytes = 128;
constexpr int kCodeRowBytes = 64;  // of packed weights
constexpr int kMaxStages = 12;
constexpr int kPlainMaxRows = 192, kWideRows = 256, kPackedMaxRows = 144, kShortPackedMaxRows = 40;
constexpr int kEpilogueRows = 16, kEpilogueBytes = kEpilogueRows * kTileWeightRows * 2;
constexpr int kEpilogueOffset = 4096, kStagesOffset = kEpilogueOffset + 4 * kEpilogueBytes;

constexpr int sm90_stage_k(Format format) {
  return format == Format::kPlain ? kPanelK : 8 * kCodeRowBytes / info_of(format).bits;
}

// Codes, then a scale for each 32 of them, then as many zero points.
constexpr int sm90_head_bytes(Format format, int weight_rows) {
  if (format == Format::kPlain) return weight_rows * kLineBytes;
  const int group_bytes = info_of(format).scale_bytes + (info_of(format).default_zero ? 1 : 0);
  return round_up(weight_rows * (kCodeRowBytes + sm90_stage_k(format) / 32 * group_bytes), 1024);
}

constexpr int sm90_stage_bytes(Format format, int weight_rows, int rows) {
  return sm90_head_bytes(format, weight_rows) + rows * sm90_stage_k(format) * 2;
}

// sm90/split.cuh. Its accumulators pass through the stages' memory, in rows that are padded against bank conflicts.
constexpr int kSplitTileRows[] = {8, 16, 32, 48, 64, 80, 96, 112, 128, 136, 144, 160, 176, 192, 224, 256, 272};
constexpr int kSplitStagesOffset = 1024, kSplitRowFloats = kTileWeightRows + 4;
constexpr int kMaxSplits = 8;  // the largest portable cluster

// Unpacking takes registers.
constexpr bool has_split_tile(Format format, int rows) {
  return format == Format::kPlain || (rows <= 192 && (rows <= 64 || rows % 32 == 0));
}
constexpr int split_blocks_per_sm(Format format, int tile_rows) {
  return tile_rows <= (format == Format::kPlain ? 136 : 96) ? 2 : 1;
}

// Both wgmma and a TMA copy take at most 256 rows.
constexpr int split_box_rows(int tile_rows) { return tile_rows > 256 ? tile_rows / 2 : tile_rows; }

}  // namespace ex

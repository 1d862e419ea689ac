// How a call is shared among blocks. A block has one group of heads (blockIdx.x) and one part of the keys
// (blockIdx.y). The groups of a part run side by side, so device memory is read once.
#pragma once

#include "attention/latent/latent.h"

namespace ex::latent {

// Rows are padded with zeros to nine panels of 64 columns. Values lie within the first eight.
constexpr int kValuePanels = kMaxRank / 64, kPanels = (kMaxRank + kMaxRotary) / 64;

constexpr int kMmaKeys = 32, kMostMmaHeads = 32;  // of a tile, and of a group
constexpr int kSm90Keys = 64, kSm90Heads = 64;

// What it costs a block to begin and end a sequence, in tiles.
constexpr int kSequenceCost = 2;

// A head's softmax over some keys: `sum` is that of exp2(score - reference).
struct alignas(8) Mass {
  float reference, sum;
};

// A sequence whose keys are in `pieces` neighbouring parts.
struct alignas(16) Split {
  int sequence, first_part, pieces;
};

struct Plan {
  int groups;
  Divisor parts;
  int unit_shift;  // parts are made of units of 2^unit_shift keys: a tile, unless their count could pass 2^30
  Split* splits;   // for each part, the sequence that it takes over from the part before; or one of no pieces
  // The pieces' results, normalised, by slot and head. They are 16-bit, like the weights that made them.
  RowsView partials;
  Mass* masses;
  Divisor head_runs;  // of eight columns, which the merge takes together
};

// A part may end a sequence that an earlier part began, and begin one that a later part ends.
EX_HOST_DEVICE int slot_of(int part, bool is_first_piece) { return 2 * part + is_first_piece; }

void launch_mma(const Params& params, const Plan& plan, const Stream& stream);
void launch_sm90(const Params& params, const Plan& plan, const Stream& stream);
void launch_merge(const Params& params, const Plan& plan, const Stream& stream);

}  // namespace ex::latent

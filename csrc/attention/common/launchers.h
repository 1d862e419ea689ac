// What the attention kernels' host sides share.
#pragma once

#include <algorithm>

#include "attention/attention.h"

namespace ex::attention {

constexpr int kDecodeRows = 16;

// Some rows of one sequence and KV head, against a range of its keys.
struct alignas(16) Work {
  int rows;  // 0 marks an unused entry
  int first_row;
  int sequence;
  int kv_head;
  int first_query;  // the sequence's, in the query tensor
  int first_key;    // the sequence's, in packed keys
  int keys;         // the sequence's count
  int shift;        // query i stands at key position i + shift
  int key_begin, key_end;
  int clear_begin, clear_end;  // every row sees these keys, so a tile within them needs no mask
  int pieces;                  // how many works share these rows; above 1 the result goes to Partials
  int partial;                 // where in Partials
  int piece;                   // which of them this is, where they stand side by side in a list or a grid
};

// A row's softmax over some of its keys: sum is that of exp2(score - reference).
struct alignas(8) RowWeight {
  float reference, sum;
};

// Results that are not normalised yet, `rows` of them for each piece of work.
struct Partials {
  float* values;  // [partials, rows, value_size]
  RowWeight* weights;
  int rows;
};

struct PrefillTile {
  int rows, keys;
  int resident_blocks;  // on the whole GPU
};

// Written by plan_prefill's kernel: the works in the order in which they should start.
struct WorkList {
  Work* works;  // null for short prompts on Hopper, whose blocks derive their own
  int count;
  int splits;  // the entries that each tile of rows has, side by side
  int front;   // or, if there is one: the most entries at the list's front that are pieces of long sequences
  int* next;   // for a persistent kernel; starts at resident_blocks
  Partials partials;
};

// Of each work, piece 0 is in its partial, and piece j > 0 in partial + j - first_piece_offset.
struct MergeList {
  const Work* works;
  int count, stride;
  int first_piece_offset;
  int usual_pieces;  // or 0 if few works have any, and any number
  Partials partials;
};

// One allocation, for `works` entries and then the partial results.
WorkList allocate_works(const Params& params, int works, int partials, int rows, const Allocate& allocate);

WorkList plan_prefill(const Params& params, const PrefillTile& tile, const Stream& stream, const Allocate& allocate);
void merge_pieces(const Params& params, const MergeList& list, const Stream& stream);
void finish_prefill(const Params& params, const WorkList& list, const Stream& stream);

// For at most kDecodeRows rows in each sequence and KV head.
void run_decode(const Params& params, const Stream& stream, const Allocate& allocate);
void run_prefill_mma(const Params& params, const Stream& stream, const Allocate& allocate);
void run_prefill_sm90(const Params& params, const Stream& stream, const Allocate& allocate);

// A bound on the keys that the queries of one sequence see between them.
int most_visible_keys(const Params& params);

int resident_blocks(const Device& device, int blocks_per_sm, int shared_bytes);

// Of one key and its value.
int token_bytes(const Params& params);

}  // namespace ex::attention

// Which keys a row sees, and where rows and keys are in memory. Every index read from the device is clamped here.
#pragma once

#include "attention/common/launchers.h"
#include "ptx/arch.cuh"

namespace ex::attention {

// The bounds of what a query at key position `position` sees, within [begin, end].
EX_DEVICE int first_seen(const Params& params, int position, int begin, int end) {
  return min(max(int64_t{position} - params.window_left, int64_t{begin}), int64_t{end});
}

EX_DEVICE int end_seen(const Params& params, int position, int begin, int end) {
  return min(max(int64_t{position} + params.window_right + 1, int64_t{begin}), int64_t{end});
}

EX_DEVICE int first_query_of(const Params& params, int sequence) {
  return params.query_offsets ? params.query_offsets.clamped(sequence, 0, params.total_queries) : sequence;
}

// Up to `max_rows` rows from `first_row` on, against all the keys that they see.
EX_DEVICE Work make_work(const Params& params, int sequence, int kv_head, int first_row, int max_rows) {
  Work work{};
  work.sequence = sequence;
  work.kv_head = kv_head;
  work.first_row = first_row;
  work.pieces = 1;
  work.first_query = first_query_of(params, sequence);
  const int queries = max(first_query_of(params, sequence + 1) - work.first_query, 0);
  work.rows = min(max(queries * params.group.value - first_row, 0), max_rows);

  int keys;
  if (params.key_lengths) {
    keys = params.key_lengths.clamped(sequence, 0, params.key_capacity);
  } else if (params.pages.data) {
    const int64_t length = static_cast<uint64_t>(params.key_offsets[sequence + 1]) - params.key_offsets[sequence];
    keys = min(max(length, int64_t{0}), int64_t{params.key_capacity});
  } else {
    work.first_key = params.key_offsets.clamped(sequence, 0, params.key_capacity);
    keys = params.key_offsets.clamped(sequence + 1, work.first_key, params.key_capacity) - work.first_key;
  }
  const int start = params.key_starts ? params.key_starts.clamped(sequence, 0, keys) : 0;
  work.keys = keys;
  work.shift = keys - queries;
  if (work.rows == 0) return work;

  const int top = params.group.quotient(first_row) + work.shift;
  const int bottom = params.group.quotient(first_row + work.rows - 1) + work.shift;
  work.key_begin = first_seen(params, top, start, keys);
  work.key_end = end_seen(params, bottom, start, keys);
  work.clear_begin = first_seen(params, bottom, start, keys);
  work.clear_end = end_seen(params, top, start, keys);
  return work;
}

EX_DEVICE int count_tiles(const Work& work, int tile_keys) {
  return ceil_div(work.key_end - work.key_begin, tile_keys);
}

// Narrows the keys to tiles `first` to `end - 1`, of which those past the last are empty.
EX_DEVICE void keep_tiles(Work& work, int first, int end, int tile_keys) {
  const int begin = work.key_begin;
  work.key_begin = min(begin + first * tile_keys, work.key_end);
  work.key_end = min(begin + end * tile_keys, work.key_end);
  work.clear_end = min(work.clear_end, work.key_end);
}

// Piece `index` of `pieces` that differ by at most a tile.
EX_DEVICE void keep_piece(Work& work, int index, int pieces, int tile_keys) {
  const int tiles = count_tiles(work, tile_keys), each = tiles / pieces, longer = tiles % pieces;
  keep_tiles(work, index * each + min(index, longer), (index + 1) * each + min(index + 1, longer), tile_keys);
  work.pieces = pieces;
  work.piece = index;
}

// `row` counts from the work's first, here and below.
EX_DEVICE int position_of(const Params& params, const Work& work, int row) {
  return params.group.quotient(work.first_row + row) + work.shift;
}

EX_DEVICE int head_of(const Params& params, const Work& work, int row) {
  return work.kv_head * params.group.value + params.group.remainder(work.first_row + row);
}

EX_DEVICE int query_of(const Params& params, const Work& work, int row) {
  return work.first_query + params.group.quotient(work.first_row + row);
}

// In the query or the output; null past the work's rows.
EX_DEVICE char* row_address(const Params& params, const HeadView& view, const Work& work, int row) {
  const int query = query_of(params, work, row);
  return row < work.rows ? view.data + query * view.token_stride + head_of(params, work, row) * view.head_stride
                         : nullptr;
}

struct KeyPlace {
  uint32_t page;
  int token;  // -1 past the work's keys
};

// Only starts the load from the page table: call it a tile ahead of key_address.
EX_DEVICE KeyPlace locate_key(const Params& params, const Work& work, int key) {
  const PageTable& pages = params.pages;
  if (key >= work.key_end) return {0, -1};
  if (!pages.data) return {0, work.first_key + key};
  return {pages.data[work.sequence * pages.sequence_stride + pages.page_size.quotient(key) * pages.entry_stride],
          pages.page_size.remainder(key)};
}

// Null past the work's keys.
EX_DEVICE char* key_address(const Params& params, const HeadView& view, int kv_head, KeyPlace place) {
  const int64_t offset = min(place.page, params.pages.last_page) * view.page_stride +
                         static_cast<uint32_t>(place.token) * view.token_stride +
                         static_cast<uint32_t>(kv_head) * view.head_stride;
  return place.token >= 0 ? view.data + offset : nullptr;
}

}  // namespace ex::attention

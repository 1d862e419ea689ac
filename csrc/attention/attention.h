// Attention over packed or paged keys. Decode is the case of one query in each sequence.
//
// The kernels work on rows: the (query, head) pairs of one sequence and one KV head, heads innermost. So a tile of
// keys is read once for all the heads that share it.
#pragma once

#include <functional>

#include "core/divisor.h"
#include "runtime/device.h"

namespace ex::attention {

constexpr int kMaxHeadSize = 512;

// A tensor whose last dimension is dense, and lies in whole aligned chunks of 16 bytes. Strides are in bytes.
struct HeadView {
  char* data = nullptr;
  int64_t page_stride = 0;  // caches only
  int64_t token_stride = 0;
  int64_t head_stride = 0;

  // The same rows, without their first bytes.
  EX_HOST_DEVICE HeadView from_byte(int byte) const { return {data + byte, page_stride, token_stride, head_stride}; }
};

// Of an int64 entry only the low word is read, so a look-up is one load that nothing has to wait for.
struct PageTable {
  const uint32_t* data = nullptr;  // null for packed keys
  int64_t sequence_stride = 0;
  int64_t entry_stride = 0;
  uint32_t last_page = 0;
  Divisor page_size;
};

// How q.k becomes a score. Scores are kept times log2(e), so that the softmax needs only exp2.
struct Scoring {
  Scoring() = default;
  Scoring(double scale, double softcap, FloatView slopes, FloatView sinks);

  bool plain = true;  // a positive scale and nothing else: `factor` does it all
  float factor = 1;   // applied inside the softmax
  float scale = 1;    // applied before it, and before the tanh, if not plain
  float cap = 0;
  // Past `huge`, the rounding of a row's top score would put its own weight out of range. Scores then have no fraction
  // left anyway, so the next power of two stands in for `factor`, and rounds nothing.
  float huge = 0, exact_factor = 1;
  FloatView slopes, sinks;
};

// Where each row's log-sum-exp goes. Strides are in elements.
struct LogSums {
  float* data = nullptr;  // null if they are not wanted
  int64_t token_stride = 0;
  int64_t head_stride = 0;
};

struct Params {
  DType dtype;
  HeadView query, key, value, out;
  PageTable pages;
  IndexView query_offsets;  // null for one query in each sequence
  IndexView key_offsets;    // null if there are key_lengths
  IndexView key_lengths;
  IndexView key_starts;  // may be null
  int sequences, total_queries, kv_heads;
  int value_size;    // of the values and the output
  Divisor group;     // query heads of one KV head
  int key_capacity;  // rows of the packed keys, or slots that a row of the page table names
  int max_queries, max_keys;
  int window_left, window_right;  // INT_MAX is unbounded
  Scoring scoring;
  int key_size;  // of the queries and keys; at least value_size
  DType cache_dtype;
  float value_scale = 1;
  LogSums log_sums;
};

// Gives garbage on a 16-byte boundary for the kernels that are launched before it is called again.
using Allocate = std::function<void*(int64_t bytes)>;

// There is at least one sequence, query and head.
void run(const Params& params, const Stream& stream, const Allocate& allocate);

}  // namespace ex::attention

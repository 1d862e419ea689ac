// Lists a prefill's works from the real lengths, so that loose bounds and ragged batches start no idle blocks.
#include "attention/common/work.cuh"
#include "attention/prefill/long_sequences.cuh"
#include "runtime/launch.cuh"

namespace ex::attention {
namespace {

constexpr int kPlanThreads = 128;
constexpr int kLeastPieceKeys = 256;
constexpr int kLastRounds = 3;         // of works for each block, within which the longest go first
constexpr int kPieceCostInKeys = 512;  // of loading the queries, and of storing and merging a partial result

// Where a sequence's tiles of rows start in a numbering that needs no scan. It leaves a sequence one spare at most.
EX_HOST_DEVICE int64_t first_tile(const Params& params, int sequence, int first_query, int tile_rows) {
  return (int64_t{first_query} * params.group.value + int64_t{sequence} * (tile_rows - 1)) / tile_rows;
}

using Front = LongSequences<kPlanThreads>;

// The last sequence that starts at or before `place`.
template <typename Start>
EX_DEVICE int sequence_at(const Params& params, int place, Start start_of) {
  int sequence = 0;
  for (int end = params.sequences; end - sequence > 1;) {
    const int middle = sequence + (end - sequence) / 2;
    (start_of(middle) <= place ? sequence : end) = middle;
  }
  return sequence;
}

EX_DEVICE Work front_work(const Params& params, const PrefillTile& tile, const Front& front, int index) {
  const int sequence = sequence_at(params, index, [&](int other) { return front.start(other); });
  const int tiles = ceil_div(make_work(params, sequence, 0, 0, INT_MAX).rows, tile.rows);
  const int pieces = front.entries(sequence) / (tiles * params.kv_heads), local = index - front.start(sequence);
  const int turn = local / pieces;
  Work work = make_work(params, sequence, turn / tiles, (tiles - 1 - turn % tiles) * tile.rows, tile.rows);
  keep_piece(work, local % pieces, pieces, tile.keys);
  return work;
}

// Within a sequence, as many KV heads as fit `cached_keys` take turns, and their last rows, which see most, go first.
EX_DEVICE Work ordinary_work(const Params& params, const PrefillTile& tile, int splits, int cached_keys, int index) {
  const int piece = index % splits, place = index / splits;
  const auto start_of = [&](int sequence) {
    return static_cast<int>(first_tile(params, sequence, first_query_of(params, sequence), tile.rows)) *
           params.kv_heads;
  };
  const int sequence = sequence_at(params, place, start_of);
  const Work whole = make_work(params, sequence, 0, 0, INT_MAX);
  const int tiles = ceil_div(whole.rows, tile.rows), local = place - start_of(sequence);
  if (local < 0 || local >= tiles * params.kv_heads) return {};

  int together = min(max(cached_keys / max(whole.key_end - whole.key_begin, 1), 1), params.kv_heads);
  if (sequence == params.sequences - 1) {  // the last turns need enough short works to even out their long ones
    const int least = ceil_div(kLastRounds * tile.resident_blocks, tiles);
    if (least > together) together = ceil_div(params.kv_heads, max(params.kv_heads / least, 1));
  }
  const int first_head = local / (tiles * together) * together, heads = min(together, params.kv_heads - first_head);
  const int turn = local - first_head * tiles;
  Work work = make_work(params, sequence, first_head + turn % heads, (tiles - 1 - turn / heads) * tile.rows, tile.rows);
  const int pieces = min(max((work.key_end - work.key_begin) / kLeastPieceKeys, 1), splits);
  if (piece >= pieces) return {};
  keep_piece(work, piece, pieces, tile.keys);
  return work;
}

template <bool kHasFront>
__global__ void __launch_bounds__(kPlanThreads)
    plan_kernel(const __grid_constant__ Params params, WorkList list, PrefillTile tile, int cached_keys) {
  ptx::begin_kernel();
  const int index = blockIdx.x * kPlanThreads + threadIdx.x;
  if (index == 0) *list.next = tile.resident_blocks;
  Work work{};
  if constexpr (kHasFront) {
    __shared__ Front front;
    front.find(params, tile.rows, list.front);
    const int used = front.start(params.sequences);
    if (index < used) {
      work = front_work(params, tile, front, index);
    } else {
      work = ordinary_work(params, tile, 1, cached_keys, index - used);
      if (front.entries(work.sequence) > 0) work.rows = 0;
    }
  } else {
    work = ordinary_work(params, tile, list.splits, cached_keys, index);
  }
  work.partial = index;
  if (index < list.count) list.works[index] = work;
}

// Whether the bounds allow one work to be long beside a block's share of a causal prefill of all the queries.
bool may_be_uneven(const Params& params, const PrefillTile& tile) {
  if (params.sequences == 1 || params.sequences > Front::kMostSequences) return false;
  const double tiles = static_cast<double>(params.total_queries) * params.group.value / tile.rows * params.kv_heads;
  const double share = tiles * params.total_queries / params.sequences / 2 / tile.resident_blocks;
  return most_visible_keys(params) > std::max(share / 2, 4.0 * Front::kLeastKeys);
}

// The number of pieces that ends soonest, if the rows alone cannot keep the GPU busy.
int choose_splits(const Params& params, const PrefillTile& tile) {
  const int64_t tiles = ceil_div(int64_t{params.total_queries} * params.group.value, tile.rows);
  const int64_t works = std::max<int64_t>(tiles, params.sequences) * params.kv_heads;
  const int keys = most_visible_keys(params);
  const auto cost = [&](int splits) {
    return ceil_div(works * splits, tile.resident_blocks) * (keys / splits + kPieceCostInKeys);
  };
  int best = 1;
  for (int splits = 2; splits <= keys / kLeastPieceKeys && works * splits <= 4 * tile.resident_blocks; ++splits) {
    if (cost(splits) < 0.9 * cost(best)) best = splits;
  }
  return best;
}

}  // namespace

WorkList plan_prefill(const Params& params, const PrefillTile& tile, const Stream& stream, const Allocate& allocate) {
  // Equal splits suit sequences that have as many queries each. Elsewhere only the real lengths can tell.
  int splits = choose_splits(params, tile), front = 0;
  const bool alike = int64_t{params.sequences} * params.max_queries == params.total_queries;
  if (!(alike && splits > 1) && may_be_uneven(params, tile)) {
    splits = 1;
    front = Front::kFrontPerBlock * tile.resident_blocks;
  }
  const int count =
      front + first_tile(params, params.sequences, params.total_queries, tile.rows) * params.kv_heads * splits;
  const int rows = std::min<int64_t>(tile.rows, int64_t{params.total_queries} * params.group.value);
  WorkList list = allocate_works(params, count, splits > 1 ? count : front, rows, allocate);
  list.splits = splits;
  list.front = front;
  const int cached_keys = stream.device.l2_bytes / 3 / token_bytes(params);
  launch(front ? plan_kernel<true> : plan_kernel<false>, {dim3(ceil_div(count, kPlanThreads)), dim3(kPlanThreads)},
         stream, params, list, tile, cached_keys);
  return list;
}

}  // namespace ex::attention

// Lists a prefill's works from the real lengths, so that loose bounds and ragged batches start no idle blocks.
#include "attention/common/work.cuh"
#include "runtime/launch.cuh"

namespace ex::attention {
namespace {

constexpr int kThreads = 128;
constexpr int kLeastPieceKeys = 256;
constexpr int kPieceCostInKeys = 512;  // of loading the queries, and of storing and merging a partial result

// Where a sequence's tiles of rows start in a numbering that needs no scan. It leaves a sequence one spare at most.
EX_HOST_DEVICE int64_t first_tile(const Params& params, int sequence, int first_query, int tile_rows) {
  return (int64_t{first_query} * params.group.value + int64_t{sequence} * (tile_rows - 1)) / tile_rows;
}

// Within a sequence, as many KV heads as fit `cached_keys` take turns, and their last rows, which see most, go first.
__global__ void __launch_bounds__(kThreads)
    plan_kernel(const __grid_constant__ Params params, WorkList list, PrefillTile tile, int cached_keys) {
  ptx::begin_kernel();
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index == 0) *list.next = tile.resident_blocks;
  if (index >= list.count) return;

  const int piece = index % list.splits, place = index / list.splits;
  const auto start_of = [&](int sequence) {
    return static_cast<int>(first_tile(params, sequence, first_query_of(params, sequence), tile.rows)) *
           params.kv_heads;
  };
  int sequence = 0;
  for (int end = params.sequences; end - sequence > 1;) {
    const int middle = sequence + (end - sequence) / 2;
    (start_of(middle) <= place ? sequence : end) = middle;
  }
  const Work whole = make_work(params, sequence, 0, 0, INT_MAX);
  const int tiles = ceil_div(whole.rows, tile.rows), local = place - start_of(sequence);

  Work work{};
  if (local >= 0 && local < tiles * params.kv_heads) {
    const int together = min(max(cached_keys / max(whole.key_end - whole.key_begin, 1), 1), params.kv_heads);
    const int first_head = local / (tiles * together) * together, heads = min(together, params.kv_heads - first_head);
    const int turn = local - first_head * tiles;
    work = make_work(params, sequence, first_head + turn % heads, (tiles - 1 - turn / heads) * tile.rows, tile.rows);
    const int pieces = min(max((work.key_end - work.key_begin) / kLeastPieceKeys, 1), list.splits);
    if (piece < pieces) {
      keep_piece(work, piece, pieces, tile.keys);
    } else {
      work.rows = 0;
    }
  }
  work.partial = index;
  list.works[index] = work;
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
  const int splits = choose_splits(params, tile);
  const int count = first_tile(params, params.sequences, params.total_queries, tile.rows) * params.kv_heads * splits;
  const int rows = std::min<int64_t>(tile.rows, int64_t{params.total_queries} * params.group.value);
  WorkList list = allocate_works(params, count, splits > 1 ? count : 0, rows, allocate);
  list.splits = splits;
  const int cached_keys = stream.device.l2_bytes / 3 / token_bytes(params);
  launch(plan_kernel, {dim3(ceil_div(count, kThreads)), dim3(kThreads)}, stream, params, list, tile, cached_keys);
  return list;
}

}  // namespace ex::attention

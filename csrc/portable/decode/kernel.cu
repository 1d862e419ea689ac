// A block attends from 4 query heads to one split of their KV head's keys, by an online softmax over tiles of 128.
//
// Barriers separate the four parts of a tile:
//   1. Thread t finds key t's rows in the caches.
//   2. Each quad multiplies its threads' 4 keys by the queries, which wait in shared memory, a chunk of 8 to a lane.
//      Thread t ends with key t's scores, and each warp publishes its peaks.
//   3. Thread t publishes key t's weights.
//   4. A thread adds one chunk of columns of some of the values. Those of other keys are added when the split ends.
// Head sizes are run-time values, so each type of cache has one kernel.
#include "core/vector.cuh"
#include "portable/decode/splits.cuh"
#include "portable/widen.cuh"
#include "ptx/arch.cuh"
#include "runtime/launch.cuh"

namespace ex::portable {
namespace decode {

constexpr int kWarps = kThreads / kWarpSize, kQuad = 4;
static_assert(kMaxValueSize / 8 <= kThreads, "every chunk of the values has a thread");

// Eight neighbours in a cache, which are zero until they are loaded.
template <typename T>
struct PlainChunk : Vector<T, 8> {
  using Element = T;
};

// In units of kE4m3Factor.
class E4m3Chunk {
 public:
  using Element = uint8_t;

  EX_DEVICE void load(const uint8_t* source) { words_ = *reinterpret_cast<const uint2*>(source); }

  EX_DEVICE float operator[](int i) const {
    const float2 pair = widen_e4m3(i < 4 ? words_.x : words_.y, i % 2);
    return i % 4 < 2 ? pair.x : pair.y;
  }

 private:
  uint2 words_ = {0, 0};
};

struct Shared {
  float4 queries[kMaxKeySize / 8][8 + 1];  // each column's four heads; the padding gives a quad's lanes their own banks
  int64_t key_rows[kTileKeys], value_rows[kTileKeys];  // offsets in the caches
  float4 weights[kTileKeys];
  float by_warp[kWarps][kBlockHeads];
  float sums[8][kThreads + 4];  // padded for the banks too
};
static_assert(kBlockHeads == 4, "a float4 holds one number of each head");

EX_DEVICE void add_products(float (&sums)[kBlockHeads], float4 by_head, float x) {
  sums[0] = fmaf(by_head.x, x, sums[0]), sums[1] = fmaf(by_head.y, x, sums[1]);
  sums[2] = fmaf(by_head.z, x, sums[2]), sums[3] = fmaf(by_head.w, x, sums[3]);
}

// The queries' products with this thread's key.
template <typename Chunk>
EX_DEVICE void multiply_keys(const Decode& p, const Shared& shared, float (&scores)[kBlockHeads]) {
  constexpr int kBatch = 2;  // chunks of each key in flight
  const int in_quad = threadIdx.x % kQuad, chunks = p.key_size / 8;
  const auto* const cache = static_cast<const typename Chunk::Element*>(p.keys.data);
  const int64_t* const rows = shared.key_rows + (threadIdx.x - in_quad);
  float sums[kQuad][kBlockHeads] = {};
#pragma unroll 1
  for (int first = in_quad; first < chunks; first += kBatch * kQuad) {
    Chunk keys[kBatch][kQuad];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int chunk = min(first + i * kQuad, chunks - 1);
#pragma unroll
      for (int key = 0; key < kQuad; ++key) keys[i][key].load(cache + rows[key] + 8 * chunk);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kQuad >= chunks) break;
#pragma unroll
      for (int column = 0; column < 8; ++column) {
        const float4 queries = shared.queries[first + i * kQuad][column];
#pragma unroll
        for (int key = 0; key < kQuad; ++key) add_products(sums[key], queries, keys[i][key][column]);
      }
    }
  }
#pragma unroll
  for (int key = 0; key < kQuad; ++key) {
#pragma unroll
    for (int head = 0; head < kBlockHeads; ++head) {
      const float sum = warp_sum<kQuad>(sums[key][head]);
      if (key == 0 || key == in_quad) scores[head] = sum;
    }
  }
}

// Adds one chunk of the values of keys `first`, `first + stride` and so on, below `count`.
template <typename Chunk>
EX_DEVICE void add_values(const Decode& p, const Shared& shared, int chunk, int first, int stride, int count,
                          float (&sums)[8][kBlockHeads]) {
  constexpr int kBatch = 8;  // loads in flight
  const auto* const cache = static_cast<const typename Chunk::Element*>(p.values.data) + 8 * chunk;
#pragma unroll 1
  for (; first < count; first += kBatch * stride) {
    Chunk values[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * stride < count) values[i].load(cache + shared.value_rows[first + i * stride]);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float4 weights = shared.weights[min(first + i * stride, count - 1)];  // past the end, values are zero
#pragma unroll
      for (int column = 0; column < 8; ++column) add_products(sums[column], weights, values[i][column]);
    }
  }
}

EX_DEVICE float warp_peak(float x) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) x = fmaxf(x, shuffle_xor(x, distance));
  return x;
}

EX_DEVICE float softmax_weight(float score, float peak) { return ptx::exp2_approx((score - shift_of(peak)) * kLog2E); }

template <typename Chunk>
__global__ void __launch_bounds__(kThreads, 4) attend_kernel(const Decode p, const Splits splits) {
  __shared__ Shared shared;
  ptx::begin_kernel();
  // Blocks that read the same keys are neighbours, so the later ones find them in L2.
  const int group = p.heads / p.kv_heads, unit = blockIdx.x / head_tiles(p), split = blockIdx.y;
  const int sequence = unit / p.kv_heads, kv_head = unit % p.kv_heads;
  const int in_group = blockIdx.x % head_tiles(p) * kBlockHeads;
  const int first_head = kv_head * group + in_group, heads = min(kBlockHeads, group - in_group);
  const Span span(p, splits, sequence);
  if (split >= span.used_splits) return;
  const int first = span.first + split * span.split_keys, end = first + min(span.split_keys, span.end - first);

  const int own = threadIdx.x, warp = own / kWarpSize;
  const auto head_of = [&](int head) { return first_head + min(head, heads - 1); };  // spare heads repeat the last
  for (int column = own; column < p.key_size; column += kThreads) {
    const auto query = [&](int head) {
      const int64_t row = sequence * p.query.outer_stride + head_of(head) * p.query.head_stride;
      return load_float({p.query.data, p.query.column_stride, p.dtype}, row, column);
    };
    shared.queries[column / 8][column % 8] = make_float4(query(0), query(1), query(2), query(3));
  }

  const int value_chunks = p.value_size / 8, teams = kThreads / value_chunks, team = own / value_chunks;
  const IndexView table = p.tables.shifted(sequence * p.table_stride);
  float peaks[kBlockHeads], totals[kBlockHeads] = {}, sums[8][kBlockHeads] = {};
#pragma unroll
  for (float& peak : peaks) peak = -INFINITY;
#pragma unroll 1
  for (int tile = first; tile < end; tile += kTileKeys) {
    // Spare threads repeat the last key, since what lies past it may be anything.
    const int count = min(kTileKeys, end - tile), key = tile + min(own, count - 1);
    const int page = p.block_size.quotient(key), row = key - page * p.block_size.value;
    const int block = table.clamped(page, 0, p.blocks - 1);
    shared.key_rows[own] = block * p.keys.outer_stride + kv_head * p.keys.head_stride + row * p.keys.inner_stride;
    __syncthreads();

    // Every thread has now finished with the last tile's values.
    shared.value_rows[own] =
        block * p.values.outer_stride + kv_head * p.values.head_stride + row * p.values.inner_stride;
    float scores[kBlockHeads];
    multiply_keys<Chunk>(p, shared, scores);
#pragma unroll
    for (int head = 0; head < kBlockHeads; ++head) {
      float score = scores[head] * p.scale;
      if (p.softcap > 0) score = p.softcap * tanhf(score / p.softcap);
      if (p.slopes) score -= load_float(p.slopes, head_of(head)) * (span.end - 1 - key);
      scores[head] = own < count ? score : -INFINITY;
      const float peak = warp_peak(scores[head]);
      if (lane_index() == 0) shared.by_warp[warp][head] = peak;
    }
    __syncthreads();

#pragma unroll
    for (int head = 0; head < kBlockHeads; ++head) {
      const float previous = peaks[head];
#pragma unroll
      for (int other = 0; other < kWarps; ++other) peaks[head] = fmaxf(peaks[head], shared.by_warp[other][head]);
      const float decay = softmax_weight(previous, peaks[head]);
      scores[head] = softmax_weight(scores[head], peaks[head]);
      totals[head] = fmaf(totals[head], decay, scores[head]);
#pragma unroll
      for (int column = 0; column < 8; ++column) sums[column][head] *= decay;
    }
    shared.weights[own] = make_float4(scores[0], scores[1], scores[2], scores[3]);
    __syncthreads();

    if (team < teams) add_values<Chunk>(p, shared, own % value_chunks, team, teams, count, sums);
  }

#pragma unroll
  for (int head = 0; head < kBlockHeads; ++head) {
    if (head >= heads) break;
    const float total = warp_sum(totals[head]);
    if (lane_index() == 0) shared.by_warp[warp][head] = total;
#pragma unroll
    for (int column = 0; column < 8; ++column) shared.sums[column][own] = sums[column][head];
    __syncthreads();
    const int64_t place = (int64_t{sequence} * p.heads + first_head + head) * splits.most + split;
    if (own == 0) {
      float block_total = 0;
#pragma unroll
      for (int other = 0; other < kWarps; ++other) block_total += shared.by_warp[other][head];
      splits.peaks_and_totals[place] = make_float2(peaks[head], block_total);
    }
#pragma unroll 1
    for (int column = own; column < p.value_size; column += kThreads) {
      float sum = 0;
#pragma unroll 1
      for (int other = 0; other < teams; ++other) sum += shared.sums[column % 8][other * value_chunks + column / 8];
      splits.values[place * p.value_size + column] = sum;
    }
    __syncthreads();
  }
}

}  // namespace decode

int64_t decode_scratch_floats(const DecodeShape& p, const Device& device) {
  return int64_t{p.sequences} * p.heads * decode::plan_splits(p, device).most * (p.value_size + 2);
}

void decode_attention(const Decode& params, float* scratch, const Stream& stream) {
  Decode p = params;
  if (int64_t{p.sequences} * p.heads > INT_MAX) throw std::runtime_error("the batch has too many heads in all");
  decode::Splits splits = decode::plan_splits(p, stream.device);
  splits.peaks_and_totals = reinterpret_cast<float2*>(scratch);
  splits.values = scratch + int64_t{2} * p.sequences * p.heads * splits.most;

  auto* kernel = decode::attend_kernel<decode::PlainChunk<__half>>;
  if (p.cache_dtype == DType::kBFloat16) kernel = decode::attend_kernel<decode::PlainChunk<__nv_bfloat16>>;
  if (p.cache_dtype == DType::kFloat8) {
    kernel = decode::attend_kernel<decode::E4m3Chunk>;
    p.scale *= kE4m3Factor, p.value_scale *= kE4m3Factor;
  }
  const dim3 grid(p.sequences * p.kv_heads * decode::head_tiles(p), splits.most);
  launch(kernel, {grid, dim3(decode::kThreads)}, stream, p, splits);
  decode::merge_splits(p, splits, stream);
}

}  // namespace ex::portable

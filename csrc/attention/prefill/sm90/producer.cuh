// The warpgroup of the Hopper prefill kernel that claims works and loads their queries, keys and values.
#pragma once

#include "attention/common/gather.cuh"
#include "attention/common/work.cuh"
#include "attention/prefill/sm90/shared.cuh"
#include "runtime/tensor_map.h"

namespace ex::attention {

struct KeyMaps {
  CUtensorMap key, value;
  bool used;
};

inline CUtensorMap make_key_map(const Params& params, const HeadView& view, int size, int tile_keys,
                                const Device& device) {
  return make_tensor_map(device, view.data,
                         {{size, 1, 64},
                          {params.key_capacity, view.token_stride / 2, tile_keys},
                          {params.kv_heads, view.head_stride / 2, 1}});
}

// Packed keys: warp 0 hands the keys to TMA, and warp 1 the values.
template <typename Shape>
struct TensorSource {
  struct Place {
    int kv_head, token;
    int left;  // tokens from here to the end of the sequence
  };

  const Params& params;
  const KeyMaps& maps;

  EX_DEVICE Place locate(const Work& work, int key) const {
    return {work.kv_head, work.first_key + key, work.keys - key};
  }

  template <bool kValues, typename Ring>
  EX_DEVICE void load(Ring ring, uint32_t n, const Place& place) const {
    if (warp_index() != (kValues ? 1 : 0)) return;
    ring[n].wait_until_empty();
    if (kValues && place.left < Shape::kKeys) {
      gather_last_values(tile_of(ring[n]), place);
      if (ptx::elect_lane()) ptx::mbarrier_arrive(ring[n].full_barrier());
    } else if (ptx::elect_lane()) {
      ptx::mbarrier_arrive_expecting(ring[n].full_barrier(), Ring::kStageBytes);
#pragma unroll
      for (int panel = 0; panel < Ring::kWidth / 64; ++panel) {
        ptx::copy_box(tile_of(ring[n]).base + panel * Ring::Tile::kPanelBytes, kValues ? maps.value : maps.key,
                      ring[n].full_barrier(), panel * 64, place.token, place.kv_head);
      }
    }
    __syncwarp();
  }

  // TMA would run on into the next sequence, whose values may be NaN. Its keys are masked, so they may
  // come.
  template <typename Tile>
  EX_DEVICE void gather_last_values(Tile tile, const Place& place) const {
    using Layout = RowLayout<16, Shape::kValueSize, 1>;
    Gather<Layout, true> gather;
#pragma unroll 1
    for (int first = 0; first < Shape::kKeys; first += 16) {
      const int row = first + Layout::own_row();
      const KeyPlace key{0, row < place.left ? place.token + row : -1};
      gather.start(Tile{tile.chunk(first, 0)}, key_address(params, params.value, place.kv_head, key),
                   params.value_size);
    }
    gather.commit();
    gather.template finish<0>(tile);
    ptx::fence_async_proxy();
    __syncwarp();
  }
};

// Pages of any size: the whole warpgroup gathers each tile. A tile of an 8-bit cache lands in its own stage, and is
// widened there once the next load is on its way. No wait for an empty stage needs the tile that is held back so.
template <typename Shape>
struct GatherSource {
  using Cache = typename Shape::Cache;
  template <int kColumns>
  using Layout = RowLayout<Shape::kKeys, kColumns, 4>;
  struct Place {
    int kv_head;
    KeyPlace key;
  };

  const Params& params;
  uint32_t held_begin = 0, held_end = 0, held_barrier = 0;

  EX_DEVICE Place locate(const Work& work, int key) const {
    return {work.kv_head, locate_key(params, work, key + Layout<64>::own_row())};
  }

  template <bool kValues, typename Ring>
  EX_DEVICE void load(Ring ring, uint32_t n, const Place& place) {
    char* address = key_address(params, kValues ? params.value : params.key, place.kv_head, place.key);
    ring[n].wait_until_empty();
    Gather<Layout<Ring::kWidth>, true, Cache>().start(tile_of(ring[n]), address,
                                                      kValues ? params.value_size : params.key_size);
    if constexpr (Cache::kBytes == 1) {
      ptx::commit_copies();
      ptx::wait_for_copies<1>();
      publish();
      held_begin = ring[n].address();
      held_end = held_begin + Ring::kStageBytes;
      held_barrier = ring[n].full_barrier();
    } else {
      ptx::mbarrier_arrive_after_copies(ring[n].full_barrier());
    }
  }

  // The tile that was held back, whose copies have landed. A thread has one chunk in every 16 rows of each panel.
  EX_DEVICE void publish() const {
    constexpr int kStep = 16 * 128, kBatch = 4;
    if (held_begin == held_end) return;
#pragma unroll 1
    for (uint32_t chunk = Layout<64>::place(SharedTile<64>{held_begin}, 0); chunk < held_end; chunk += kBatch * kStep) {
      widen_in_place<Cache, typename Shape::Element, kBatch>([&](int i) { return chunk + i * kStep; });
    }
    ptx::fence_async_proxy();
    ptx::mbarrier_arrive(held_barrier);
  }
};

// By one warp: copies work `index` of the list, or the next used one that is free, or a work without rows.
EX_DEVICE void fetch_work(Work& target, const WorkList& list, int index) {
  constexpr int kWords = sizeof(Work) / sizeof(int);
  static_assert(offsetof(Work, rows) == 0 && kWords <= 32, "lane 0 reads the rows");
  int word;
  while (true) {
    index = __shfl_sync(kAllLanes, index, 0);
    word = index < list.count ? reinterpret_cast<const int*>(list.works + index)[lane_index() % kWords] : 0;
    if (index >= list.count || __shfl_sync(kAllLanes, word, 0) > 0) break;
    if (lane_index() == 0) index = atomicAdd(list.next, 1);
  }
  if (lane_index() < kWords) reinterpret_cast<int*>(&target)[lane_index()] = word;
}

// By one warp, in place of a list: all of this block's works, a lane for each. Every sequence has as many tiles of rows
// as the bound allows, and all their last tiles, which see most, come first. So a fixed stride shares them evenly.
template <typename Shape>
EX_DEVICE void derive_works(const Params& params, int count) {
  const int place = count - 1 - static_cast<int>(blockIdx.x + lane_index() * gridDim.x);
  Work work{};
  if (place >= 0) {
    const int turn = place / params.kv_heads, first_row = turn / params.sequences * Shape::kRows;
    work = make_work(params, turn % params.sequences, place % params.kv_heads, first_row, Shape::kRows);
  }
  const uint32_t used = __ballot_sync(kAllLanes, work.rows > 0);
  // The last lane has none, so it can end the list.
  if (work.rows > 0 || lane_index() == kMostDerivedWorks) {
    Sm90Shared<Shape>::work(__popc(used & ((1u << lane_index()) - 1))) = work;
  }
}

template <typename Shape>
EX_DEVICE void load_queries(const Params& params, const Work& work, uint32_t n) {
  using Layout = RowLayout<kGroupRows, Shape::kKeySize, 4>;
#pragma unroll 1
  for (int group = 0; group < Shape::kGroups; ++group) {
    const auto ring = Sm90Shared<Shape>::queries(group);
    char* address = row_address(params, params.query, work, group * kGroupRows + Layout::own_row());
    ring[n].wait_until_empty();
    Gather<Layout, true>().start(tile_of(ring[n]), address, params.key_size);
    ptx::mbarrier_arrive_after_copies(ring[n].full_barrier());
    if (threadIdx.x == 0) ptx::mbarrier_arrive(ring[n].full_barrier());  // for the work itself
  }
}

// With one query buffer the load cannot start early, so at least it should come from L2.
template <typename Shape>
EX_DEVICE void prefetch_queries(const Params& params, const Work& work) {
  const char* address = row_address(params, params.query, work, threadIdx.x);
  for (int byte = 0; address && byte < params.key_size * 2; byte += 128) ptx::prefetch_l2(address + byte);
}

// Loads in the order of use, in which a tile's values follow the next tile's keys, from one work to the next too.
// A work without keys still gets one tile, which is all masked.
template <typename Shape, typename Source>
EX_DEVICE void produce(const Params& params, const WorkList& list, Source source) {
  using Shared = Sm90Shared<Shape>;
  constexpr bool kQueriesGoFirst = Shape::kQueryStages > 1 || Shape::kHoldsQueries;  // their buffer is free early
  typename Source::Place previous{};
  uint32_t tile = 0;
  int index = blockIdx.x;
  for (uint32_t n = 0;; ++n) {
    const Work& work = Shared::work(n);
    if (!Shape::kDerivesWorks && warp_index() == 0) fetch_work(Shared::work(n), list, index);
    ptx::barrier_sync(kProducerBarrier, kGroupThreads);
    if (work.rows == 0) {
      if (tile > 0) source.template load<true>(Shared::values(), tile - 1, previous);
      load_queries<Shape>(params, work, n);
      break;
    }
    int key = work.key_begin;
    auto place = source.locate(work, key);
    if constexpr (kQueriesGoFirst) {
      load_queries<Shape>(params, work, n);
    } else {
      prefetch_queries<Shape>(params, work);
    }
    do {
      // As late as hides its latency, so that the next work goes to the block that is free first.
      if (!Shape::kDerivesWorks && threadIdx.x == 0 && key + Shape::kKeys >= work.key_end)
        index = atomicAdd(list.next, 1);
      source.template load<false>(Shared::keys(), tile, place);
      const auto older = previous;
      previous = place;
      place = source.locate(work, key + Shape::kKeys);
      if (tile > 0) source.template load<true>(Shared::values(), tile - 1, older);
      if (!kQueriesGoFirst && key == work.key_begin) load_queries<Shape>(params, work, n);
      ++tile;
    } while ((key += Shape::kKeys) < work.key_end);
  }
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  if constexpr (Shape::Cache::kBytes == 1) source.publish();
}

}  // namespace ex::attention

// Prefill for Hopper: one persistent block on each SM, with a producer warpgroup and two to four consumers.
//
// Queries (one ring for each consumer), keys and values pass through rings of stages (tile/stage_ring.cuh). Schedule:
//   producer  claims a work, and shares it among its warps behind kProducerBarrier. It then loads the queries, which
//             publish the work, and keys n, values n - 1, keys n + 1 and so on, each after a wait on that stage's
//             `empty`. Packed keys come by TMA, and paged or 8-bit ones by cp.async from all 128 threads.
//   consumer  waits on `full` of keys n, then for its turn, a named barrier from kFirstTurnBarrier on. It starts the
//             scores, waits on `full` of values n - 1, starts their product, and passes the turn to the next consumer.
//             It releases the keys before the softmax, and the values after it. Each warp stores its own rows
//             (output.cuh).
#include "attention/common/heads.cuh"
#include "attention/prefill/sm90/consumer.cuh"
#include "attention/prefill/sm90/producer.cuh"

namespace ex::attention {

// kShort is for short prompts up to head size 128: smaller tiles of keys waste less at the causal edge, and leave room
// for the next work's queries or, at head size 64, registers for a fourth group.
template <typename T, typename Heads, bool kShort = false>
struct Sm90Shape {
  using Element = T;
  using Cache = typename Heads::Cache;
  // Registers hold 256 columns of the output, so wider values take two launches.
  static constexpr int kKeySize = Heads::kKeySize, kValueSize = std::min(Heads::kValueSize, 256);
  // At head size 64 the softmax takes as long as the products, and a third group keeps both units busy.
  static constexpr int kGroups = kKeySize > 64 ? 2 : kShort ? 4 : 3, kRows = kGroups * kGroupRows;
  static constexpr int kKeys = kKeySize == 512 ? 32 : kKeySize == 256 || kShort ? 64 : 128;
  static constexpr bool kHoldsQueries = kKeySize == 128;  // in registers, which the other sizes have none left for
  static constexpr bool kStagesOutput = kKeySize <= 128;  // the others have no shared memory left
  static constexpr int kKeyStages = (kKeySize == 64 ? 4 : 2) * (kShort ? 2 : 1);
  static constexpr int kQueryStages = kKeySize == 64 || kShort ? 2 : 1;
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads;
  static constexpr int kProducerRegisters = kGroups == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kGroups == 2 ? 232 : kGroups == 3 ? 160 : 112;
  static constexpr bool kDerivesWorks = kShort;  // and needs no plan
};

template <typename Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    prefill_sm90_kernel(const __grid_constant__ Params params, const __grid_constant__ WorkList list,
                        const __grid_constant__ KeyMaps maps, const __grid_constant__ OutputMap output) {
#if EX_TIER == 90
  if (threadIdx.x == 0) {
    Sm90Shared<Shape>::init(!maps.used);
    if (maps.used) {
      ptx::prefetch_tensor_map(maps.key);
      ptx::prefetch_tensor_map(maps.value);
    }
  }
  __syncthreads();
  ptx::begin_kernel();
  if (Shape::kDerivesWorks && warp_index() == 0) derive_works<Shape>(params, list.count);
  if (warp_index() < 4) {
    ptx::shrink_registers<Shape::kProducerRegisters>();
    if constexpr (Shape::Cache::kBytes == 1) {
      produce<Shape>(params, list, GatherSource<Shape>{params});
    } else if (maps.used) {
      produce<Shape>(params, list, TensorSource<Shape>{params, maps});
    } else {
      produce<Shape>(params, list, GatherSource<Shape>{params});
    }
  } else {
    ptx::grow_registers<Shape::kConsumerRegisters>();
    Consumer<Shape>(params, output, !maps.used).run(list.partials);
  }
#else
  __trap();
#endif
}

static bool suits_tensor_map(const Params& params, const HeadView& view) {
  return !params.pages.data && params.key_capacity > 1 && suits_tensor_map(view.token_stride) &&
         (params.kv_heads == 1 || suits_tensor_map(view.head_stride));
}

// The works of a batch of short, similar prompts, for which a plan would take longer than it saves; else 0. Their
// order reads every sequence's keys again and again, so those must stay in L2.
static int count_short_works(const Params& params, const Device& device, int tile_rows) {
  constexpr int kShortKeys = 512;
  const int64_t tiles = ceil_div(int64_t{params.max_queries} * params.group.value, tile_rows);
  const int64_t units = int64_t{params.sequences} * params.kv_heads;
  const bool similar = int64_t{params.sequences} * params.max_queries <= 2 * int64_t{params.total_queries};
  if (params.max_keys > kShortKeys || params.max_queries > kShortKeys || !similar) return 0;
  const bool cached = units * params.max_keys * token_bytes(params) <= device.l2_bytes / 2;
  return cached && 10 * units * tiles >= 9 * device.sm_count && units * tiles <= kMostDerivedWorks * device.sm_count
             ? units * tiles
             : 0;
}

template <typename Shape>
void launch_prefill_sm90(const Params& params, const Stream& stream, const Allocate& allocate) {
  const Device& device = stream.device;
  KeyMaps maps{};
  if (Shape::Cache::kBytes == 2 && suits_tensor_map(params, params.key) && suits_tensor_map(params, params.value)) {
    maps = {make_key_map(params, params.key, params.key_size, Shape::kKeys, device),
            make_key_map(params, params.value, params.value_size, Shape::kKeys, device), true};
  }
  const OutputMap output = Shape::kStagesOutput ? make_output_map(params, device) : OutputMap{};
  WorkList list{};
  if constexpr (Shape::kDerivesWorks) {
    list.count = count_short_works(params, device, Shape::kRows);
    list.splits = 1;
  } else {
    list = plan_prefill(params, {Shape::kRows, Shape::kKeys, device.sm_count}, stream, allocate);
  }
  const dim3 grid(std::min(list.count, device.sm_count));
  launch(prefill_sm90_kernel<Shape>, {grid, dim3(Shape::kThreads), Sm90Shared<Shape>::kBytes}, stream, params, list,
         maps, output);
  finish_prefill(params, list, stream);
}

void run_prefill_sm90(const Params& params, const Stream& stream, const Allocate& allocate) {
  dispatch_half(params.dtype, [&](auto zero) {
    dispatch_prefill_heads(params, [&](auto heads) {
      using Heads = decltype(heads);
      if constexpr (Heads::kKeySize <= 128 && Heads::Cache::kBytes == 2) {
        using Short = Sm90Shape<decltype(zero), Heads, true>;
        if (count_short_works(params, stream.device, Short::kRows)) {
          return launch_prefill_sm90<Short>(params, stream, allocate);
        }
      }
      using Shape = Sm90Shape<decltype(zero), Heads>;
      for (int column = 0; column < params.value_size; column += Shape::kValueSize) {
        Params part = params;
        part.value = params.value.from_byte(column * Shape::Cache::kBytes);
        part.out = params.out.from_byte(column * 2);
        part.value_size = std::min(params.value_size - column, +Shape::kValueSize);
        launch_prefill_sm90<Shape>(part, stream, allocate);
      }
    });
  });
}

}  // namespace ex::attention

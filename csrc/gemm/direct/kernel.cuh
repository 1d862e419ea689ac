// The grouped GEMM of packed weights up to sm80. As in the GEMV, they go straight from memory to the matrix
// instruction, and are unpacked on the way. Each of four warps has 32 weight rows, and all the tile's tokens. Only
// those pass through shared memory, and the results leave from registers.
//
// Every thread both loads and multiplies, and __syncthreads is the only barrier. Schedule, for each step along K:
//   store this step's tokens to one of two stages; request the next step's weights and tokens; barrier; multiply.
#pragma once

#include "activation/overflow.cuh"
#include "gemm/direct/operands.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/gemv/mma.cuh"

namespace ex {

constexpr int kDirectThreads = 128;

template <typename Mma, typename F, int kTileRows>
class DirectGemm {
  using T = typename Mma::Element;
  using Product = GemvMma<Mma, /*kChains=*/1>;
  static constexpr int kStepK = gemv_part_k(F::kFormat), kBlocks = kTileRows / 8, kLoads = ceil_div(kBlocks, 4);
  using Tokens = LaneTokens<F, kLoads>;
  using Weights = LaneWeights<F>;
  using Accumulators = Product[kBlocks][2];  // by block of 8 tokens, and pair of weight rows

 public:
  static constexpr int kRowStep = 8 * kLoads;

  static EX_DEVICE void run(const GemmParams& p, GemmTile tile, uint8_t* shared) {
    const Projection& w = p.projection;
    // The steps end with K, so only the very first can be ragged, and its missing runs are still zero.
    const unsigned all_steps = ceil_div(w.size_k, kStepK), first_step = blockIdx.y * all_steps / gridDim.y;
    const int steps = (blockIdx.y + 1) * all_steps / gridDim.y - first_step;
    const int k = w.size_k - (all_steps - first_step) * kStepK + Product::run() * F::kRunK;
    Weights weights(w, tile.group, {w, tile.column_tile, Product::line()}, k);
    typename Weights::Step held[2];
    weights.fetch(held[0], w.scaling, k >= 0);
    if (p.weights_ready) ptx::begin_kernel();
    Tokens tokens(p, tile, first_loaded_row() + Product::line(), k);
    const bool loads_tokens = first_loaded_row() < tile.rows;
    tokens.fetch(loads_tokens && k >= 0);
    // Two blocks' stages fill a T4's shared memory, so each thread keeps a word of the table until they are free.
    const int word =
        threadIdx.x < 64 ? target_row(p, tile, threadIdx.x) : __float_as_int(row_scale(p, tile, threadIdx.x - 64));
    const ParkedTile parked(tile);
    Accumulators acc;
    with_count<kTileRows / kRowStep>(ceil_div(tile.rows, kRowStep), [&](auto row_steps) {
      multiply<row_steps() * kLoads>(w.scaling, weights, held, tokens, loads_tokens, steps, ptx::shared_address(shared),
                                     acc);
    });
    __syncthreads();
    reinterpret_cast<int*>(shared)[threadIdx.x] = word;
    __syncthreads();
    tile = parked.tile();
    with_finish(w, [&](auto finish) { store<finish()>(p, tile, *reinterpret_cast<const RowTable*>(shared), acc); });
  }

 private:
  struct RowTable {
    int targets[64];
    float scales[64];
  };
  static_assert(kTileRows <= 64 && sizeof(RowTable) == 4 * kDirectThreads);

  static EX_DEVICE int first_loaded_row() { return threadIdx.x / 32 * kLoads * 8; }

  // Steps use the stages, and the two sets of registers in `held`, in turn.
  template <int kActive>
  static EX_DEVICE void multiply(const Scaling& scaling, Weights& weights, typename Weights::Step (&held)[2],
                                 Tokens& tokens, bool loads_tokens, int steps, uint32_t stages, Accumulators& acc) {
    const auto step = [&](int turn) {
      const uint32_t own_chunk = stages + lane_index() * 16 + turn * kBlocks * Tokens::kBlockBytes;
      if (loads_tokens) tokens.deposit(own_chunk + first_loaded_row() / 8 * Tokens::kBlockBytes);
      __syncwarp();  // or ptxas starts some loads ahead of the wait for the last ones, which then waits for them too
      const bool goes_on = --steps > 0;
      weights.fetch(held[1 - turn], scaling, goes_on);
      tokens.fetch(goes_on && loads_tokens);
      __syncthreads();
      multiply_step<kActive>(held[turn], own_chunk, acc);
      return goes_on;
    };
#pragma unroll 1
    while (step(0) && step(1)) {
    }
  }

  template <int kActive>
  static EX_DEVICE void multiply_step(const typename Weights::Step& pairs, uint32_t own_chunk, Accumulators& acc) {
    uint4 rows[4][F::kPairs];
#pragma unroll
    for (int i = 0; i < 4; ++i) unpack_run(pairs[i / 2].template unpacker<T>(i % 2), pairs[i / 2].runs[i % 2], rows[i]);
#pragma unroll
    for (int turn = 0; turn < F::kPairs; ++turn) {
      // E2M1's chunks 0 and 2 share steps of their unpacking, which would otherwise wait in registers.
      const int j = F::kBits == 4 && !F::kHasZeros ? turn / 2 + turn % 2 * 2 : turn;
#pragma unroll
      for (int block = 0; block < kActive; ++block) {
        const uint4 x = ptx::load_shared(own_chunk + block * Tokens::kBlockBytes + j * Tokens::kChunkBytes);
        acc[block][0].step(rows[0][j], rows[1][j], x);
        acc[block][1].step(rows[2][j], rows[3][j], x);
      }
    }
  }

  template <Finish kFinish>
  static EX_DEVICE void store(const GemmParams& p, const GemmTile& tile, const RowTable& table,
                              const Accumulators& acc) {
    const Projection& w = p.projection;
    const LaneColumns own(w, tile.column_tile, Product::row());
    float scales[4], biases[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scales[i] = load_global_scale<F>(w, tile.group, own.column(i), own.up(i));
      biases[i] = blockIdx.y == 0 ? load_bias<T>(w, tile.group, own.column(i), own.up(i)) : 0.0f;
    }
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      if (8 * block >= tile.rows) break;
      const float4 low = acc[block][0].finish(), high = acc[block][1].finish();
      float values[2][4] = {{low.x, low.z, high.x, high.z}, {low.y, low.w, high.y, high.w}};  // by token and row
#pragma unroll
      for (int token = 0; token < 2; ++token) {
#pragma unroll
        for (int i = 0; i < 4; ++i) values[token][i] = fmaf(values[token][i], scales[i], biases[i]);
        store_row<kFinish>(p, tile, table, 8 * block + Product::token() + token, own.first, values[token]);
      }
      __syncwarp();
    }
  }

  template <Finish kFinish>
  static EX_DEVICE void store_row(const GemmParams& p, const GemmTile& tile, const RowTable& table, int row, int column,
                                  float (&values)[4]) {
    const int target = table.targets[row];
    const bool stores = target >= 0 && column < round_up(p.projection.columns, 8);
    const int64_t offset = target * p.out_stride + column;
    uint32_t words[kFinish == Finish::kGating ? 1 : 2];
    if constexpr (kFinish == Finish::kRowScale) {
      if (gridDim.y > 1) {
        float* const split = p.partial_sums + int64_t{blockIdx.y} * p.rows * p.out_stride;
        if (stores) __stwb(reinterpret_cast<float4*>(split + offset), {values[0], values[1], values[2], values[3]});
        return;
      }
      const float scale = table.scales[row];
#pragma unroll
      for (int i = 0; i < 2; ++i) words[i] = pack_pair<T>(values[2 * i] * scale, values[2 * i + 1] * scale);
    } else {
      kFinish == Finish::kGating ? apply_gating<2>(p.projection.gating, values, values + 2)
                                 : apply_relu_squared<4>(values);
      pack_products<T>(values, words, [&](int) { mark_escaped(p, tile, row); });
    }
    if (!stores) return;
    if constexpr (kFinish == Finish::kGating) {
      *reinterpret_cast<uint32_t*>(static_cast<T*>(p.out) + offset) = words[0];
    } else {
      __stwb(reinterpret_cast<uint2*>(static_cast<T*>(p.out) + offset), {words[0], words[1]});
    }
  }
};

template <typename Mma, typename F, int kTileRows>
__global__ void __launch_bounds__(kDirectThreads, direct_blocks_per_sm(Mma::kTier, kTileRows))
    direct_gemm_kernel(const __grid_constant__ GemmParams p, const int column_tiles) {
  if constexpr (EX_TIER == Mma::kTier) {
    using Gemm = DirectGemm<Mma, F, kTileRows>;
    extern __shared__ __align__(128) uint8_t token_stages[];
    if (!p.weights_ready) ptx::begin_kernel();
    GemmTile tile;
    const TileGrid grid{kTileRows, Gemm::kRowStep, column_tiles, /*band=*/1024 / kTileRows};
    if (!find_own_tile(p, grid, tile)) return ptx::wait_for_inputs();
    Gemm::run(p, tile, token_stages);
  } else {
    __trap();
  }
}

}  // namespace ex

// How a consumer of Hopper's grouped GEMM stores its accumulators.
#pragma once

#include "activation/overflow.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/sm90/flipped_store.cuh"
#include "gemm/sm90/products.cuh"

namespace ex {

// Made before the products, so that they hide the latency of its loads.
template <typename T, typename Form>
class Sm90Epilogue {
 public:
  EX_DEVICE Sm90Epilogue(const GemmParams& p, const GemmTile& tile, uint8_t* shared, int consumer)
      : p_(p), tile_(tile), shared_(shared), consumer_(consumer) {
    if constexpr (!kIsFlipped<Form>) {
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        own_targets_[i] = load_target(p, tile, thread() + i * kWarpgroup);
        own_scales_[i] = row_scale(p, tile, thread() + i * kWarpgroup);
      }
    }
  }

  EX_DEVICE void store(WgmmaAccumulators<Form>& acc) const {
    if constexpr (kIsFlipped<Form>) {
      store_flipped(acc);
    } else {
      publish_table();
      if (Form::Policy::kHasGlobalScales || p_.projection.bias.data) scale_and_add_bias(acc);
      if constexpr (kIsNMajor<Form>) {
        store_transposed<Finish::kRowScale>(acc);
      } else {
        with_finish(p_.projection, [&](auto finish) { store_transposed<finish()>(acc); });
      }
    }
  }

 private:
  static constexpr int kTableRows = round_up(Form::kMaxRows, kEpilogueRows),
                       kOwnRows = ceil_div(kTableRows, kWarpgroup);

  static EX_DEVICE int thread() { return (kIsShort<Form> ? ptx::fresh_thread_index() : threadIdx.x) % kWarpgroup; }
  EX_DEVICE void sync() const { ptx::barrier_sync(1 + consumer_, kWarpgroup); }

  EX_DEVICE float* scales() const {
    return reinterpret_cast<float*>(shared_ + Sm90Schedule::kTablesOffset) + consumer_ * 2 * kTableRows;
  }
  EX_DEVICE int* targets() const { return reinterpret_cast<int*>(scales()) + kTableRows; }
  EX_DEVICE uint32_t buffers() const {
    return ptx::shared_address(shared_) + kEpilogueOffset + 2 * consumer_ * kEpilogueBytes;
  }

  EX_DEVICE void publish_table() const {
    sync();
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const int row = thread() + i * kWarpgroup;
      if (row >= kTableRows) break;
      targets()[row] = checked_target(p_, tile_, row, own_targets_[i]);
      scales()[row] = own_scales_[i];
    }
    sync();
  }

  EX_DEVICE void scale_and_add_bias(WgmmaAccumulators<Form>& acc) const {
    const bool gated = static_cast<bool>(p_.projection.gating);
    const int first = tile_.column_tile * tile_columns(p_.projection) + thread() / 32 * 16 + thread() % 32 / 4;
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const int block = part / 2, half = part % 2, column = first + 8 * half + (gated ? 0 : 64 * block);
      const float scale = load_global_scale<typename Form::Policy>(p_.projection, tile_.group, column, gated && block);
      const float bias = load_bias<T>(p_.projection, tile_.group, column, gated && block);
#pragma unroll
      for (int i = 0; i < Form::kMaxRows / 4; ++i) {
        float& value = acc[block][i / 2 * 4 + 2 * half + i % 2];
        value = fmaf(value, scale, bias);
      }
    }
  }

  // 16 rows at a time are transposed through shared memory, and leave in whole lines.
  template <Finish kFinish>
  EX_DEVICE void store_transposed(WgmmaAccumulators<Form>& acc) const {
    constexpr bool kGated = kFinish == Finish::kGating;
    constexpr int kBlocks = kGated ? 1 : 2, kRowChunks = 8 * kBlocks;
    const int lane = thread() % 32, own_row = thread() / kRowChunks, own_chunk = thread() % kRowChunks;
    const SharedTile<64 * kBlocks> staging{buffers()};
    const uint32_t write = staging.chunk(lane % 8 + lane / 16 * 8, thread() / 32 * 2 + lane / 8 % 2);
    const uint32_t read = staging.chunk(own_row, own_chunk);
    const int column = (tile_.column_tile * kRowChunks + own_chunk) * 8;
#pragma unroll
    for (int first = 0; first < Form::kMaxRows; first += kEpilogueRows) {
      if (first >= tile_.rows) break;
      const uint32_t buffer = first / kEpilogueRows % 2 * kEpilogueBytes;
      if constexpr (kGated) apply_gating<8>(p_.projection.gating, acc[0] + first / 2, acc[1] + first / 2);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        uint32_t packed[4];
        if constexpr (kFinish == Finish::kReluSquared) apply_relu_squared<8>(acc[block] + first / 2);
        if constexpr (kFinish != Finish::kRowScale) {
          pack_products<T>(acc[block] + first / 2, packed,
                           [&](int i) { mark_escaped(p_, tile_, first + i / 4 * 8 + lane % 4 * 2 + i % 2); });
          if constexpr (kIsHalf<T>) __syncwarp();
        } else {
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const float* pair = acc[block] + first / 2 + 2 * i;
            const float2 scale = *reinterpret_cast<const float2*>(scales() + first + i / 2 * 8 + lane % 4 * 2);
            packed[i] = pack_pair<T>(pair[0] * scale.x, pair[1] * scale.y);
          }
        }
        ptx::store_matrices<true>(write + buffer + block * 128, packed);
      }
      sync();
#pragma unroll
      for (int row = 0; row < 8 * kBlocks; row += 8) {
        store_chunk(p_, targets()[first + own_row + row], column,
                    ptx::load_shared(read + buffer + row * staging.kRowBytes));
      }
    }
  }

  EX_DEVICE void store_flipped(WgmmaAccumulators<Form>& acc) const {
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      FlippedStore store(tile_, block);
      store.add_bias<T, Form::kMaxRows>(p_, acc[block]);
#pragma unroll
      for (int first = 0; first < Form::kMaxRows; first += FlippedStore::kPieceColumns) {
        if (store.done()) break;
        const float* pairs = acc[block] + first / 2;
        uint32_t words[FlippedStore::kPieceWords];
#pragma unroll
        for (int i = 0; i < FlippedStore::kPieceWords; ++i) words[i] = pack_pair<T>(pairs[2 * i], pairs[2 * i + 1]);
        store.store_piece(p_, ptx::shared_address(shared_), words);
      }
    }
  }

  const GemmParams& p_;
  const GemmTile& tile_;
  uint8_t* shared_;
  int consumer_;
  int own_targets_[kOwnRows];
  float own_scales_[kOwnRows];
};

}  // namespace ex

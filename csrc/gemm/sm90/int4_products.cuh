// A consumer's main loops for 4-bit weights, which it unpacks into the matrix instruction's registers.
#pragma once

#include "formats/int4.cuh"
#include "gemm/sm90/products.cuh"
#include "ptx/mma.cuh"

namespace ex {

// A warp's 16 weight rows in each of two blocks. A stage holds four runs of 32 k.
template <typename T>
class StagedCodes {
 public:
  using Fragments = uint32_t[2][2][4];  // by block and step

  EX_DEVICE StagedCodes(const Projection& projection, int consumer) : block_rows_(projection.gating ? 128 : 64) {
    const int lane = lane_index(), warp_row = consumer * (192 - block_rows_) + threadIdx.x / 32 % 4 * 16;
    own_codes_ = SharedTile<32>{0}.chunk(warp_row + lane / 16 * block_rows_ + lane % 16, 0);
    own_row_ = warp_row + lane / 4;
  }

  EX_DEVICE void load_codes(uint32_t stage, int run, uint32_t (&words)[4]) const {
    ptx::load_matrices<false>(words, stage + (own_codes_ ^ 16 * run));
  }

  EX_DEVICE void load_scales(const Int4Scales& int4, const uint8_t* stage, int run) {
    const int first = (32 * run >> int4.shift) * Int4Form::kWeightRows + own_row_;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int index = first + i / 2 * block_rows_ + i % 2 * 8;
      unpackers_[i] = {reinterpret_cast<const uint16_t*>(stage + Int4Form::kScalesOffset)[index],
                       int4.zeros ? stage[Int4Form::kZerosOffset + index] : kDefaultZero};
    }
  }

  EX_DEVICE void unpack(const uint32_t (&words)[4], Fragments& a) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t pairs[4];
      unpackers_[i].unpack(words[i], pairs);
#pragma unroll
      for (int j = 0; j < 4; ++j) a[i / 2][j / 2][j % 2 * 2 + i % 2] = pairs[j];
    }
  }

 private:
  int block_rows_;
  uint32_t own_codes_;
  int own_row_;
  Int4Unpacker<T> unpackers_[4];  // of rows lane / 4 and 8 more, in each block
};

// Each run is unpacked while the one before it is multiplied.
template <typename T, int kTileRows>
EX_DEVICE void multiply_int4(const GemmParams& p, GemmRing& ring, const uint8_t* shared, int consumer,
                             WgmmaAccumulators<Int4Form>& acc) {
  const Int4Scales& int4 = p.projection.int4;
  StagedCodes<T> codes(p.projection, consumer);
  typename StagedCodes<T>::Fragments a[2];
#pragma unroll 1
  for (int k = 0; k < p.projection.size_k; k += 2 * kPanelK) {
    ring.wait_until_full();
    if (p.source_rows) ptx::fence_async_proxy();
    uint32_t words[2][4];
    codes.load_codes(ring.address(), 0, words[0]);
#pragma unroll
    for (int run = 0; run < 4; ++run) {
      if (run < 3) codes.load_codes(ring.address(), run + 1, words[(run + 1) % 2]);
      if (run == 0 || int4.shift <= (run == 2 ? 6 : 5)) codes.load_scales(int4, shared + ring.offset(ring.stage), run);
      codes.unpack(words[run % 2], a[run % 2]);
      const uint64_t rows =
          ptx::wgmma_descriptor(ring.address() + Int4Form::kHeadBytes + run / 2 * ring.plan.panel_bytes);
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < 2; ++step) {
#pragma unroll
        for (int block = 0; block < 2; ++block) {
          ptx::Wgmma<kTileRows>::template from_registers<T>(
              acc[block], a[run % 2][block][step], rows + 4 * (run % 2) + 2 * step, k > 0 || run > 0 || step > 0);
        }
      }
      ptx::wgmma_commit();
      // ptxas serialises every wgmma if one with a register operand is in flight when the loop turns.
      run < 3 ? ptx::wgmma_wait<1>() : ptx::wgmma_wait<0>();
    }
    ring.release();
    ring.advance();
  }
}

// mma.sync lays out its accumulators as wgmma does. With `kOneScale`, a row has one scale for the whole stage.
template <typename T, int kTileRows, bool kOneScale>
EX_DEVICE void multiply_short_int4(const GemmParams& p, GemmRing& ring, const uint8_t* shared, int consumer,
                                   WgmmaAccumulators<ShortInt4Form>& acc) {
  StagedCodes<T> codes(p.projection, consumer);
  const uint32_t own_chunk = SharedTile<kPanelK>{0}.chunk(lane_index() % 8, lane_index() / 8);
#pragma unroll 1
  for (int k = 0; k < p.projection.size_k; k += 2 * kPanelK) {
    ring.wait_until_full();
#pragma unroll
    for (int run = 0; run < 4; ++run) {
      uint32_t words[4];
      typename StagedCodes<T>::Fragments a;
      codes.load_codes(ring.address(), run, words);
      if (run == 0 || !kOneScale) codes.load_scales(p.projection.int4, shared + ring.offset(ring.stage), run);
      codes.unpack(words, a);
      const uint32_t rows = ring.address() + Int4Form::kHeadBytes + run / 2 * ring.plan.panel_bytes;
#pragma unroll
      for (int row = 0; row < kTileRows; row += 8) {
        uint32_t b[4];
        ptx::load_matrices<false>(b, rows + (own_chunk ^ run % 2 * 64) + row * kLineBytes);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          ptx::mma_m16n8k16<T>(acc[i % 2] + row / 2, a[i % 2][i / 2], b[i / 2 * 2], b[i / 2 * 2 + 1]);
        }
      }
    }
    ptx::fence_async_proxy();  // these reads go before TMA's next write
    ring.release_own();
    ring.advance();
  }
}

}  // namespace ex

// Packed weights on Hopper: their place in a stage, their copies, and a consumer's main loops, which unpack them into
// the matrix instruction's registers. A consumer has kBlocks blocks of 64 weight rows, and a stage has two consumers'.
#pragma once

#include "formats/policy.cuh"
#include "gemm/sm90/stages.cuh"
#include "ptx/mma.cuh"
#include "ptx/wgmma.cuh"

namespace ex {

template <typename F, int kBlocks>
struct PackedStage {
  static constexpr int kWeightRows = 128 * kBlocks, kStageK = sm90_stage_k(F::kFormat);
  static constexpr int kScalesOffset = kWeightRows * kCodeRowBytes;
  static constexpr int kZerosOffset = kScalesOffset + kStageK / 32 * kWeightRows * F::kScaleBytes;
  static constexpr int kHeadBytes = sm90_head_bytes(F::kFormat, kWeightRows);

  // By one thread. Also tells the barrier how many bytes of rows TMA will bring.
  static EX_DEVICE void copy(const Scaling& scaling, const Sm90Maps& maps, uint32_t address, uint32_t barrier,
                             int group, int column, int k, int row_bytes) {
    const int shift = F::group_shift(scaling);
    const bool has_zeros = F::kHasZeros && scaling.zeros;
    const int scale_bytes = max(kStageK >> shift, 1) * kWeightRows * (F::kScaleBytes + has_zeros);
    ptx::mbarrier_arrive_expecting(barrier, kScalesOffset + scale_bytes + row_bytes);
    ptx::copy_box(address, maps.weights, barrier, k / F::kPairs, column, 0, group);
    ptx::copy_box(address + kScalesOffset, maps.scales, barrier, column, 0, k >> shift, group);
    if (has_zeros) ptx::copy_box(address + kZerosOffset, maps.zeros, barrier, column, 0, k >> shift, group);
  }
};

// A warp's 16 weight rows in each block. It takes a stage in slices of 32 k: one run of 4 bits, or two of 8.
template <typename T, typename F, int kBlocks>
class StagedCodes {
  using Stage = PackedStage<F, kBlocks>;
  static constexpr int kRuns = 32 / F::kRunK, kWords = 2 * kBlocks * kRuns;  // of a slice
  static constexpr int kLoadWords = std::min(kWords, 4);

 public:
  static constexpr int kSlices = Stage::kStageK / 32;
  using Words = uint32_t[kWords / kLoadWords][kLoadWords];  // by run, block and half of the 16 rows
  using Fragments = uint32_t[kBlocks][2][4];                // by block and step of 16 k

  EX_DEVICE StagedCodes(int first_row, int block_rows) : block_rows_(block_rows) {
    const unsigned thread = ptx::fresh_thread_index();
    const int lane = thread % 32, warp_row = first_row + thread / 32 % 4 * 16;
    own_codes_ = kBlocks == 2 ? SharedTile<32>{0}.chunk(warp_row + lane / 16 * block_rows + lane % 16, 0)
                              : SharedTile<32>{0}.chunk(warp_row + lane % 16, lane / 16 % kRuns);
    own_row_ = warp_row + lane / 4;
  }

  EX_DEVICE void load_codes(uint32_t stage, int slice, Words& words) const {
#pragma unroll
    for (int i = 0; i < kWords / kLoadWords; ++i) {
      ptx::load_matrices<false>(words[i], stage + (own_codes_ ^ 16 * (slice * kRuns + i)));
    }
  }

  static EX_DEVICE bool starts_group(const Scaling& scaling, int slice) {
    return slice == 0 || F::group_shift(scaling) <= (slice == 2 ? 6 : 5);
  }

  EX_DEVICE void load_scales(const Scaling& scaling, const uint8_t* stage, int slice) {
    const int first = (32 * slice >> F::group_shift(scaling)) * Stage::kWeightRows + own_row_;
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const int index = first + i / 2 * block_rows_ + i % 2 * 8;
      unpackers_[i] = {reinterpret_cast<const typename F::ScaleBits*>(stage + Stage::kScalesOffset)[index],
                       F::kHasZeros && scaling.zeros ? stage[Stage::kZerosOffset + index] : F::kDefaultZero};
    }
  }

  EX_DEVICE void unpack(const Words& words, Fragments& a) const {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const int run = i / (2 * kBlocks), row = i % (2 * kBlocks);
      uint32_t pairs[F::kPairs];
      unpackers_[row].unpack(words[i / kLoadWords][i % kLoadWords], pairs);
#pragma unroll
      for (int j = 0; j < F::kPairs; ++j) a[row / 2][run + j / 2][j % 2 * 2 + row % 2] = pairs[j];
    }
  }

 private:
  int block_rows_;
  uint32_t own_codes_;
  int own_row_;
  typename F::template Unpacker<T> unpackers_[2 * kBlocks];  // of rows lane / 4 and 8 more, in each block
};

// What both main loops take. `shared` is the memory that the ring's offsets count from.
template <typename T, typename F, int kBlocks, typename Ring>
struct PackedProducts {
  using Codes = StagedCodes<T, F, kBlocks>;
  using Stage = PackedStage<F, kBlocks>;

  const Scaling& scaling;
  Codes codes;
  Ring& ring;
  const uint8_t* shared;
  int size_k;

  EX_DEVICE uint32_t panel(int slice) const {
    return ring.address() + Stage::kHeadBytes + slice / 2 * ring.panel_bytes();
  }

  // Each slice is unpacked while the one before it is multiplied.
  template <int kTileRows, typename Accumulators>
  EX_DEVICE void by_wgmma(Accumulators& acc, bool gathered) {
    typename Codes::Fragments a[2];
#pragma unroll 1
    for (int k = 0; k < size_k; k += Stage::kStageK) {
      ring.wait_until_full();
      if (gathered) ptx::fence_async_proxy();
      typename Codes::Words words[2];
      codes.load_codes(ring.address(), 0, words[0]);
#pragma unroll
      for (int slice = 0; slice < Codes::kSlices; ++slice) {
        const bool last = slice == Codes::kSlices - 1;
        if (!last) codes.load_codes(ring.address(), slice + 1, words[(slice + 1) % 2]);
        if (Codes::starts_group(scaling, slice)) codes.load_scales(scaling, shared + ring.offset(ring.stage), slice);
        codes.unpack(words[slice % 2], a[slice % 2]);
        const uint64_t rows = ptx::wgmma_descriptor(panel(slice));
        ptx::wgmma_fence();
#pragma unroll
        for (int step = 0; step < 2; ++step) {
#pragma unroll
          for (int block = 0; block < kBlocks; ++block) {
            ptx::Wgmma<kTileRows>::template from_registers<T>(acc[block], a[slice % 2][block][step],
                                                              rows + 4 * (slice % 2) + 2 * step,
                                                              k > 0 || slice > 0 || step > 0);
          }
        }
        ptx::wgmma_commit();
        // ptxas serialises every wgmma if one with a register operand is in flight when the loop turns.
        last ? ptx::wgmma_wait<0>() : ptx::wgmma_wait<1>();
      }
      ring.release();
      ring.advance();
    }
  }

  // With few rows, unpacking is all the time, and mma.sync never makes it wait. It lays out its accumulators as wgmma
  // does. Every thread releases the stages.
  template <int kTileRows, typename Accumulators>
  EX_DEVICE void by_mma(Accumulators& acc) {
    if constexpr (!F::kGroupsOf32) {
      if (1 << scaling.shift >= Stage::kStageK) return mma_loop<kTileRows, /*kOneScale=*/true>(acc);
    }
    mma_loop<kTileRows, false>(acc);
  }

  template <int kTileRows, bool kOneScale, typename Accumulators>
  EX_DEVICE void mma_loop(Accumulators& acc) {
    constexpr int kHeld = kBlocks * kTileRows;  // twice the accumulators; beside them, more unrolling would spill
    constexpr int kUnrolled = kHeld <= 32 ? Codes::kSlices : kHeld <= 64 || kOneScale ? Codes::kSlices / 2 : 1;
    const unsigned lane = ptx::fresh_thread_index() % 32;
    const uint32_t own_chunk = SharedTile<kPanelK>{0}.chunk(lane % 8, lane / 8);
#pragma unroll 1
    for (int k = 0; k < size_k; k += Stage::kStageK) {
      ring.wait_until_full();
      if (kOneScale) codes.load_scales(scaling, shared + ring.offset(ring.stage), 0);
#pragma unroll kUnrolled
      for (int slice = 0; slice < Codes::kSlices; ++slice) {
        typename Codes::Words words;
        typename Codes::Fragments a;
        codes.load_codes(ring.address(), slice, words);
        if (!kOneScale) codes.load_scales(scaling, shared + ring.offset(ring.stage), slice);
        codes.unpack(words, a);
#pragma unroll
        for (int row = 0; row < kTileRows; row += 8) {
          uint32_t b[4];
          ptx::load_matrices<false>(b, panel(slice) + (own_chunk ^ slice % 2 * 64) + row * kLineBytes);
#pragma unroll
          for (int i = 0; i < 2 * kBlocks; ++i) {
            const int block = i % kBlocks, step = i / kBlocks;
            ptx::mma_m16n8k16<T>(acc[block] + row / 2, a[block][step], b[2 * step], b[2 * step + 1]);
          }
        }
      }
      ptx::fence_async_proxy();  // these reads go before TMA's next write
      ring.release_own();
      ring.advance();
    }
  }
};

}  // namespace ex

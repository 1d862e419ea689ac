// A warp's loads of kTileK values from each of 16 weight rows, and their product with 8 tokens.
#pragma once

#include "formats/int4_row.cuh"
#include "gemm/gemv/mma.cuh"

namespace ex {

// A row past the edge reads as zeros, and so does a null token.
template <typename Mma, int kSteps>
class PlainRun {
 public:
  using Gemv = GemvMma<Mma>;
  static constexpr int kTileK = 32 * kSteps;

  struct Row {
    const uint16_t* values;

    EX_DEVICE Row(const Projection& projection, int expert, int column, bool up)
        : values(column < projection.columns ? static_cast<const uint16_t*>(projection.weights.data) +
                                                   projection.weights.offset(expert, column, up)
                                             : nullptr) {}
  };

  EX_DEVICE PlainRun(const Projection& projection, const Row (&rows)[2], int first) : own_(first + 8 * Gemv::part()) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        weights_[step][i] = ptx::load_streaming(rows[i].values + own_ + 32 * step,
                                                rows[i].values && own_ + 32 * step < projection.size_k);
      }
    }
  }

  EX_DEVICE void multiply(const Projection& projection, const uint16_t* token, Gemv& acc) const {
    constexpr int kBatch = Mma::kTier == 70 ? kSteps / 2 : kSteps;  // Volta's accumulators take more registers
#pragma unroll
    for (int first = 0; first < kSteps; first += kBatch) {
      uint4 values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int offset = 32 * (first + i);
        values[i] = ptx::load_cached(token + own_ + offset, token && own_ + offset < projection.size_k);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) acc.step(weights_[first + i][0], weights_[first + i][1], values[i]);
    }
  }

 private:
  int own_;
  uint4 weights_[kSteps][2];
};

template <typename Mma, int kSteps>
class PackedRun {
 public:
  using Gemv = GemvMma<Mma>;
  using Row = Int4Row<typename Mma::Element>;
  static constexpr int kTileK = 128 * kSteps;

  EX_DEVICE PackedRun(const Projection& projection, const Row (&rows)[2], int first) : own_(first + 32 * Gemv::part()) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < 2; ++i) runs_[step][i] = rows[i].fetch(projection, own_, 128 * step);
    }
  }

  EX_DEVICE void multiply(const Projection& projection, const uint16_t* token, Gemv& acc) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const bool valid = token && own_ + 128 * step < projection.size_k;
      uint4 values[4], low[4], high[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) values[j] = ptx::load_cached(token + own_ + 128 * step + 8 * j, valid);
      runs_[step][0].unpack(low);
      runs_[step][1].unpack(high);
#pragma unroll
      for (int j = 0; j < 4; ++j) acc.step(low[j], high[j], values[j]);
    }
  }

 private:
  int own_;
  Int4Run<typename Mma::Element> runs_[kSteps][2];
};

}  // namespace ex

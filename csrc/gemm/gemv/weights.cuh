// How one step's weights reach a lane of the GEMV: for each part, a run from each of two neighbouring rows, with their
// scales.
#pragma once

#include "formats/policy.cuh"
#include "gemm/gemv/gemv.h"
#include "gemm/variant.h"
#include "ptx/memory.cuh"

namespace ex {

// The first of a lane's two rows.
struct LaneRows {
  int expert, column;
  bool up;
  int count;  // how many of the two exist
};

template <typename F>
struct StepWeights {
  static constexpr int kParts = gemv_parts(F::kFormat), kScaleWords = F::kScaleBytes == 4 ? 2 : 1;

  uint4 runs[kParts][2];                 // by part of the step, and row
  uint32_t scales[kParts][kScaleWords];  // single bytes come as the aligned word that holds both rows'
  uint32_t zeros[kParts];

  // `place` is the first row's, modulo 4.
  template <typename T>
  EX_DEVICE auto unpacker(int part, int row, int place) const {
    const auto byte_of = [&](uint32_t word) { return __byte_perm(word, 0, 0x4440 + place + row); };
    const uint32_t scale = F::kScaleBytes == 1   ? byte_of(scales[part][0])
                           : F::kScaleBytes == 2 ? scales[part][0] >> 16 * row
                                                 : scales[part][row % kScaleWords];
    return typename F::template Unpacker<T>(scale, byte_of(zeros[part]));
  }
};

// Where a lane's next step lies. A part holds a run for each of a line's four lanes.
template <typename F>
class WeightCursor {
 public:
  EX_DEVICE void seek(const Projection& w, const LaneRows& rows, unsigned k) {
    rows_[0] = static_cast<const uint16_t*>(w.weights.data) + w.weights.offset(rows.expert, rows.column, rows.up) +
               k / F::kPairs;
    rows_[1] = rows_[0] + (rows.count > 1 ? w.weights.column_stride : 0);
    k_left_ = rows.count > 0 ? w.size_k - k : 0;
    if constexpr (F::kPacked) {
      const unsigned group = rows.expert * w.scaling.groups + (k >> F::group_shift(w.scaling));
      scale_index_ = uint64_t{group} * static_cast<unsigned>(w.scaling.pitch) +
                     static_cast<unsigned>(rows.column + (rows.up ? w.columns : 0));
    }
  }

  // Calls run(part, row, address, valid), scales(part, address, valid) and zeros(part, address, valid), and moves on.
  template <typename Run, typename Scales, typename Zeros>
  EX_DEVICE void read(const Scaling& scaling, Run run, Scales scales, Zeros zeros) {
    const auto scales_in = [&](int k) {
      return uint64_t{1} * static_cast<unsigned>(k >> F::group_shift(scaling)) * static_cast<unsigned>(scaling.pitch);
    };
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const bool valid = k_left_ > part * kStepK / kParts;
      run(part, 0, rows_[0] + 32 * part, valid);
      run(part, 1, rows_[1] + 32 * part, valid);
      if constexpr (F::kPacked) {
        const uint64_t index = scale_index_ + scales_in(part * kStepK / kParts), word = index & ~uint64_t{3};
        scales(part, static_cast<const typename F::ScaleBits*>(scaling.scales) + (F::kScaleBytes == 1 ? word : index),
               valid);
        if (F::kHasZeros && scaling.zeros) zeros(part, scaling.zeros + word, valid);
      }
    }
    rows_[0] += 32 * kParts, rows_[1] += 32 * kParts;
    k_left_ -= kStepK;
    scale_index_ += scales_in(kStepK);
  }

 private:
  static constexpr int kParts = gemv_parts(F::kFormat), kStepK = gemv_step_k(F::kFormat);

  const uint16_t* rows_[2] = {};
  uint64_t scale_index_ = 0;
  int k_left_ = 0;
};

// A queue of steps that are on their way. What lies past an edge reads as zeros.
template <typename F, bool kAsync>
class WeightQueue;

// Without cp.async, one step waits in registers.
template <typename F>
class WeightQueue<F, false> {
 public:
  EX_DEVICE WeightQueue(uint32_t, int) {
    for (uint32_t& word : held_.zeros) word = F::kDefaultZero * 0x01010101;
  }

  static EX_DEVICE int stages() { return 1; }

  EX_DEVICE void push(const GemvParams& p, WeightCursor<F>& cursor) {
    cursor.read(
        p.projection.scaling,
        [&](int part, int row, const void* from, bool valid) {
          held_.runs[part][row] = ptx::load_streaming(from, valid);
        },
        [&](int part, const void* from, bool valid) {
          if constexpr (F::kScaleBytes == 4) {
            const uint2 both = valid ? *static_cast<const uint2*>(from) : uint2{};
            held_.scales[part][0] = both.x, held_.scales[part][1] = both.y;
          } else {
            held_.scales[part][0] = valid ? *static_cast<const uint32_t*>(from) : 0;
          }
        },
        [&](int part, const void* from, bool valid) {
          held_.zeros[part] = valid ? *static_cast<const uint32_t*>(from) : 0;
        });
  }

  EX_DEVICE void push_nothing() {}
  EX_DEVICE StepWeights<F> pop() const { return held_; }

 private:
  StepWeights<F> held_{};
};

// With it, two or more wait in shared memory. A lane reads only what it copied itself, so there is no barrier.
template <typename F>
class WeightQueue<F, true> {
 public:
  EX_DEVICE WeightQueue(uint32_t memory, int stages) : memory_(memory), stages_(stages) {
    for (int i = 0; F::kHasZeros && i < kParts * stages; ++i) {
      ptx::store_shared(zeros(i % kParts) + i / kParts * kStageBytes, F::kDefaultZero * 0x01010101);
    }
  }

  EX_DEVICE int stages() const { return stages_; }

  // Into the stage that was popped last.
  EX_DEVICE void push(const GemvParams& p, WeightCursor<F>& cursor) {
    cursor.read(
        p.projection.scaling,
        [&](int part, int row, const void* from, bool valid) {
          // Unpacking leaves packed weights no time to gain from longer fetches.
          !F::kPacked&& p.line_pairs ? ptx::copy_async<true>(run(part, row), from, valid)
                                     : ptx::copy_async(run(part, row), from, valid);
        },
        [&](int part, const void* from, bool valid) { ptx::copy_words_async<kScaleBytes>(scales(part), from, valid); },
        [&](int part, const void* from, bool valid) { ptx::copy_words_async<4>(zeros(part), from, valid); });
    push_nothing();
  }

  EX_DEVICE void push_nothing() {
    ptx::commit_copies();
    stage_ = stage_ + 1 == stages_ ? 0 : stage_ + 1;
  }

  EX_DEVICE StepWeights<F> pop() const {
    stages_ == 2 ? ptx::wait_for_copies<1>() : stages_ == 3 ? ptx::wait_for_copies<2>() : ptx::wait_for_copies<3>();
    StepWeights<F> step;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
#pragma unroll
      for (int row = 0; row < 2; ++row) step.runs[part][row] = ptx::load_shared(run(part, row));
      if constexpr (F::kScaleBytes == 4) {
        const uint2 both = ptx::load_shared_half_chunk(scales(part));
        step.scales[part][0] = both.x, step.scales[part][1] = both.y;
      } else if constexpr (F::kPacked) {
        step.scales[part][0] = ptx::load_shared_word(scales(part));
      }
      step.zeros[part] = F::kHasZeros ? ptx::load_shared_word(zeros(part)) : 0;
    }
    return step;
  }

 private:
  static constexpr int kParts = gemv_parts(F::kFormat);
  static constexpr int kScaleBytes = gemv_scale_bytes(F::kFormat), kStageBytes = gemv_stage_bytes(F::kFormat);

  EX_DEVICE uint32_t field(int offset, int bytes) const {
    return memory_ + stage_ * kStageBytes + 32 * offset + lane_index() * bytes;
  }
  EX_DEVICE uint32_t run(int part, int row) const { return field(16 * (2 * part + row), 16); }
  EX_DEVICE uint32_t scales(int part) const { return field(32 * kParts + kScaleBytes * part, kScaleBytes); }
  EX_DEVICE uint32_t zeros(int part) const { return field((32 + kScaleBytes) * kParts + 4 * part, 4); }

  uint32_t memory_;
  int stages_, stage_ = 0;
};

}  // namespace ex

// How one step's weights reach a lane of the GEMV: two runs from each of two neighbouring rows, with their scales.
#pragma once

#include "formats/policy.cuh"
#include "gemm/gemv/gemv.h"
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
  static constexpr int kScaleWords = F::kScaleBytes == 4 ? 2 : 1;

  uint4 runs[2][2];                 // by half of the step, and row
  uint32_t scales[2][kScaleWords];  // single bytes come as the aligned word that holds both rows'
  uint32_t zeros[2];

  // `place` is the first row's, modulo 4.
  template <typename T>
  EX_DEVICE auto unpacker(int half, int row, int place) const {
    const auto byte_of = [&](uint32_t word) { return __byte_perm(word, 0, 0x4440 + place + row); };
    const uint32_t scale = F::kScaleBytes == 1   ? byte_of(scales[half][0])
                           : F::kScaleBytes == 2 ? scales[half][0] >> 16 * row
                                                 : scales[half][row % kScaleWords];
    return typename F::template Unpacker<T>(scale, byte_of(zeros[half]));
  }
};

// Where a lane's next step lies. Its second run is four runs behind its first.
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

  // Calls run(half, row, address, valid), scales(half, address, valid) and zeros(half, address, valid), and moves on.
  template <typename Run, typename Scales, typename Zeros>
  EX_DEVICE void read(const Scaling& scaling, Run run, Scales scales, Zeros zeros) {
    const auto scales_in = [&](int k) { return (k >> F::group_shift(scaling)) * static_cast<unsigned>(scaling.pitch); };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool valid = k_left_ > half * kStepK / 2;
      run(half, 0, rows_[0] + 32 * half, valid);
      run(half, 1, rows_[1] + 32 * half, valid);
      if constexpr (F::kPacked) {
        const uint64_t index = scale_index_ + scales_in(half * kStepK / 2), word = index & ~uint64_t{3};
        scales(half, static_cast<const typename F::ScaleBits*>(scaling.scales) + (F::kScaleBytes == 1 ? word : index),
               valid);
        if (F::kHasZeros && scaling.zeros) zeros(half, scaling.zeros + word, valid);
      }
    }
    rows_[0] += 64, rows_[1] += 64;
    k_left_ -= kStepK;
    scale_index_ += scales_in(kStepK);
  }

 private:
  static constexpr int kStepK = gemv_step_k(F::kFormat);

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
  EX_DEVICE WeightQueue(uint32_t, int) { held_.zeros[0] = held_.zeros[1] = F::kDefaultZero * 0x01010101; }

  static EX_DEVICE int stages() { return 1; }

  EX_DEVICE void push(const Scaling& scaling, WeightCursor<F>& cursor) {
    cursor.read(
        scaling,
        [&](int half, int row, const void* from, bool valid) {
          held_.runs[half][row] = ptx::load_streaming(from, valid);
        },
        [&](int half, const void* from, bool valid) {
          if constexpr (F::kScaleBytes == 4) {
            const uint2 both = valid ? *static_cast<const uint2*>(from) : uint2{};
            held_.scales[half][0] = both.x, held_.scales[half][1] = both.y;
          } else {
            held_.scales[half][0] = valid ? *static_cast<const uint32_t*>(from) : 0;
          }
        },
        [&](int half, const void* from, bool valid) {
          held_.zeros[half] = valid ? *static_cast<const uint32_t*>(from) : 0;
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
    for (int i = 0; F::kHasZeros && i < 2 * stages; ++i) {
      ptx::store_shared(zeros(i % 2) + i / 2 * kStageBytes, F::kDefaultZero * 0x01010101);
    }
  }

  EX_DEVICE int stages() const { return stages_; }

  // Into the stage that was popped last.
  EX_DEVICE void push(const Scaling& scaling, WeightCursor<F>& cursor) {
    cursor.read(
        scaling, [&](int half, int row, const void* from, bool valid) { ptx::copy_async(run(half, row), from, valid); },
        [&](int half, const void* from, bool valid) { ptx::copy_words_async<kScaleBytes>(scales(half), from, valid); },
        [&](int half, const void* from, bool valid) { ptx::copy_words_async<4>(zeros(half), from, valid); });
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
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int row = 0; row < 2; ++row) step.runs[half][row] = ptx::load_shared(run(half, row));
      if constexpr (F::kScaleBytes == 4) {
        const uint2 both = ptx::load_shared_half_chunk(scales(half));
        step.scales[half][0] = both.x, step.scales[half][1] = both.y;
      } else if constexpr (F::kPacked) {
        step.scales[half][0] = ptx::load_shared_word(scales(half));
      }
      step.zeros[half] = F::kHasZeros ? ptx::load_shared_word(zeros(half)) : 0;
    }
    return step;
  }

 private:
  static constexpr int kScaleBytes = gemv_scale_bytes(F::kFormat), kStageBytes = gemv_stage_bytes(F::kFormat);

  EX_DEVICE uint32_t field(int offset, int bytes) const {
    return memory_ + stage_ * kStageBytes + 32 * offset + lane_index() * bytes;
  }
  EX_DEVICE uint32_t run(int half, int row) const { return field(16 * (2 * half + row), 16); }
  EX_DEVICE uint32_t scales(int half) const { return field(64 + kScaleBytes * half, kScaleBytes); }
  EX_DEVICE uint32_t zeros(int half) const { return field(64 + 2 * kScaleBytes + 4 * half, 4); }

  uint32_t memory_;
  int stages_, stage_ = 0;
};

}  // namespace ex

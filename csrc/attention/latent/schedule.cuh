// Lays the sequences end to end by their real lengths, each followed by a gap of kSequenceCost, and gives every part
// an equal stretch of that line. So neither uneven lengths nor a loose bound on them leave an SM idle.
#pragma once

#include "attention/latent/plan.h"
#include "core/lanes.cuh"

namespace ex::latent {

// Some keys of one sequence.
struct alignas(16) Work {
  int sequence;  // -1 after the block's last work
  int key_begin, key_end;
  int slot;  // of its partial result, or -1 if these are all the keys
};

// Lives in shared memory, to spare the main loop's registers.
class Schedule {
 public:
  // By one warp.
  EX_DEVICE void begin(const Params& params, const Plan& plan) {
    const auto units = [&](int sequence) { return units_of(length_of(params, sequence), plan); };
    const int part = blockIdx.y, each = ceil_div(params.sequences, kWarpSize);
    const int first = min(lane_index() * each, params.sequences), end = min(first + each, params.sequences);
    int own = 0;
    for (int sequence = first; sequence < end; ++sequence) own += units(sequence) + kSequenceCost;
    const int through = warp_inclusive_sum(own);
    const int total = __shfl_sync(kAllLanes, through, kWarpSize - 1) - kSequenceCost;
    const int share = plan.parts.quotient(total + plan.parts.value - 1);
    // The lane whose sequences hold the start of the stretch, or the last if none does.
    int offset = part * share - (through - own);
    if (offset >= 0 && (offset < own || lane_index() == kWarpSize - 1)) {
      int sequence = first, own_units = 0;
      for (; sequence < end && offset >= (own_units = units(sequence)); ++sequence) offset -= own_units + kSequenceCost;
      sequence_ = sequence;
      done_ = max(offset, 0);
      left_ = share + min(offset, 0);  // less what is left of a gap
      const int before = (offset + share - 1) / share, after = (own_units - offset - 1) / share;
      const Split split{sequence, part - before, before + 1 + after};
      if (blockIdx.x == 0) plan.splits[part] = offset > 0 && sequence < end ? split : Split{};
    }
    __syncwarp();
  }

  // By lane 0 of that warp.
  EX_DEVICE Work next(const Params& params, const Plan& plan) {
    if (left_ <= 0 || sequence_ == params.sequences) return {-1};
    const int sequence = sequence_++, length = length_of(params, sequence), units = units_of(length, plan);
    const int from = done_, to = min(from + left_, units);
    left_ -= units + kSequenceCost - from;
    done_ = 0;
    return {sequence, from << plan.unit_shift, to == units ? length : to << plan.unit_shift,
            to - from == units ? -1 : slot_of(blockIdx.y, from == 0)};
  }

 private:
  static EX_DEVICE int length_of(const Params& params, int sequence) {
    return params.lengths.clamped(sequence, 0, params.max_keys);
  }

  // An empty sequence has one, so that some block writes its zeros.
  static EX_DEVICE int units_of(int length, const Plan& plan) { return (max(length - 1, 0) >> plan.unit_shift) + 1; }

  int left_;             // units in the rest of the stretch
  int sequence_, done_;  // where the rest begins
};

}  // namespace ex::latent

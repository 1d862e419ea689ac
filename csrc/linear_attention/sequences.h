// A batch of packed sequences, each with a slot in a pool of states.
#pragma once

#include "core/types.h"

namespace ex::linear_attention {

constexpr int kMaxSequences = 65535;  // a grid's z index runs over them

struct Sequences {
  IndexView offsets;  // cu_seqlens
  IndexView state_ids;
  int count = 0;
  int tokens = 0;
  int slots = 0;
};

}  // namespace ex::linear_attention

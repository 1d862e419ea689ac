// A position in a ring of stages in shared memory, which a producer fills and consumers read in turn. Hopper only.
//
// Each stage has two barriers. The producer waits on `empty` and arrives, with its bytes, on `full`; a consumer waits
// on `full` and releases the stage by arriving on `empty`.
#pragma once

#include "ptx/sm90.cuh"

namespace ex {

// Layout gives stages() and cluster(), and buffer(stage), full(stage) and empty(stage) as shared addresses.
template <typename Layout>
struct StageRing : Layout {
  int stage = 0;
  uint32_t phase = 0;

  // By one thread, before ptx::fence_mbarrier_init.
  EX_DEVICE void init(int writers, int readers) const {
    for (int i = 0; i < this->stages(); ++i) {
      ptx::mbarrier_init(this->full(i), writers);
      ptx::mbarrier_init(this->empty(i), readers * this->cluster());
    }
  }

  EX_DEVICE uint32_t address() const { return this->buffer(stage); }
  EX_DEVICE uint32_t full_barrier() const { return this->full(stage); }
  EX_DEVICE void wait_until_full() const { ptx::mbarrier_wait(this->full(stage), phase); }
  EX_DEVICE void wait_until_empty() const { ptx::mbarrier_wait(this->empty(stage), phase ^ 1); }

  // By each reading warp. In a cluster of two, both producers wait for it.
  EX_DEVICE void release(int which) const {
    if (this->cluster() == 1) {
      if (lane_index() == 0) ptx::mbarrier_arrive(this->empty(which));
    } else if (lane_index() < 2) {
      ptx::mbarrier_arrive_in(this->empty(which), lane_index());
    }
  }
  EX_DEVICE void release() const { release(stage); }

  // By each reading thread, for a stage that the threads read themselves and not through wgmma. Not in a cluster.
  EX_DEVICE void release_own() const { ptx::mbarrier_arrive(this->empty(stage)); }

  EX_DEVICE void advance() {
    if (++stage < this->stages()) return;
    stage = 0;
    phase ^= 1;
  }

  EX_DEVICE void skip(uint32_t steps) {
    const uint32_t position = stage + steps;
    phase ^= position / this->stages() % 2;
    stage = position % this->stages();
  }

  // The position that many stages further on.
  EX_DEVICE StageRing operator[](uint32_t steps) const {
    StageRing later = *this;
    later.skip(steps);
    return later;
  }
};

}  // namespace ex

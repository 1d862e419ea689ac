// How a warp of a sort finds the slots that share an expert.
#pragma once

#include "core/lanes.cuh"

namespace ex {

// The lanes with this lane's expert. A vote for each bit, because match.any takes a turn for each distinct value.
EX_DEVICE unsigned lanes_with(int expert, int experts) {
  unsigned peers = lanes_where(expert >= 0);
  for (int bit = 1; bit < experts; bit *= 2) {
    const unsigned set = lanes_where(expert & bit);
    peers &= expert & bit ? set : ~set;
  }
  return peers;
}

}  // namespace ex

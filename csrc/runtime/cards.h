// The limits of some real cards, for test builds and for plans that are made without a GPU.
#pragma once

#include "runtime/device.h"

namespace ex {

struct Card {
  const char* name;
  Tier tier;
  int sm_count, block_kb, sm_kb, l2_mb;
};

constexpr Card kCards[] = {
    {"V100", Tier::kSm70, 80, 96, 96, 6},      {"T4", Tier::kSm75, 40, 64, 64, 4},
    {"RTX 3090", Tier::kSm80, 82, 99, 100, 6}, {"A100", Tier::kSm80, 108, 163, 164, 40},
    {"H100", Tier::kSm90, 132, 227, 228, 50},
};

// With the card's tier and limits. Throws if there is none of that name.
Device device_of_card(const std::string& name);

}  // namespace ex

#pragma once

namespace emulator {

// Fills every __shared__ variable with ones, which is NaN as any float and -1 as an index.
void poison_shared_variables();

}  // namespace emulator

// How long a plan takes for a dense product on Hopper, estimated.
#pragma once

#include "gemm/plan.h"

namespace ex {

// In microseconds, for all of the problem's columns, with the weights coming from device memory.
double estimate_dense_time(const GemmProblem& problem, const GemmPlan& plan, const Device& device);

}  // namespace ex

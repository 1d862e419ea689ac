// HIP's half type has CUDA's names already.
#pragma once

#include <hip/hip_fp16.h>
#include <hip/hip_runtime.h>

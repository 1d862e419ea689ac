#pragma once

#include "ptx/arch.cuh"

namespace ex::ptx {

// Within 2^-11 of the result, as if rounded to float16. Volta has no such instruction.
EX_DEVICE float tanh_approx(float x) {
#if !defined(EX_PORTABLE) && __CUDA_ARCH__ >= 750
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return tanhf(x);
#endif
}

}  // namespace ex::ptx

// Which tier a compiler pass is for, and the instructions that order kernels and warps.
#pragma once

#include "core/lanes.cuh"

// 0 in nvcc's host pass.
#ifdef EX_PORTABLE
#define EX_TIER 60
#elif !defined(__CUDA_ARCH__)
#define EX_TIER 0
#elif defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define EX_TIER 90
#elif __CUDA_ARCH__ >= 800
#define EX_TIER 80
#elif __CUDA_ARCH__ >= 750
#define EX_TIER 75
#else
#define EX_TIER 70
#endif

namespace ex {

// Whether this pass compiles the body of a kernel written for `tier`. Hopper also runs the sm80 kernels.
EX_HOST_DEVICE constexpr bool builds_tier(int tier) { return EX_TIER == tier || (tier == 80 && EX_TIER == 90); }

namespace ptx {

// Returns once the kernel ahead in the stream has ended and its writes can be seen.
EX_DEVICE void wait_for_inputs() {
#if !defined(EX_PORTABLE) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start, up to its own wait, once every block has called this or ended.
EX_DEVICE void release_dependents() {
#if !defined(EX_PORTABLE) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// The first call of most kernels.
EX_DEVICE void begin_kernel() {
  wait_for_inputs();
  release_dependents();
}

#ifdef EX_PORTABLE
EX_DEVICE unsigned fresh_thread_index() { return threadIdx.x; }
EX_DEVICE void prefetch_l2(const void*) {}
EX_DEVICE float exp2_approx(float x) { return exp2f(x); }
EX_DEVICE float reciprocal_approx(float x) { return __fdividef(1.0f, x); }
#else
// threadIdx.x, read anew. What a loop works out from it is then not hoisted, and takes no registers between its uses.
EX_DEVICE unsigned fresh_thread_index() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

EX_DEVICE void prefetch_l2(const void* source) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(source)));
}

// Named barriers; 0 is the one of __syncthreads.
EX_DEVICE void barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

EX_DEVICE void barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

EX_DEVICE float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

EX_DEVICE float reciprocal_approx(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#endif

}  // namespace ptx
}  // namespace ex

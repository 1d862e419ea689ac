// What differs between the builds of the kernels.
//
// EX_PORTABLE is defined for all of the portable tier. Its device code is plain CUDA C++: no PTX, no votes, no
// __syncwarp, and hardware warps of any multiple of 32 lanes. Its host code keeps to the API of CUDA 10.2.
#pragma once

#include <cuda_runtime_api.h>

#if defined(__CUDACC__) || defined(__HIP__)
#define EX_HOST_DEVICE __host__ __device__ __forceinline__
#define EX_DEVICE __device__ __forceinline__
#else
#define EX_HOST_DEVICE inline
#endif

#ifdef EX_PORTABLE
#define EX_GRID_CONSTANT
#else
#define EX_GRID_CONSTANT __grid_constant__
#endif

// The launch's dynamic shared memory, and a kernel as cudaLaunchKernel takes it. The tests' emulator has its own.
#ifndef EX_EMULATED
#define EX_DYNAMIC_SHARED(Type, name) extern __shared__ Type name[]
#define EX_KERNEL_HANDLE(kernel) reinterpret_cast<const void*>(kernel)
#endif

// The part of CUDA that the portable tier may use, for g++. Votes, __syncwarp and PTX are missing on purpose.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>
#include <functional>
#include <type_traits>
#include <utility>

#define EX_EMULATED
#define __CUDACC__
#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// Blocks run in turn, so they can share one copy. shared_memory.cpp finds these variables by their tag.
#define __shared__ static __attribute__((abi_tag("block_shared")))
#define EX_DYNAMIC_SHARED(Type, name) Type* const name = static_cast<Type*>(::emulator::dynamic_shared)
#define EX_KERNEL_HANDLE(kernel) kernel

#define EMULATOR_VECTORS(name, Type)                               \
  struct alignas(2 * sizeof(Type)) name##2 { Type x, y; };         \
  struct alignas(4 * sizeof(Type)) name##4 { Type x, y, z, w; };   \
  inline name##2 make_##name##2(Type x, Type y) { return {x, y}; } \
  inline name##4 make_##name##4(Type x, Type y, Type z, Type w) { return {x, y, z, w}; }
EMULATOR_VECTORS(int, int)
EMULATOR_VECTORS(uint, unsigned)
EMULATOR_VECTORS(float, float)
#undef EMULATOR_VECTORS

struct dim3 {
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};

using cudaStream_t = struct CUstream_st*;
using cudaError_t = const char*;  // null, or what went wrong
struct cudaFuncAttributes;

// Those of the thread that runs.
extern dim3 threadIdx, blockIdx, blockDim, gridDim;
extern int warpSize;

void __syncthreads();

namespace emulator {

extern void* dynamic_shared;

cudaError_t run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& thread);

// This thread's place in its aligned group of `width` lanes.
int lane_in(int width);

// Waits for the group, and returns what its lane `source` offers.
uint32_t exchange(uint32_t offer, int source, int width);

template <typename To, typename From>
To same_bits(From from) {
  return __builtin_bit_cast(To, from);
}

template <typename T>
T shuffle(T x, int source, int width) {
  return same_bits<T>(exchange(same_bits<uint32_t>(x), source, width));
}

template <typename... Params, size_t... kIndex>
void call(void (*kernel)(Params...), void** arguments, std::index_sequence<kIndex...>) {
  kernel(*static_cast<Params*>(arguments[kIndex])...);
}

}  // namespace emulator

template <typename... Params>
cudaError_t cudaLaunchKernel(void (*kernel)(Params...), dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                             cudaStream_t) {
  return emulator::run_grid(grid, block, shared_bytes,
                            [=] { emulator::call(kernel, arguments, std::index_sequence_for<Params...>()); });
}

template <typename T>
T __shfl_sync(unsigned, T x, int lane, int width = warpSize) {
  return emulator::shuffle(x, lane & (width - 1), width);
}

template <typename T>
T __shfl_xor_sync(unsigned, T x, int distance, int width = warpSize) {
  return emulator::shuffle(x, emulator::lane_in(width) ^ distance, width);
}

template <typename T>
T __shfl_up_sync(unsigned, T x, int distance, int width = warpSize) {
  const int lane = emulator::lane_in(width);
  return emulator::shuffle(x, lane < distance ? lane : lane - distance, width);
}

// A thread runs alone until it waits, so plain updates are atomic. There are none for floats, whose sums would not
// repeat.
template <typename T, typename Value, typename = std::enable_if_t<std::is_integral_v<T>>>
T atomicAdd(T* target, Value value) {
  return std::exchange(*target, *target + value);
}

inline int atomicMax(int* target, int value) { return std::exchange(*target, *target < value ? value : *target); }

template <typename A, typename B>
std::common_type_t<A, B> min(A a, B b) {
  return b < a ? b : a;
}

template <typename A, typename B>
std::common_type_t<A, B> max(A a, B b) {
  return a < b ? b : a;
}

template <typename T>
T __ldg(const T* source) {
  return *source;
}

inline unsigned __float_as_uint(float x) { return emulator::same_bits<unsigned>(x); }
inline int __float_as_int(float x) { return emulator::same_bits<int>(x); }
inline float __uint_as_float(unsigned x) { return emulator::same_bits<float>(x); }
inline float __int_as_float(int x) { return emulator::same_bits<float>(x); }
inline int __float2int_rz(float x) { return static_cast<int>(x); }
inline float __fdividef(float x, float y) { return x / y; }
inline float __fmul_rn(float x, float y) { return x * y; }
inline float __fadd_rn(float x, float y) { return x + y; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
#define __logf logf  // glibc has taken both names
#define __expf expf
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline unsigned __umulhi(unsigned x, unsigned y) { return uint64_t{x} * y >> 32; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

// Loads, stores and asynchronous copies. Shared memory is named by its 32-bit address.
#pragma once

#include "ptx/arch.cuh"

namespace ex::ptx {

EX_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

EX_DEVICE uint4 load_shared(uint32_t address) {
  uint4 v;
  asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

// Or `v`, without a read, if not `valid`.
EX_DEVICE uint4 load_shared(uint32_t address, bool valid, uint4 v) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];}"
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
               : "r"(address), "r"(static_cast<int>(valid))
               : "memory");
  return v;
}

EX_DEVICE uint2 load_shared_half_chunk(uint32_t address) {
  uint2 v;
  asm volatile("ld.shared.v2.b32 {%0,%1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(address) : "memory");
  return v;
}

EX_DEVICE uint32_t load_shared_word(uint32_t address) {
  uint32_t word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

EX_DEVICE void store_shared(uint32_t address, uint4 v) {
  asm volatile("st.shared.v4.b32 [%0], {%1,%2,%3,%4};" ::"r"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
               : "memory");
}

EX_DEVICE void store_shared(uint32_t address, uint32_t word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

// For where the compiler would split a uint4 store into four.
EX_DEVICE void store_global(void* target, uint4 v, bool valid) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%0], {%1,%2,%3,%4};}" ::"l"(
                   __cvta_generic_to_global(target)),
               "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(static_cast<int>(valid))
               : "memory");
}

// sm80 and later: the lines that a load brings with this hint are the first to leave L2.
EX_DEVICE uint64_t evict_first_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// Not ld.global.nc: under dependent launch the data may be written while this kernel already runs.
// A miss fetches its whole line. Fetching two (L2::256B) costs an H200 4% of its bandwidth, and gains an H100 little.
#if __CUDA_ARCH__ >= 750
#define EX_STREAMING ".L1::no_allocate.L2::128B"
#else
#define EX_STREAMING ".L1::no_allocate"
#endif
#define EX_LOAD_IF(HINTS)                                                     \
  asm volatile(                                                               \
      "{.reg .pred p; setp.ne.b32 p, %5, 0;\n"                                \
      "@p ld.global" HINTS ".v4.b32 {%0,%1,%2,%3}, [%4];}"                    \
      : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)                            \
      : "l"(__cvta_generic_to_global(source)), "r"(static_cast<int>(valid))); \
  return v

// 16 bytes that this SM reads once; or `v`, without a read, if not `valid`.
EX_DEVICE uint4 load_streaming(const void* source, bool valid = true, uint4 v = {}) { EX_LOAD_IF(EX_STREAMING); }

// The same for bytes that no other SM reads either. On Hopper they then leave L2 to the code and the activations.
EX_DEVICE uint4 load_once(const void* source, bool valid) {
#if EX_TIER == 90
  uint4 v{};
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %5, 0;\n"
      "@p ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.b32 {%0,%1,%2,%3}, [%4], %6;}"
      : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
      : "l"(__cvta_generic_to_global(source)), "r"(static_cast<int>(valid)), "l"(evict_first_policy()));
  return v;
#else
  return load_streaming(source, valid);
#endif
}

// The same for bytes that are worth keeping in L1.
EX_DEVICE uint4 load_cached(const void* source, bool valid = true, uint4 v = {}) { EX_LOAD_IF(""); }

// load_streaming for 8 bytes.
EX_DEVICE uint2 load_streaming_half_chunk(const void* source, bool valid) {
  uint2 v{};
  asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global" EX_STREAMING ".v2.b32 {%0,%1}, [%2];}"
               : "+r"(v.x), "+r"(v.y)
               : "l"(__cvta_generic_to_global(source)), "r"(static_cast<int>(valid)));
  return v;
}

#undef EX_LOAD_IF
#undef EX_STREAMING

// And for 2, 4 or 8 bytes, in the low end of `v`.
template <int kBytes>
EX_DEVICE uint2 load_few(const void* source, bool valid, uint2 v) {
  const auto address = __cvta_generic_to_global(source);
  if constexpr (kBytes == 2) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.u16 %0, [%1];}"
                 : "+r"(v.x)
                 : "l"(address), "r"(static_cast<int>(valid)));
  } else if constexpr (kBytes == 4) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.b32 %0, [%1];}"
                 : "+r"(v.x)
                 : "l"(address), "r"(static_cast<int>(valid)));
  } else {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.v2.b32 {%0,%1}, [%2];}"
                 : "+r"(v.x), "+r"(v.y)
                 : "l"(address), "r"(static_cast<int>(valid)));
  }
  return v;
}

// Returns the old count. ptxas would aggregate an atomicAdd over the warp, which waits for the result at once.
EX_DEVICE int count_up(int* counter) { return atomicInc(reinterpret_cast<unsigned*>(counter), INT32_MAX); }

// sm80 and later: 16 bytes from global to shared memory, or zeros, without a read, if not `valid`.
EX_DEVICE void copy_async(uint32_t address, const void* source, bool valid = true) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address),
               "l"(__cvta_generic_to_global(source)), "r"(valid ? 16 : 0)
               : "memory");
}

// The same for 4 or 8 bytes.
template <int kBytes>
EX_DEVICE void copy_words_async(uint32_t address, const void* source, bool valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(address), "l"(__cvta_generic_to_global(source)),
               "n"(kBytes), "r"(valid ? kBytes : 0)
               : "memory");
}

EX_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's committed groups are in flight.
template <int kPending>
EX_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

EX_DEVICE void wait_for_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// sm75 and later: four 8x8 matrices; lanes 8i to 8i+7 give the row addresses of matrix i.
template <bool kTransposed>
EX_DEVICE void load_matrices(uint32_t (&r)[4], uint32_t address) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(address)
                 : "memory");
  }
}

// Two of them.
template <bool kTransposed>
EX_DEVICE void load_matrices(uint32_t (&r)[2], uint32_t address) {
  static_assert(!kTransposed);
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0,%1}, [%2];"
               : "=r"(r[0]), "=r"(r[1])
               : "r"(address)
               : "memory");
}

// sm90: the reverse of load_matrices.
template <bool kTransposed>
EX_DEVICE void store_matrices(uint32_t address, const uint32_t (&r)[4]) {
  if constexpr (kTransposed) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(address), "r"(r[0]),
                 "r"(r[1]), "r"(r[2]), "r"(r[3])
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(address), "r"(r[0]), "r"(r[1]),
                 "r"(r[2]), "r"(r[3])
                 : "memory");
  }
}

}  // namespace ex::ptx

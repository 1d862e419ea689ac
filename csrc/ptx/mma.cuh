// Warp-level matrix instructions with fp32 accumulators.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "ptx/arch.cuh"

namespace ex::ptx {

// Volta: each quad pair (lanes 4q to 4q+3 and 4q+16 to 4q+19) computes its own 8x8x4 product.
template <bool kNMajorB>
EX_DEVICE void mma_m8n8k4(float (&d)[8], uint32_t a0, uint32_t a1, uint32_t b0, uint32_t b1) {
#define EX_MMA(LAYOUT)                                                                                 \
  asm("mma.sync.aligned.m8n8k4.row." LAYOUT                                                            \
      ".f32.f16.f16.f32 {%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9}, {%10,%11}, {%0,%1,%2,%3,%4,%5,%6,%7};"     \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]) \
      : "r"(a0), "r"(a1), "r"(b0), "r"(b1))
  if constexpr (kNMajorB) {
    EX_MMA("row");
  } else {
    EX_MMA("col");
  }
#undef EX_MMA
}

// `d` points to four accumulators.
EX_DEVICE void mma_m16n8k8(float* d, uint32_t a0, uint32_t a1, uint32_t b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a0), "r"(a1), "r"(b));
}

template <typename T>
EX_DEVICE void mma_m16n8k16(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define EX_MMA(TYPES)                                                                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32" TYPES ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, __half>) {
    EX_MMA(".f16.f16");
  } else {
    EX_MMA(".bf16.bf16");
  }
#undef EX_MMA
}

}  // namespace ex::ptx

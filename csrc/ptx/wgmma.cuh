// Hopper's warpgroup matrix instruction, 64 x N x 16 with fp32 accumulators, for each multiple of 8 up to 256 as N.
//
// Warp w of the group holds rows 16w to 16w+15. Accumulator i of a lane is at row lane/4 + 8*(i/2%2) and column
// 8*(i/4) + 2*(lane%4) + i%2: each run of 8 accumulators is laid out like the 16x16 step of tile/mma.cuh.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "ptx/arch.cuh"

namespace ex::ptx {

// Describes a tile of 128-byte rows under the 128-byte swizzle, which starts on a 1024-byte boundary. `address` may
// point into it. With k along the rows, a step of 16 adds 32 bytes. With k across them (a transposed operand) it adds
// 16 rows, and `panel_bytes` is the distance from one panel of 64 columns to the next.
EX_DEVICE uint64_t wgmma_descriptor(uint32_t address, uint32_t panel_bytes = 16) {
  constexpr uint32_t kEightRows = 1024, kSwizzle128 = 1;
  const uint32_t low = (address & 0x3ffff) >> 4 | (panel_bytes >> 4) << 16;
  return static_cast<uint64_t>(kEightRows >> 4 | kSwizzle128 << 30) << 32 | low;
}

// Describes one 64 x 16 operand without a swizzle, stored as [2][64][8]: k / 8, the row, and k % 8.
EX_DEVICE uint64_t wgmma_block_descriptor(uint32_t address) {
  constexpr uint32_t kEightRows = 128, kEightColumns = 1024;
  return static_cast<uint64_t>(kEightRows >> 4) << 32 | (kEightColumns >> 4) << 16 | (address & 0x3ffff) >> 4;
}

// Before the first wgmma that uses registers which ordinary instructions have touched.
EX_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

EX_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
EX_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Stops the compiler from moving uses of the accumulators across a wait.
template <int kCount>
EX_DEVICE void pin_accumulators(float* acc) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(acc[i])::"memory");
}

// d = a * b, plus d if `accumulate`; `d` points to N/2 accumulators.
template <int N>
struct Wgmma;

// Inline assembly wants each operand spelled out, so macros list the accumulators and number the operands behind them.
// clang-format off
#define EX_ACC_8(FIRST, NEXT) FIRST(0) NEXT(1) NEXT(2) NEXT(3)
#define EX_ACC_16(FIRST, NEXT) EX_ACC_8(FIRST, NEXT) NEXT(4) NEXT(5) NEXT(6) NEXT(7)
#define EX_ACC_24(FIRST, NEXT) EX_ACC_16(FIRST, NEXT) NEXT(8) NEXT(9) NEXT(10) NEXT(11)
#define EX_ACC_32(FIRST, NEXT) EX_ACC_24(FIRST, NEXT) NEXT(12) NEXT(13) NEXT(14) NEXT(15)
#define EX_ACC_40(FIRST, NEXT) EX_ACC_32(FIRST, NEXT) NEXT(16) NEXT(17) NEXT(18) NEXT(19)
#define EX_ACC_48(FIRST, NEXT) EX_ACC_40(FIRST, NEXT) NEXT(20) NEXT(21) NEXT(22) NEXT(23)
#define EX_ACC_56(FIRST, NEXT) EX_ACC_48(FIRST, NEXT) NEXT(24) NEXT(25) NEXT(26) NEXT(27)
#define EX_ACC_64(FIRST, NEXT) EX_ACC_56(FIRST, NEXT) NEXT(28) NEXT(29) NEXT(30) NEXT(31)
#define EX_ACC_72(FIRST, NEXT) EX_ACC_64(FIRST, NEXT) NEXT(32) NEXT(33) NEXT(34) NEXT(35)
#define EX_ACC_80(FIRST, NEXT) EX_ACC_72(FIRST, NEXT) NEXT(36) NEXT(37) NEXT(38) NEXT(39)
#define EX_ACC_88(FIRST, NEXT) EX_ACC_80(FIRST, NEXT) NEXT(40) NEXT(41) NEXT(42) NEXT(43)
#define EX_ACC_96(FIRST, NEXT) EX_ACC_88(FIRST, NEXT) NEXT(44) NEXT(45) NEXT(46) NEXT(47)
#define EX_ACC_104(FIRST, NEXT) EX_ACC_96(FIRST, NEXT) NEXT(48) NEXT(49) NEXT(50) NEXT(51)
#define EX_ACC_112(FIRST, NEXT) EX_ACC_104(FIRST, NEXT) NEXT(52) NEXT(53) NEXT(54) NEXT(55)
#define EX_ACC_120(FIRST, NEXT) EX_ACC_112(FIRST, NEXT) NEXT(56) NEXT(57) NEXT(58) NEXT(59)
#define EX_ACC_128(FIRST, NEXT) EX_ACC_120(FIRST, NEXT) NEXT(60) NEXT(61) NEXT(62) NEXT(63)
#define EX_ACC_136(FIRST, NEXT) EX_ACC_128(FIRST, NEXT) NEXT(64) NEXT(65) NEXT(66) NEXT(67)
#define EX_ACC_144(FIRST, NEXT) EX_ACC_136(FIRST, NEXT) NEXT(68) NEXT(69) NEXT(70) NEXT(71)
#define EX_ACC_152(FIRST, NEXT) EX_ACC_144(FIRST, NEXT) NEXT(72) NEXT(73) NEXT(74) NEXT(75)
#define EX_ACC_160(FIRST, NEXT) EX_ACC_152(FIRST, NEXT) NEXT(76) NEXT(77) NEXT(78) NEXT(79)
#define EX_ACC_168(FIRST, NEXT) EX_ACC_160(FIRST, NEXT) NEXT(80) NEXT(81) NEXT(82) NEXT(83)
#define EX_ACC_176(FIRST, NEXT) EX_ACC_168(FIRST, NEXT) NEXT(84) NEXT(85) NEXT(86) NEXT(87)
#define EX_ACC_184(FIRST, NEXT) EX_ACC_176(FIRST, NEXT) NEXT(88) NEXT(89) NEXT(90) NEXT(91)
#define EX_ACC_192(FIRST, NEXT) EX_ACC_184(FIRST, NEXT) NEXT(92) NEXT(93) NEXT(94) NEXT(95)
#define EX_ACC_200(FIRST, NEXT) EX_ACC_192(FIRST, NEXT) NEXT(96) NEXT(97) NEXT(98) NEXT(99)
#define EX_ACC_208(FIRST, NEXT) EX_ACC_200(FIRST, NEXT) NEXT(100) NEXT(101) NEXT(102) NEXT(103)
#define EX_ACC_216(FIRST, NEXT) EX_ACC_208(FIRST, NEXT) NEXT(104) NEXT(105) NEXT(106) NEXT(107)
#define EX_ACC_224(FIRST, NEXT) EX_ACC_216(FIRST, NEXT) NEXT(108) NEXT(109) NEXT(110) NEXT(111)
#define EX_ACC_232(FIRST, NEXT) EX_ACC_224(FIRST, NEXT) NEXT(112) NEXT(113) NEXT(114) NEXT(115)
#define EX_ACC_240(FIRST, NEXT) EX_ACC_232(FIRST, NEXT) NEXT(116) NEXT(117) NEXT(118) NEXT(119)
#define EX_ACC_248(FIRST, NEXT) EX_ACC_240(FIRST, NEXT) NEXT(120) NEXT(121) NEXT(122) NEXT(123)
#define EX_ACC_256(FIRST, NEXT) EX_ACC_248(FIRST, NEXT) NEXT(124) NEXT(125) NEXT(126) NEXT(127)
#define EX_FIRST_NAME(i) "%" #i
#define EX_NEXT_NAME(i) ",%" #i
#define EX_FIRST_ACC(i) "+f"(d[i])
#define EX_NEXT_ACC(i) , "+f"(d[i])

#define EX_ISSUE(N, TYPES, ACCUMULATE, OPERANDS, ...)                                             \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %" #ACCUMULATE ", 0;\n"                             \
               "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32" TYPES                             \
               " {" EX_ACC_##N(EX_FIRST_NAME, EX_NEXT_NAME) "}, " OPERANDS ";}"                  \
               : EX_ACC_##N(EX_FIRST_ACC, EX_NEXT_ACC) : "r"(static_cast<int>(accumulate)), __VA_ARGS__)

#define EX_ISSUE_FOR_TYPE(N, ...)                                                                 \
  if constexpr (std::is_same_v<T, __half>) EX_ISSUE(N, ".f16.f16", __VA_ARGS__);                  \
  else EX_ISSUE(N, ".bf16.bf16", __VA_ARGS__)

#define EX_WGMMA(N, P0, P1, P2, P3, P4, P5, P6)                                                   \
  template <>                                                                                     \
  struct Wgmma<N> {                                                                               \
    template <typename T, bool kTransposedA = false, bool kTransposedB = false>                   \
    static EX_DEVICE void from_shared(float* d, uint64_t a, uint64_t b, bool accumulate) {        \
      EX_ISSUE_FOR_TYPE(N, P0, "%" #P1 ", %" #P2 ", p, 1, 1, %" #P3 ", %" #P4,                    \
                        "l"(a), "l"(b), "n"(int{kTransposedA}), "n"(int{kTransposedB}));          \
    }                                                                                             \
    template <typename T, bool kTransposedB = false>                                              \
    static EX_DEVICE void from_registers(float* d, const uint32_t (&a)[4], uint64_t b, bool accumulate) { \
      EX_ISSUE_FOR_TYPE(N, P0, "{%" #P1 ",%" #P2 ",%" #P3 ",%" #P4 "}, %" #P5 ", p, 1, 1, %" #P6, \
                        "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kTransposedB})); \
    }                                                                                             \
  };

EX_WGMMA(8, 4, 5, 6, 7, 8, 9, 10)
EX_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
EX_WGMMA(24, 12, 13, 14, 15, 16, 17, 18)
EX_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
EX_WGMMA(40, 20, 21, 22, 23, 24, 25, 26)
EX_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
EX_WGMMA(56, 28, 29, 30, 31, 32, 33, 34)
EX_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
EX_WGMMA(72, 36, 37, 38, 39, 40, 41, 42)
EX_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
EX_WGMMA(88, 44, 45, 46, 47, 48, 49, 50)
EX_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
EX_WGMMA(104, 52, 53, 54, 55, 56, 57, 58)
EX_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
EX_WGMMA(120, 60, 61, 62, 63, 64, 65, 66)
EX_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
EX_WGMMA(136, 68, 69, 70, 71, 72, 73, 74)
EX_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
EX_WGMMA(152, 76, 77, 78, 79, 80, 81, 82)
EX_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
EX_WGMMA(168, 84, 85, 86, 87, 88, 89, 90)
EX_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
EX_WGMMA(184, 92, 93, 94, 95, 96, 97, 98)
EX_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
EX_WGMMA(200, 100, 101, 102, 103, 104, 105, 106)
EX_WGMMA(208, 104, 105, 106, 107, 108, 109, 110)
EX_WGMMA(216, 108, 109, 110, 111, 112, 113, 114)
EX_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
EX_WGMMA(232, 116, 117, 118, 119, 120, 121, 122)
EX_WGMMA(240, 120, 121, 122, 123, 124, 125, 126)
EX_WGMMA(248, 124, 125, 126, 127, 128, 129, 130)
EX_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace ex::ptx

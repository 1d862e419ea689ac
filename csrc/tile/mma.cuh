// One warp-level step, acc[16x16] += a[16x16] * b[16x16], for each generation.
//
// In all of them a lane holds 8 accumulators on 2 rows: accumulator i is at row(i / 2 % 2) and column(i), and
// accumulators 2j and 2j+1 are neighbours. So epilogues and softmax are written once. Loads take the block's corner in
// the tile as it is stored:
//   load_a            from [m][k]
//   load_b            from [n][k]  (weights, keys)
//   load_b_n_major  from [k][n]  (values)
#pragma once

#include "core/numeric.cuh"
#include "ptx/mma.cuh"
#include "runtime/launch.cuh"
#include "tile/shared_tile.cuh"

namespace ex {

// Turing, Ampere and later. Lane 4g + c holds rows g and g+8, and columns 2c, 2c+1, 2c+8 and 2c+9.
template <int kTierNumber, typename T>
struct Mma {
  static constexpr int kTier = kTierNumber;
  using Element = T;
  struct A {
    uint32_t r[4];
  };
  struct B {
    uint32_t r[4];  // columns 0 to 7 in r[0] (k below 8) and r[1], columns 8 to 15 in r[2] and r[3]
  };
  using NMajorB = B;

  static EX_DEVICE int row(int which) { return lane_index() / 4 + 8 * which; }
  static EX_DEVICE int column(int i) { return lane_index() % 4 * 2 + i / 4 * 8 + i % 2; }

  // Where a row of results goes in a SharedTile, so that a warp's stores meet in no bank. It is its own inverse.
  static EX_DEVICE int staged_row(int row) { return row; }

  template <typename Tile>
  static EX_DEVICE A load_a(Tile tile, int m, int k) {
    A a;
    ptx::load_matrices<false>(a.r, tile.block_chunk(m, k, lane_index() % 16, lane_index() / 16));
    return a;
  }

  template <typename Tile>
  static EX_DEVICE B load_b(Tile tile, int n, int k) {
    const int lane = lane_index();
    B b;
    ptx::load_matrices<false>(b.r, tile.block_chunk(n, k, lane % 8 + lane / 16 * 8, lane / 8 % 2));
    return b;
  }

  template <typename Tile>
  static EX_DEVICE B load_b_n_major(Tile tile, int k, int n) {
    B b;
    ptx::load_matrices<true>(b.r, tile.block_chunk(k, n, lane_index() % 16, lane_index() / 16));
    return b;
  }

  static EX_DEVICE void step(float (&acc)[8], const A& a, const B& b) {
    if constexpr (kTier == 75) {
      ptx::mma_m16n8k8(acc, a.r[0], a.r[1], b.r[0]);
      ptx::mma_m16n8k8(acc + 4, a.r[0], a.r[1], b.r[2]);
      ptx::mma_m16n8k8(acc, a.r[2], a.r[3], b.r[1]);
      ptx::mma_m16n8k8(acc + 4, a.r[2], a.r[3], b.r[3]);
    } else {
      ptx::mma_m16n8k16<T>(acc, a.r, b.r[0], b.r[1]);
      ptx::mma_m16n8k16<T>(acc + 4, a.r, b.r[2], b.r[3]);
    }
  }

  // Combines a value over the four lanes that share a row.
  template <typename Combine>
  static EX_DEVICE float across_row(float x, Combine combine) {
    x = combine(x, __shfl_xor_sync(kAllLanes, x, 1));
    return combine(x, __shfl_xor_sync(kAllLanes, x, 2));
  }

  static EX_DEVICE A accumulators_to_a(const float (&s)[8]) {
    return {{pack_pair<T>(s[0], s[1]), pack_pair<T>(s[2], s[3]), pack_pair<T>(s[4], s[5]), pack_pair<T>(s[6], s[7])}};
  }
};

// Volta. Write a lane's number as the bits (h, n, m, r1, r0); quad pair (n, m) computes 8 of the rows by 8 of the
// columns. Which 8 is ours to choose, and with these a quarter warp reads rows that differ modulo 8, free of conflicts:
//   a holds all of row (h, m, r1, r0)        b holds all of column (h, n, r1, r0)
//   accumulator (i2, i1, i0) is at row (h, m, i1, r0) and column (i2, n, r1, i0)
template <>
struct Mma<70, __half> {
  static constexpr int kTier = 70;
  using Element = __half;
  struct A {
    uint32_t r[8];
  };
  struct B {
    uint32_t r[8];
  };
  struct NMajorB {
    uint32_t r[8];  // step s in r[2s] and r[2s+1]: k is (s, r1, r0), the columns are (h, n, *, *)
  };

  static EX_DEVICE int row(int which) { return (lane_index() & 5) + lane_index() / 16 * 8 + 2 * which; }
  static EX_DEVICE int column(int i) { return (lane_index() & 2) + (lane_index() & 8) / 2 + i / 4 * 8 + i % 2; }
  static EX_DEVICE int staged_row(int row) { return row ^ (row & 8) / 4; }  // a store has rows r and r + 8

  template <typename Tile>
  static EX_DEVICE A load_a(Tile tile, int m, int k) {
    return load_row<A>(tile, m, k, lane_index() % 8 + lane_index() / 16 * 8);
  }

  template <typename Tile>
  static EX_DEVICE B load_b(Tile tile, int n, int k) {
    return load_row<B>(tile, n, k, lane_index() % 4 + lane_index() / 8 * 4);
  }

  template <typename Tile>
  static EX_DEVICE NMajorB load_b_n_major(Tile tile, int k, int n) {
    const int lane = lane_index();
    NMajorB b;
#pragma unroll
    for (int s = 0; s < 4; ++s) {
      const uint2 v = ptx::load_shared_half_chunk(tile.block_chunk(k, n, s % 2 * 4 + lane % 4, lane / 16) + (lane & 8) +
                                                  s / 2 * 8 * Tile::kRowBytes);
      b.r[2 * s] = v.x;
      b.r[2 * s + 1] = v.y;
    }
    return b;
  }

  template <typename AnyB>
  static EX_DEVICE void step(float (&acc)[8], const A& a, const AnyB& b) {
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      ptx::mma_m8n8k4<std::is_same_v<AnyB, NMajorB>>(acc, a.r[i], a.r[i + 1], b.r[i], b.r[i + 1]);
    }
  }

  template <typename Combine>
  static EX_DEVICE float across_row(float x, Combine combine) {
    x = combine(x, __shfl_xor_sync(kAllLanes, x, 2));
    return combine(x, __shfl_xor_sync(kAllLanes, x, 8));
  }

  // A lane needs all of its row i1 = r1: first from the lane with the other r1, then from the one with the other n.
  static EX_DEVICE A accumulators_to_a(const float (&s)[8]) {
    const bool r1 = lane_index() & 2, n = lane_index() & 8;
    A a;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t upper = pack_pair<__half>(s[4 * half], s[4 * half + 1]);
      const uint32_t lower = pack_pair<__half>(s[4 * half + 2], s[4 * half + 3]);
      const uint32_t received = __shfl_xor_sync(kAllLanes, r1 ? upper : lower, 2);
      const uint32_t own[2] = {r1 ? received : upper, r1 ? lower : received};
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        const uint32_t other = __shfl_xor_sync(kAllLanes, own[pair], 8);
        a.r[4 * half + pair] = n ? other : own[pair];
        a.r[4 * half + 2 + pair] = n ? own[pair] : other;
      }
    }
    return a;
  }

 private:
  template <typename Fragment, typename Tile>
  static EX_DEVICE Fragment load_row(Tile tile, int first_row, int k, int row) {
    const uint4 low = ptx::load_shared(tile.block_chunk(first_row, k, row, 0));
    const uint4 high = ptx::load_shared(tile.block_chunk(first_row, k, row, 1));
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }
};

// Calls body(Mma<tier, T>{}) for this GPU; Hopper gets the sm80 step. A kernel's body goes under
// `if constexpr (builds_tier(Mma::kTier))`, with a trap in the other branch.
template <typename Body>
void dispatch_mma(const Device& device, DType dtype, Body&& body) {
  if (device.tier >= Tier::kSm80) return dispatch_half(dtype, [&](auto zero) { body(Mma<80, decltype(zero)>{}); });
  if (dtype != DType::kFloat16) throw std::logic_error("Volta and Turing multiply only float16");
  if (device.tier == Tier::kSm75) return body(Mma<75, __half>{});
  body(Mma<70, __half>{});
}

}  // namespace ex

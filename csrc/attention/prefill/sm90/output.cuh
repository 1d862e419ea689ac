// How a warp of the Hopper prefill kernel stores its 16 finished rows.
#pragma once

#include "attention/common/work.cuh"
#include "attention/prefill/sm90/shared.cuh"
#include "runtime/tensor_map.h"
#include "tile/mma.cuh"

namespace ex::attention {

// A box is 64 columns of a warp's rows. They must be whole queries of one KV head, or lie within one query.
struct OutputMap {
  CUtensorMap map;
  bool used;
};

inline bool suits_tensor_map(int64_t stride) { return stride > 0 && stride < int64_t{1} << 32; }

inline OutputMap make_output_map(const Params& params, const Device& device) {
  const HeadView& out = params.out;
  const int group = params.group.value, heads = params.kv_heads * group, box_heads = std::min(group, 16);
  if (16 % box_heads || group % box_heads) return {};
  if (!suits_tensor_map(out.token_stride) || !suits_tensor_map(out.head_stride)) return {};
  return {make_tensor_map(device, out.data,
                          {{params.value_size, 1, 64},
                           {heads, out.head_stride / 2, box_heads},
                           {params.total_queries, out.token_stride / 2, 16 / box_heads}}),
          true};
}

// A third of the instructions of store_from_registers, during which the tensor cores have too little to do.
template <typename T, int kBlocks>
EX_DEVICE void store_by_tma(const float (&out)[kBlocks][8], const float (&scales)[2], const Params& params,
                            const OutputMap& output, const Work& work, int first_row, PanelTile<16> staging) {
  const int lane = ptx::fresh_thread_index() % 32;
  ptx::wait_for_box_reads();
  __syncwarp();
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      words[i] = pack_pair<T>(out[block][2 * i] * scales[i % 2], out[block][2 * i + 1] * scales[i % 2]);
    }
    const uint32_t place = staging.chunk(lane % 16, lane / 16) ^ block % 4 * 32;
    ptx::store_matrices<false>(place + block / 4 * staging.kPanelBytes, words);
  }
  ptx::fence_async_proxy();
  __syncwarp();
  const int head = head_of(params, work, first_row), query = query_of(params, work, first_row);
  if (!ptx::elect_lane()) return;
#pragma unroll
  for (int panel = 0; panel < kBlocks / 4; ++panel) {
    ptx::store_box(staging.base + panel * staging.kPanelBytes, output.map, panel * 64, head, query);
  }
  ptx::commit_box_stores();
}

// Of the four lanes that share a row, lane i gets everyone's words[i].
EX_DEVICE void transpose_in_quad(uint32_t (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = lane_index() & distance;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & distance) continue;
      const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? words[low] : words[low + distance], distance);
      words[low] = upper ? received : words[low];
      words[low + distance] = upper ? words[low + distance] : received;
    }
  }
}

template <typename T, int kBlocks>
EX_DEVICE void store_from_registers(const float (&out)[kBlocks][8], const float (&scales)[2], const Params& params,
                                    const Work& work, int first_row) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int column = lane_index() % 4 * 8;
    char* address = row_address(params, params.out, work, first_row + Mma<80, T>::row(r));
#pragma unroll
    for (int block = 0; block < kBlocks; block += 2) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = &out[block + i / 2][i % 2 * 4 + 2 * r];
        words[i] = pack_pair<T>(pair[0] * scales[r], pair[1] * scales[r]);
      }
      transpose_in_quad(words);
      if (address && block * 16 + column < params.value_size) {
        __stwb(reinterpret_cast<uint4*>(address + column * 2 + block * 32), {words[0], words[1], words[2], words[3]});
      }
    }
  }
}

}  // namespace ex::attention

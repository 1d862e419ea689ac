// What a decode block brings into L2 while the kernel ahead ends. A model's weights push it out between two steps, and
// a small grid would wait for each link of the chain: the length, the page table, the keys, the sinks.
#pragma once

#include "attention/common/work.cuh"
#include "core/any_floats.cuh"
#include "ptx/memory.cuh"

namespace ex::attention {

// For paged keys with lengths, in a grid of [piece, KV head, sequence]. A thread takes one of the latest keys. Indices
// may still be unwritten: that costs at most a useless prefetch, and they are read again after the wait.
template <int kElementBytes>
EX_DEVICE void prefetch_latest_keys(const Params& params) {
  const int kv_head = blockIdx.y, sequence = blockIdx.z;
  if (params.scoring.sinks && threadIdx.x < params.group.value) {
    const FloatView& sinks = params.scoring.sinks;
    ptx::prefetch_l2(AnyFloats::address(sinks, (kv_head * params.group.value + threadIdx.x) * sinks.stride));
  }
  const void* length = params.key_lengths.shifted(sequence * params.key_lengths.stride).data;
  const int keys = min(*static_cast<const volatile int*>(length), params.key_capacity);
  const int age = threadIdx.x * gridDim.x + blockIdx.x;
  if (age >= keys || age > params.window_left) return;
  const int key = keys - 1 - age;
  const PageTable& pages = params.pages;
  const volatile uint32_t* entry =
      pages.data + sequence * pages.sequence_stride + pages.page_size.quotient(key) * pages.entry_stride;
  const KeyPlace place{*entry, pages.page_size.remainder(key)};
  const auto prefetch_row = [&](const HeadView& view, int size) {
    const char* row = key_address(params, view, kv_head, place);
#pragma unroll 1
    for (int byte = 0; byte < size * kElementBytes; byte += 128) ptx::prefetch_l2(row + byte);
  };
  prefetch_row(params.key, params.key_size);
  prefetch_row(params.value, params.value_size);
}

}  // namespace ex::attention

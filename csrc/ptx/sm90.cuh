// Hopper's transaction barriers, tensor copies and clusters. Barriers are named by their shared address.
#pragma once

#include <cuda.h>

#include "ptx/memory.cuh"

namespace ex::ptx {

EX_DEVICE void mbarrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Between initialising barriers and the block or cluster barrier that publishes them.
EX_DEVICE void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Orders ordinary accesses to shared memory before those of wgmma and TMA.
EX_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

EX_DEVICE void mbarrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives at the same barrier in block `rank` of the cluster.
EX_DEVICE void mbarrier_arrive_in(uint32_t barrier, int rank) {
  asm volatile(
      "{.reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [remote];}" ::"r"(barrier),
      "r"(rank)
      : "memory");
}

// Arrives, and makes the phase also wait for `bytes` of tensor copies.
EX_DEVICE void mbarrier_arrive_expecting(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Stores a word at the same address in block `rank`, and arrives at that block's barrier. It needs no fence.
EX_DEVICE void send_word(uint32_t address, uint32_t barrier, int rank, uint32_t word) {
  asm volatile(
      "{.reg .b32 target, barrier;\n"
      "mapa.shared::cluster.u32 target, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;\n"
      "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [barrier], 4;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [target], %3, [barrier];}" ::"r"(address),
      "r"(barrier), "r"(rank), "r"(word)
      : "memory");
}

// Arrives when this thread's earlier copy_async calls have landed. It counts as one of the barrier's arrivals.
EX_DEVICE void mbarrier_arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Waits until the phase with this parity is over. On a new barrier, parity 1 passes at once.
EX_DEVICE void mbarrier_wait(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{.reg .pred done;\n"
      "RETRY: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra RETRY;}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

EX_DEVICE void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Brings bytes into L2, which stays coherent: so a kernel may do this before the one ahead of it has ended.
EX_DEVICE void prefetch_bytes(const void* source, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(source)), "r"(bytes));
}

// The same for one box of a tensor map.
EX_DEVICE void prefetch_box(const CUtensorMap& map, int x, int y, int z, int w) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1,%2,%3,%4}];" ::"l"(&map), "r"(x), "r"(y), "r"(z),
               "r"(w));
}

// One box of a tensor map to shared memory; coordinates are innermost first.
#define EX_TENSOR_COPY(RANK) "cp.async.bulk.tensor." RANK ".shared::cluster.global.mbarrier::complete_tx::bytes"

EX_DEVICE void copy_box(uint32_t address, const CUtensorMap& map, uint32_t barrier, int x, int y) {
  asm volatile(EX_TENSOR_COPY("2d") " [%0], [%1, {%3,%4}], [%2];" ::"r"(address), "l"(&map), "r"(barrier), "r"(x),
               "r"(y)
               : "memory");
}

EX_DEVICE void copy_box(uint32_t address, const CUtensorMap& map, uint32_t barrier, int x, int y, int z) {
  asm volatile(EX_TENSOR_COPY("3d") " [%0], [%1, {%3,%4,%5}], [%2];" ::"r"(address), "l"(&map), "r"(barrier), "r"(x),
               "r"(y), "r"(z)
               : "memory");
}

EX_DEVICE void copy_box(uint32_t address, const CUtensorMap& map, uint32_t barrier, int x, int y, int z, int w) {
  asm volatile(EX_TENSOR_COPY("4d") " [%0], [%1, {%3,%4,%5,%6}], [%2];" ::"r"(address), "l"(&map), "r"(barrier), "r"(x),
               "r"(y), "r"(z), "r"(w)
               : "memory");
}

// The same for a box whose lines are the first to leave L2.
EX_DEVICE void stream_box(uint32_t address, const CUtensorMap& map, uint32_t barrier, int x, int y, int z, int w) {
  asm volatile(EX_TENSOR_COPY("4d") ".L2::cache_hint [%0], [%1, {%3,%4,%5,%6}], [%2], %7;" ::"r"(address), "l"(&map),
               "r"(barrier), "r"(x), "r"(y), "r"(z), "r"(w), "l"(evict_first_policy())
               : "memory");
}

// To the same address and barrier in each block of the cluster whose bit is set.
EX_DEVICE void multicast_box(uint32_t address, const CUtensorMap& map, uint32_t barrier, uint16_t blocks, int x,
                             int y) {
  asm volatile(EX_TENSOR_COPY("2d") ".multicast::cluster [%0], [%1, {%3,%4}], [%2], %5;" ::"r"(address), "l"(&map),
               "r"(barrier), "r"(x), "r"(y), "h"(blocks)
               : "memory");
}

#undef EX_TENSOR_COPY

// One box from shared memory to a tensor map. The writers of the box call fence_async_proxy first.
EX_DEVICE void store_box(uint32_t address, const CUtensorMap& map, int x, int y, int z) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%1, {%2,%3,%4}], [%0];" ::"r"(address),
               "l"(&map), "r"(x), "r"(y), "r"(z)
               : "memory");
}

EX_DEVICE void commit_box_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Until this thread's committed boxes have left shared memory.
EX_DEVICE void wait_for_box_reads() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// From the same address in block `rank` of the cluster.
EX_DEVICE float4 load_from_block(uint32_t address, int rank) {
  float4 v;
  asm volatile(
      "{.reg .b32 remote; mapa.shared::cluster.u32 remote, %4, %5;\n"
      "ld.shared::cluster.v4.f32 {%0,%1,%2,%3}, [remote];}"
      : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
      : "r"(address), "r"(rank)
      : "memory");
  return v;
}

EX_DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }

// Publishes no writes, which spares it a fence; fence_mbarrier_init does that for new barriers.
EX_DEVICE void cluster_sync_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

// True in one lane of a converged warp.
EX_DEVICE bool elect_lane() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// A whole warpgroup hands registers back, or takes those handed back.
template <int kRegisters>
EX_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
EX_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace ex::ptx

// Runs a grid on the CPU: one block after another, with a fiber for each thread.
//
// Lanes are never in step. A thread runs alone until it must wait, at a barrier or a shuffle, and the last one that
// can go on runs next. So a warp gets as far ahead of the others as the barriers let it. Blocks and threads start
// alternately from either end, and shared memory starts as NaN, so a missing barrier changes the result.
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <mutex>

#include "core/types.h"
#include "fiber.h"
#include "shared_memory.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;
int warpSize = [] {
  const char* lanes = std::getenv("EX_KERNELS_EMULATOR_LANES");
  return lanes && std::strcmp(lanes, "64") == 0 ? 64 : 32;
}();

namespace emulator {

void* dynamic_shared = nullptr;

namespace {

constexpr int kMaxThreads = 1024;
constexpr size_t kStackBytes = (64 << 10) + 192;  // the odd part spreads the stacks over the cache's sets

struct Thread {
  void* place;
  dim3 index;
  uint32_t offer, received;  // in a shuffle
  int source;
};

const std::function<void()>* body;
Thread threads[kMaxThreads];
int thread_count, current, unfinished;
int ready[kMaxThreads], ready_count;
int at_barrier[kMaxThreads], barrier_count;
int at_shuffle[2 * kMaxThreads];  // by twice the middle of a group, which no other group shares
bool backwards;
void* host_place;
cudaError_t fault;

void run_next(void** from) {
  if (ready_count == 0 || fault) return emulator_switch(from, host_place);
  current = ready[--ready_count];
  threadIdx = threads[current].index;
  emulator_switch(from, threads[current].place);
}

void wait() { run_next(&threads[current].place); }

void fail(cudaError_t what) {
  fault = what;
  wait();
}

// The first to arrive runs last, which turns the order round at each barrier.
void release_barrier() {
  std::copy_n(at_barrier, barrier_count, ready + ready_count);
  ready_count += std::exchange(barrier_count, 0);
}

void thread_main() {
  (*body)();
  --unfinished;
  wait();
}

void run_block(size_t shared_bytes) {
  static char* const stacks = static_cast<char*>(
      mmap(nullptr, kMaxThreads * kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  poison_shared_variables();
  std::memset(dynamic_shared, 0xff, shared_bytes);
  for (int i = 0; i < thread_count; ++i) {
    const dim3 index(i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y);
    threads[i] = {new_fiber(stacks + (i + 1) * kStackBytes, thread_main), index};
    ready[i] = backwards ? i : thread_count - 1 - i;
  }
  std::fill_n(at_shuffle, 2 * kMaxThreads, 0);
  ready_count = unfinished = thread_count;
  barrier_count = 0;
  run_next(&host_place);
  if (!fault && unfinished > 0) fault = "some threads wait at a barrier or a shuffle that the others never reach";
}

}  // namespace

int lane_in(int width) { return current & (width - 1); }

uint32_t exchange(uint32_t offer, int source, int width) {
  if (width > warpSize || source >= width) fail("a shuffle reaches outside its lanes");
  const int first = current & -width, lanes = std::min(width, thread_count - first);
  Thread& own = threads[current];
  own.offer = offer, own.source = source;
  if (int& waiting = at_shuffle[2 * first + width]; ++waiting < lanes) {
    wait();
  } else {
    waiting = 0;
    for (int i = 0; i < lanes; ++i) {
      const int lane = first + (backwards ? i : lanes - 1 - i), from = threads[lane].source;
      threads[lane].received = from < lanes ? threads[first + from].offer : ~0u;
      if (lane != current) ready[ready_count++] = lane;
    }
  }
  return own.received;
}

cudaError_t run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& thread) {
  static std::mutex mutex;
  static bool last_block_first = false;
  const std::lock_guard<std::mutex> lock(mutex);
  const uint64_t block_threads = uint64_t{block.x} * block.y * block.z, blocks = uint64_t{grid.x} * grid.y * grid.z;
  if (block_threads == 0 || block_threads > kMaxThreads || block.z > 64) return "no GPU takes this block";
  if (blocks == 0 || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535) return "no GPU takes this grid";
  if (shared_bytes > ex::kPortableSharedBytes) return "a block needs more shared memory than the tier has";
  const std::unique_ptr<void, void (*)(void*)> memory(std::malloc(shared_bytes), std::free);
  dynamic_shared = memory.get();
  body = &thread, gridDim = grid, blockDim = block, thread_count = block_threads, fault = nullptr;
  last_block_first = !last_block_first;
  for (uint64_t step = 0; step < blocks && !fault; ++step) {
    const uint64_t i = last_block_first ? blocks - 1 - step : step;
    blockIdx = dim3(i % grid.x, i / grid.x % grid.y, i / grid.x / grid.y);
    backwards = (step + last_block_first + warpSize / 64) % 2;
    run_block(shared_bytes);
  }
  return fault;
}

}  // namespace emulator

void __syncthreads() {
  using namespace emulator;
  if (barrier_count + 1 == thread_count) return release_barrier();
  at_barrier[barrier_count++] = current;
  wait();
}

// Where a work's queries, keys and results are in global memory.
#pragma once

#include "attention/latent/schedule.cuh"
#include "core/numeric.cuh"
#include "tile/shared_tile.cuh"

namespace ex::latent {

// Lengths and tables are read one after the other, so each miss in L2 would delay all else. This warp guesses its
// part's sequence, and may do so before ptx::begin_kernel().
EX_DEVICE void prefetch_indices(const Params& params, const Plan& plan) {
  const auto& pages = params.pages;
  const int sequence = plan.parts.quotient(blockIdx.y * params.sequences), entry = lane_index() * 32;
  ptx::prefetch_l2(params.lengths.shifted(sequence * params.lengths.stride).data);
  if (int64_t{entry} * pages.page_size.value < params.max_keys) {
    ptx::prefetch_l2(pages.data + sequence * pages.sequence_stride + entry * pages.entry_stride);
  }
}

// Null past the last head.
EX_DEVICE char* query_address(const Params& params, const Work& work, int head) {
  return head < params.heads ? params.query.row(work.sequence, head) : nullptr;
}

// Only starts the load from the table: call it well ahead of key_address.
EX_DEVICE uint32_t look_up_page(const Params& params, const Work& work, int key) {
  const auto& pages = params.pages;
  if (key >= work.key_end) return 0;
  return pages.data[work.sequence * pages.sequence_stride + pages.page_size.quotient(key) * pages.entry_stride];
}

// Null past the work's keys.
EX_DEVICE char* key_address(const Params& params, const Work& work, int key, uint32_t page) {
  char* address = params.cache.row(min(page, params.pages.last_page), params.pages.page_size.remainder(key));
  return key < work.key_end ? address : nullptr;
}

EX_DEVICE void store_mass(const Params& params, const Plan& plan, const Work& work, int head, Mass mass) {
  if (work.slot >= 0 && head < params.heads) plan.masses[work.slot * params.heads + head] = mass;
}

// A warp's results for 16 heads and one panel pass through 16 rows of shared memory, to be stored as whole lines.
template <typename Mma>
EX_DEVICE void stage_panel(const float (*acc)[8], SharedTile<64> staging) {
#pragma unroll
  for (int i = 0; i < 32; i += 2) {
    const float* pair = &acc[i / 8][i % 8];
    ptx::store_shared(staging.chunk(Mma::row(i / 2 % 2), i / 4) + Mma::column(0) * 2,
                      pack_pair<typename Mma::Element>(pair[0], pair[1]));
  }
  __syncwarp();
}

EX_DEVICE void store_panel(const Params& params, const Plan& plan, const Work& work, int first_head, int panel,
                           SharedTile<64> staging) {
  const bool is_whole = work.slot < 0;
  const RowsView& view = is_whole ? params.out : plan.partials;
  const int chunk = lane_index() % 8, column = panel * 64 + chunk * 8;
#pragma unroll
  for (int pass = 0; pass < 4; ++pass) {
    const int row = pass * 4 + lane_index() / 8, head = first_head + row;
    ptx::store_global(view.row(is_whole ? work.sequence : work.slot, head) + column * 2,
                      ptx::load_shared(staging.chunk(row, chunk)), head < params.heads && column < params.rank);
  }
}

}  // namespace ex::latent

// fetch_experts. The three buffers are contiguous and aligned, and the ids a vector.
#include "moe/fetch.h"
#include "moe/routing/routing.h"
#include "portable/entry.h"

namespace ex::portable {
namespace {

void fetch(const Launch& call, TensorView out, TensorView cache, TensorView store, TensorView table, TensorView counts,
           TensorView part_sizes, TensorView ids) {
  FetchParams params{out.data(), cache.data(), store.data()};
  params.held = table.indices();
  params.ages = params.held.shifted(table.stride(0));
  params.counts = counts.indices();
  params.part_sizes = part_sizes.indices();
  params.ids = ids.indices();
  params.experts = store.size(0);
  params.lines = cache.size(0);
  params.units = store.size(1) / kFetchUnit;
  params.parts = part_sizes.size(0);
  params.slots = ids.size(0);
  if (params.experts > kMaxTabledExperts || params.lines > kMaxTabledExperts)
    throw std::logic_error("too many experts or lines for the tables");
  fetch_experts(params, call.scratch(fetch_scratch_bytes(params)), call.stream);
}

}  // namespace

EX_PORTABLE_ENTRY(fetch)

}  // namespace ex::portable

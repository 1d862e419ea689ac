// fetch_experts. The checks follow those of ex_kernels/expert_cache.py.

#include "bindings/ops/operands.h"
#include "bindings/torch/register.h"
#include "moe/fetch.h"

namespace ex {
namespace {

constexpr int64_t kLargeCopy = 1 << 20;

void check_part_sizes(const Call& call, const Tensor& part_sizes, int64_t size) {
  int64_t sum = 0;
  for (const int64_t value : call.read_values(part_sizes)) {
    if (value < 0 || value > size || value % kFetchUnit != 0) {
      call.refuse("part_sizes", "value " + std::to_string(value), "a multiple of 16 from 0 to " + std::to_string(size));
    }
    sum += value;
  }
  if (sum != size) {
    call.refuse("part_sizes", "sum " + std::to_string(sum), std::to_string(size) + ", the bytes of an expert");
  }
}

// The tensor if it is dense and aligned, or else a copy that is.
Tensor in_units(const Call& call, const char* name, const Tensor& bytes) {
  const bool aligned = reinterpret_cast<uintptr_t>(bytes.data()) % kFetchUnit == 0;
  if (bytes.numel() == 0 || (aligned && bytes.is_contiguous())) return bytes;
  if (bytes.numel() >= kLargeCopy) call.warn_of_copy(name, bytes, "A dense, 16-byte aligned tensor needs no copy.");
  return call.contiguous_copy(bytes);
}

void fetch(const Call& call, const Tensor& out, const Tensor& cache, const Tensor& table, const Tensor& counts,
           const Tensor& store, const Tensor& part_sizes, const Tensor& ids) {
  call.check_writable("out", out);
  call.check_writable("cache", cache);
  call.check_writable("table", table);
  call.check_writable("counts", counts);
  call.check_dtype("store", store, {DType::kUInt8});
  call.check_shape("store", store, {"E", "B"});
  const int64_t experts = store.size(0), size = store.size(1);
  check_expert_count(call, "store", experts);
  call.check_limit("store", size, "bytes an expert");
  if (size % kFetchUnit != 0) call.refuse("store", "shape " + to_text(store.shape()), "B to be a multiple of 16");
  call.check_dtype("out", out, {DType::kUInt8});
  call.check_shape("out", out, {experts * size});
  call.check_dtype("cache", cache, {DType::kUInt8});
  call.check_shape("cache", cache, {"C", size});
  call.check_limit("cache", cache.size(0), "lines", kMaxExperts);
  call.check_index("table", table);
  call.check_shape("table", table, {2, cache.size(0)});
  call.check_index("counts", counts);
  call.check_shape("counts", counts, {2});
  call.check_index("part_sizes", part_sizes);
  call.check_shape("part_sizes", part_sizes, {"P"});
  check_between(call, "part_sizes", "length", part_sizes.size(0), 1, kMaxExpertParts);
  call.check_index("ids", ids);
  call.check_shape("ids", ids, {"T", "k"});
  check_slots(call, "ids", ids.numel());
  if (call.checks_values()) check_part_sizes(call, part_sizes, size);
  if (ids.numel() == 0) return;

  const Tensor dense_out = in_units(call, "out", out), dense_cache = in_units(call, "cache", cache);
  const Tensor dense_store = in_units(call, "store", store), dense_ids = call.contiguous(ids);
  FetchParams params{dense_out.data(), dense_cache.data(), dense_store.data()};
  params.held = table.indices();
  params.ages = params.held.shifted(table.stride(0));
  params.counts = counts.indices();
  params.part_sizes = part_sizes.indices();
  params.ids = {dense_ids.data(), 1, dense_ids.dtype() == DType::kInt64};
  params.experts = static_cast<int>(experts);
  params.lines = static_cast<int>(cache.size(0));
  params.units = static_cast<int>(size / kFetchUnit);
  params.parts = static_cast<int>(part_sizes.size(0));
  params.slots = static_cast<int>(ids.numel());
  const Tensor scratch = call.scratch(fetch_scratch_bytes(params));
  fetch_experts(params, scratch.data(), call.stream);
  if (dense_out.data() != out.data()) out.copy_from(dense_out);
  if (dense_cache.data() != cache.data()) cache.copy_from(dense_cache);
}

const CudaOp<fetch> fetch_experts_op("fetch_experts");

}  // namespace
}  // namespace ex

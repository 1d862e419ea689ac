#include "attention/combine.h"
#include "core/vector.cuh"
#include "ptx/arch.cuh"
#include "runtime/launch.cuh"

namespace ex::attention {
namespace {

constexpr int kThreads = 128, kRowThreads = 16;

template <typename T, int kSize>
__global__ void __launch_bounds__(kThreads) combine_kernel(const CombineParams p) {
  const int row = blockIdx.x * (kThreads / kRowThreads) + threadIdx.x / kRowThreads;
  const int token = row / p.heads, head = row % p.heads;
  ptx::begin_kernel();
  const float first = row < p.rows ? *p.first.log_sums.head<float>(token, head, 0) : 0;
  const float second = row < p.rows ? *p.second.log_sums.head<float>(token, head, 0) : 0;
  sync_every_warp();  // the result may replace them
  if (row >= p.rows) return;

  // Equal ones weigh the same, even if they are infinite.
  const float lesser = first == second ? 1 : expf(-fabsf(first - second)), lead = 1 / (1 + lesser);
  const float first_share = first < second ? lesser * lead : lead, second_share = first < second ? lead : lesser * lead;
  if (p.merged.log_sums.data && threadIdx.x % kRowThreads == 0) {
    *p.merged.log_sums.head<float>(token, head, 0) = fmaxf(first, second) + log1pf(lesser);
  }
  for (int64_t column = threadIdx.x % kRowThreads * kSize; column < p.size; column += kRowThreads * kSize) {
    const auto place = [&](const HeadsView& view) {
      return view.head<T>(token, head, 0) + column * view.column_stride;
    };
    Vector<T, kSize> a, b;  // a part without keys is not read, and counts as zero
    if (first != -INFINITY) a.load(place(p.first.values));
    if (second != -INFINITY) b.load(place(p.second.values));
    a.fill([&](int i) { return a[i] * first_share + b[i] * second_share; });
    a.store(place(p.merged.values));
  }
}

}  // namespace

void combine(const CombineParams& p, const Stream& stream) {
  dispatch_float(p.dtype, [&](auto zero) {
    using T = decltype(zero);
    const bool wide = p.aligned && p.size % kVectorSize<T> == 0;
    const LaunchShape shape{dim3(ceil_div(p.rows, kThreads / kRowThreads)), dim3(kThreads)};
    launch(wide ? combine_kernel<T, kVectorSize<T>> : combine_kernel<T, 1>, shape, stream, p);
  });
}

}  // namespace ex::attention

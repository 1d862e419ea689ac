// The instances of the attention kernels. Other sizes run in the next one that holds them.
#pragma once

#include "attention/attention.h"
#include "formats/cache.cuh"

namespace ex::attention {

template <int kKey, int kValue, typename CachePolicy>
struct Heads {
  static constexpr int kKeySize = kKey, kValueSize = kValue;
  using Cache = CachePolicy;
};

// Calls body(Heads<...>{}).
template <typename Body>
void dispatch_heads(const Params& params, Body&& body) {
  const auto with_cache = [&](auto cache) {
    using Cache = decltype(cache);
    if (params.key_size <= 64) return body(Heads<64, 64, Cache>{});
    if (params.key_size <= 128) return body(Heads<128, 128, Cache>{});
    if (params.key_size <= 256) return body(Heads<256, 256, Cache>{});
    body(Heads<512, 512, Cache>{});
  };
  params.cache_dtype == DType::kFloat8 ? with_cache(E4m3Cache{}) : with_cache(PlainCache{});
}

// Padding is not read, so it costs decode little. Prefill pays for its products, and has DeepSeek's heads too. To
// spare the build, its smallest heads of 8 bits pad up.
template <typename Body>
void dispatch_prefill_heads(const Params& params, Body&& body) {
  const bool narrow_values = params.key_size > 128 && params.key_size <= 192 && params.value_size <= 128;
  if (narrow_values && params.cache_dtype != DType::kFloat8) return body(Heads<192, 128, PlainCache>{});
  dispatch_heads(params, [&](auto heads) {
    constexpr bool kPadsUp = std::is_same_v<decltype(heads), Heads<64, 64, E4m3Cache>>;
    body(std::conditional_t<kPadsUp, Heads<128, 128, E4m3Cache>, decltype(heads)>{});
  });
}

}  // namespace ex::attention

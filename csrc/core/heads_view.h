#pragma once

#include "core/types.h"

namespace ex {

// A tensor [outer, heads, inner, head_size]: batch and sequence for rotary, block and row for a cache.
// Strides are in elements.
struct HeadsView {
  void* data = nullptr;
  int64_t outer_stride = 0;
  int64_t head_stride = 0;
  int64_t inner_stride = 0;
  int64_t column_stride = 1;

  template <typename T>
  EX_HOST_DEVICE T* head(int64_t outer, int64_t head, int64_t inner) const {
    return static_cast<T*>(data) + outer * outer_stride + head * head_stride + inner * inner_stride;
  }
};

// Elements in all heads of one token. The grid's y index runs over them.
constexpr int kMaxTokenColumns = 1 << 21;

}  // namespace ex

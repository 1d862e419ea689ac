// Eight numbers whose type is known only at run time, which saves kernel instances. As in Vector, they stay raw until
// they are used, so that their loads are in flight together with others.
#pragma once

#include "core/numeric.cuh"

namespace ex {

// The type is float16, bfloat16 or float32. Numbers that were never read are zero.
class AnyFloats {
 public:
  static constexpr int kSize = 8;

  static EX_DEVICE void* address(const FloatView& view, int64_t offset) {
    return static_cast<char*>(view.data) + offset * (view.dtype == DType::kFloat32 ? 4 : 2);
  }

  // Neighbours in memory, from an offset that lies on a 16-byte boundary.
  EX_DEVICE void load(const FloatView& view, int64_t offset) {
    const uint4* source = static_cast<const uint4*>(address(view, offset));
    set_words(0, source[0]);
    if (view.dtype == DType::kFloat32) set_words(4, source[1]);
  }

  // The first `count` numbers, one at a time and from any offset, at the view's stride.
  EX_DEVICE void gather(const FloatView& view, int64_t offset, int count) {
    in_pairs_ = false;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const void* source = address(view, offset + i * view.stride);
      if (i < count && view.dtype == DType::kFloat32) words_[i] = *static_cast<const uint32_t*>(source);
      if (i < count && view.dtype != DType::kFloat32) words_[i] = *static_cast<const uint16_t*>(source);
    }
  }

  EX_DEVICE void unpack(DType dtype, float (&values)[kSize]) const {
    if (dtype == DType::kFloat32) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) values[i] = __uint_as_float(words_[i]);
    } else if (dtype == DType::kFloat16) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) values[i] = __half2float(__ushort_as_half(narrow_bits(i)));
    } else {
#pragma unroll
      for (int i = 0; i < kSize; ++i) values[i] = __uint_as_float(uint32_t{narrow_bits(i)} << 16);
    }
  }

 private:
  EX_DEVICE void set_words(int first, uint4 words) {
    words_[first] = words.x, words_[first + 1] = words.y, words_[first + 2] = words.z, words_[first + 3] = words.w;
  }

  EX_DEVICE uint16_t narrow_bits(int i) const {
    const uint32_t paired = words_[i / 2] >> (i % 2 * 16), alone = words_[i];
    return static_cast<uint16_t>(in_pairs_ ? paired : alone);
  }

  uint32_t words_[kSize] = {};
  bool in_pairs_ = true;  // whether 16-bit numbers share their words
};

}  // namespace ex

// A few neighbouring elements of a row, kept as raw words until they are used. Loads that are not unpacked at once
// stay in flight together, and take half the registers.
#pragma once

#include "core/numeric.cuh"

namespace ex {

// The elements in 16 bytes.
template <typename S>
constexpr int kVectorSize = 16 / sizeof(S);

// kSize elements of type S. They move in the widest accesses that they fill, and must be aligned for those.
template <typename S, int kSize>
class Vector {
 public:
  EX_DEVICE void load(const S* source) {
    if constexpr (kSize == 1) {
      words_[0] = *reinterpret_cast<const Bits*>(source);
    } else if constexpr (kWords == 2) {
      const uint2 v = *reinterpret_cast<const uint2*>(source);
      words_[0] = v.x, words_[1] = v.y;
    } else {
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        const uint4 v = reinterpret_cast<const uint4*>(source)[i / 4];
        words_[i] = v.x, words_[i + 1] = v.y, words_[i + 2] = v.z, words_[i + 3] = v.w;
      }
    }
  }

  EX_DEVICE void store(S* target) const {
    if constexpr (kSize == 1) {
      scatter(target, 1, 1);
    } else if constexpr (kWords == 2) {
      *reinterpret_cast<uint2*>(target) = make_uint2(words_[0], words_[1]);
    } else {
      static_assert(kWords % 4 == 0, "only whole 16-byte vectors are stored");
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        reinterpret_cast<uint4*>(target)[i / 4] = make_uint4(words_[i], words_[i + 1], words_[i + 2], words_[i + 3]);
      }
    }
  }

  // The first `count` elements, one at a time and from any address; the rest read as zero.
  EX_DEVICE void gather(const S* source, int64_t stride, int count) {
    fill([&](int i) { return i < count ? to_float(source[i * stride]) : 0.0f; });
  }

  EX_DEVICE void scatter(S* target, int64_t stride, int count) const {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (i < count) reinterpret_cast<Bits*>(target)[i * stride] = bits(i);
    }
  }

  EX_DEVICE float operator[](int i) const {
    if constexpr (std::is_same_v<S, __half>) return __half2float(__ushort_as_half(bits(i)));
    return __uint_as_float(uint32_t{bits(i)} << (32 - kBits));  // bfloat16 is the upper half of a float
  }

  // Element i becomes value(i), rounded. `value` may read element i of this vector.
  template <typename Value>
  EX_DEVICE void fill(Value&& value) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kPerWord == 1) {
        words_[i] = __float_as_uint(value(i));
      } else {
        words_[i] = pack_pair<S>(value(2 * i), kSize == 1 ? 0.0f : value(2 * i + 1));
      }
    }
  }

 private:
  static constexpr int kBits = 8 * sizeof(S), kPerWord = 32 / kBits, kWords = ceil_div(kSize, kPerWord);
  using Bits = std::conditional_t<kPerWord == 2, uint16_t, uint32_t>;

  EX_DEVICE Bits bits(int i) const { return static_cast<Bits>(words_[i / kPerWord] >> (i % kPerWord * kBits)); }

  uint32_t words_[kWords] = {};
};

}  // namespace ex

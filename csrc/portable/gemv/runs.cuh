// A run of weights (formats/format.h) and its scale, kept raw until they are used, and read in fp32 by chunks of 8.
// Each type has
//
//   static RunPlace locate(const Weights&, int expert, int row, int run);
//   void load(const RunPlace&, int i);  // with the scale of the row that is i further on
//   void unpack(int chunk, float (&codes)[8]) const;
//   float scale(const Weights&, int chunk) const;
//
// and a weight is codes[i] * kFactor * scale * global_scale. No arithmetic is in 16 bits, which Pascal is slow at.
#pragma once

#include <stdexcept>

#include "core/vector.cuh"
#include "portable/gemv/gemv.h"
#include "portable/widen.cuh"

namespace ex::portable {

// Where one row's run and its group's entries lie. The next rows' are found from it, which saves registers.
struct RunPlace {
  const char *codes, *scale, *zero;
};

EX_DEVICE float global_scale(const Weights& w, int expert, int row) {
  return w.global_scales ? w.global_scales[int64_t{expert} * w.matrices + row / (w.rows / w.matrices)] : 1.0f;
}

template <int kBits, typename ScaleBits>
class RawRun {
 public:
  static constexpr int kChunks = 16 / kBits, kSize = 8 * kChunks;
  static constexpr float kFactor = 1;

  static EX_DEVICE RunPlace locate(const Weights& w, int expert, int row, int run) {
    const int group = run * kSize >> w.group_shift;
    const auto entry = [&](const GroupTable& table, int64_t bytes) {
      const char* const data = static_cast<const char*>(table.data);
      return data ? data + expert * table.expert_stride + group * table.group_stride + row * bytes : nullptr;
    };
    return {static_cast<const char*>(w.data) + expert * w.expert_stride + row * w.row_stride + 16 * int64_t{run},
            entry(w.scales, sizeof(ScaleBits)), entry(w.zeros, 1)};
  }

  EX_DEVICE void load(const RunPlace& place, int i) {
    const uint4 words = *reinterpret_cast<const uint4*>(place.codes);
    words_[0] = words.x, words_[1] = words.y, words_[2] = words.z, words_[3] = words.w;
    if constexpr (kBits < 16) scale_bits_ = reinterpret_cast<const ScaleBits*>(place.scale)[i];
  }

 protected:
  // Word c holds values 2c and 2c + 1 of every chunk.
  template <typename PairOf>
  EX_DEVICE void unpack_pairs(float (&codes)[8], PairOf pair_of_word) const {
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const float2 pair = pair_of_word(words_[c]);
      codes[2 * c] = pair.x, codes[2 * c + 1] = pair.y;
    }
  }

  uint32_t words_[4] = {}, scale_bits_ = 0;
};

template <typename T>
struct PlainRun : RawRun<16, uint8_t> {
  EX_DEVICE void unpack(int, float (&codes)[8]) const {
    unpack_pairs(codes, [](uint32_t word) {
      if constexpr (kIsHalf<T>) return __half22float2(bit_cast<__half2>(word));
      return make_float2(__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000));
    });
  }

  EX_DEVICE float scale(const Weights&, int) const { return 1; }
};

template <int kBits>
class IntegerRun : public RawRun<kBits, uint16_t> {
 public:
  EX_DEVICE void load(const RunPlace& place, int i) {
    RawRun<kBits, uint16_t>::load(place, i);
    if (place.zero) zero_ = reinterpret_cast<const uint8_t*>(place.zero)[i];
  }

  // A byte put into the mantissa of 2^23 makes that number plus the byte, which is quicker than a conversion.
  EX_DEVICE void unpack(int chunk, float (&codes)[8]) const {
    constexpr uint32_t kTwoToThe23 = 0x4b000000;
    const float zero = __uint_as_float(kTwoToThe23 | zero_);
    this->unpack_pairs(codes, [&](uint32_t word) {
      const uint32_t bytes = kBits == 8 ? word : word >> chunk % 2 * 4 & 0x0f0f0f0f, first = chunk * kBits / 8;
      return make_float2(__uint_as_float(__byte_perm(bytes, kTwoToThe23, 0x7440 + first)) - zero,
                         __uint_as_float(__byte_perm(bytes, kTwoToThe23, 0x7442 + first)) - zero);
    });
  }

  EX_DEVICE float scale(const Weights& w, int) const {
    const uint32_t bits = this->scale_bits_;
    return w.dtype == DType::kFloat16 ? __half2float(__ushort_as_half(bits)) : __uint_as_float(bits << 16);
  }

 private:
  uint32_t zero_ = 1 << (kBits - 1);
};

struct Fp8Run : RawRun<8, uint32_t> {
  static constexpr float kFactor = kE4m3Factor;

  EX_DEVICE void unpack(int chunk, float (&codes)[8]) const {
    unpack_pairs(codes, [&](uint32_t word) { return widen_e4m3(word, chunk); });
  }

  EX_DEVICE float scale(const Weights&, int) const { return __uint_as_float(scale_bits_); }
};

template <typename ScaleBits>
struct E2m1Run : RawRun<4, ScaleBits> {
  static constexpr float kFactor = kE2m1Factor;

  EX_DEVICE void unpack(int chunk, float (&codes)[8]) const {
    this->unpack_pairs(codes, [&](uint32_t word) { return widen_e2m1(word, chunk); });
  }
};

struct Mxfp4Run : E2m1Run<uint8_t> {
  // The byte is a float's exponent, but for 0, which stands for 2^-127. In float16 powers below 2^-24 round to zero.
  EX_DEVICE float scale(const Weights& w, int) const {
    if (w.dtype == DType::kFloat16 && scale_bits_ < 127 - 24) return 0;
    return __uint_as_float(scale_bits_ ? scale_bits_ << 23 : 1 << 22);
  }
};

struct Nvfp4Run : E2m1Run<uint16_t> {
  EX_DEVICE float scale(const Weights&, int chunk) const { return widen_e4m3(scale_bits_, chunk / 2).x * kE4m3Factor; }
};

// Each calls body(Run{}).
template <typename Body>
void dispatch_packed_run(const Weights& w, Body&& body) {
  if (w.format == Format::kInt4) return body(IntegerRun<4>{});
  if (w.format == Format::kInt8) return body(IntegerRun<8>{});
  if (w.format == Format::kFp8) return body(Fp8Run{});
  if (w.format == Format::kMxfp4) return body(Mxfp4Run{});
  if (w.format == Format::kNvfp4) return body(Nvfp4Run{});
  throw std::logic_error("no kernel for this format");
}

template <typename Body>
void dispatch_run(const Weights& w, Body&& body) {
  if (w.format != Format::kPlain) return dispatch_packed_run(w, body);
  w.dtype == DType::kFloat16 ? body(PlainRun<__half>{}) : body(PlainRun<__nv_bfloat16>{});
}

}  // namespace ex::portable

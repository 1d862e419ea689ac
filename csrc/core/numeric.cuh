// Conversions between the floating-point types.
#pragma once

#include <cstring>
#include <type_traits>

#include "core/float16.cuh"

namespace ex {

constexpr float kLog2E = 1.4426950408889634f;

EX_DEVICE float to_float(float x) { return x; }
EX_DEVICE float to_float(__half x) { return __half2float(x); }
EX_DEVICE float to_float(__nv_bfloat16 x) { return __bfloat162float(x); }

template <typename T>
EX_DEVICE T from_float(float x) {
  if constexpr (std::is_same_v<T, __half>) {
    return __float2half_rn(x);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __float2bfloat16_rn(x);
  } else {
    return x;
  }
}

template <typename To, typename From>
EX_DEVICE To bit_cast(From from) {  // by value: a memcpy straight from global memory would move single bytes
  static_assert(sizeof(To) == sizeof(From), "bit_cast keeps every bit");
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Two 16-bit values in one register, `low` at the lower address.
template <typename T>
EX_DEVICE uint32_t pack_pair(float low, float high) {
  if constexpr (std::is_same_v<T, __half>) {
    return bit_cast<uint32_t>(__floats2half2_rn(low, high));
  } else {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
  }
}

template <typename T>
constexpr bool kIsHalf = std::is_same_v<T, __half>;

template <typename T>
using Pair = std::conditional_t<kIsHalf<T>, __half2, __nv_bfloat162>;

// Each of these gives one number twice.
template <typename T>
EX_DEVICE Pair<T> pair_of(float x) {
  return bit_cast<Pair<T>>(pack_pair<T>(x, x));
}

template <typename T>
EX_DEVICE Pair<T> pair_of_bits(uint16_t bits) {
  return {bit_cast<T>(bits), bit_cast<T>(bits)};
}

template <typename T>
EX_DEVICE Pair<T> power_of_two(int exponent) {
  return bit_cast<Pair<T>>((kIsHalf<T> ? (exponent + 15) << 10 : (exponent + 127) << 7) * 0x10001);
}

EX_DEVICE float load_float(const FloatView& view, int64_t i) {
  i *= view.stride;
  if (view.dtype == DType::kFloat32) return static_cast<const float*>(view.data)[i];
  if (view.dtype == DType::kFloat16) return to_float(static_cast<const __half*>(view.data)[i]);
  if (view.dtype == DType::kBFloat16) return to_float(static_cast<const __nv_bfloat16*>(view.data)[i]);
  return static_cast<float>(static_cast<const double*>(view.data)[i]);
}

// Entry i of the row that begins `row_offset` elements into the view.
EX_DEVICE float load_float(const FloatView& view, int64_t row_offset, int64_t i) {
  return load_float(FloatView{view.data, 1, view.dtype}, row_offset + i * view.stride);
}

// Calls body(T{}) on the device, for float16, bfloat16 or float32.
template <typename Body>
EX_DEVICE void with_float_type(DType dtype, Body&& body) {
  if (dtype == DType::kFloat32) return body(float{});
  if (dtype == DType::kFloat16) return body(__half{});
  body(__nv_bfloat16{});
}

}  // namespace ex

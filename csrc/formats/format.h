// The weight formats, as the host sees them. docs/formats.md has their stored layouts.
//
// A row of codes is cut into runs of 16 bytes. Word c of a run holds k = 8j + 2c in field j and its neighbour in the
// same field of the upper half: what lane c of a quad gives the matrix instruction, one mask away from being a pair of
// 16-bit numbers.
#pragma once

#include <optional>
#include <string_view>

#include "core/divisor.h"

namespace ex {

enum class Format { kPlain, kInt4, kInt8, kFp8, kMxfp4, kNvfp4 };

struct FormatInfo {
  const char* name;
  int bits;
  int scale_bytes;    // for one group of one row
  DType scale_dtype;  // kOther for that of the activations
  int default_zero;   // 0 if there are no zero points
  int fixed_group;    // 0 if a group may have 32, 64 or 128 values
  bool has_global_scales;
};

// In the order of Format.
constexpr FormatInfo kFormats[] = {
    {"plain", 16, 0, DType::kOther, 0, 0, false}, {"int4", 4, 2, DType::kOther, 8, 0, false},
    {"int8", 8, 2, DType::kOther, 128, 0, false}, {"fp8", 8, 4, DType::kFloat32, 0, 0, false},
    {"mxfp4", 4, 1, DType::kUInt8, 0, 32, false}, {"nvfp4", 4, 2, DType::kUInt8, 0, 32, true},
};

constexpr FormatInfo info_of(Format format) { return kFormats[static_cast<int>(format)]; }

inline std::optional<Format> find_format(std::string_view name) {
  for (const FormatInfo& info : kFormats) {
    if (name == info.name) return static_cast<Format>(&info - kFormats);
  }
  return std::nullopt;
}

// What turns codes into weights. `scales` and `zeros` are contiguous [experts][groups][pitch].
struct Scaling {
  const void* scales = nullptr;
  const uint8_t* zeros = nullptr;  // optional
  int shift = 0;                   // a group has 1 << shift values
  int groups = 0;
  int pitch = 0;                  // a multiple of 16; if gated, the gate rows and then the up rows
  const float* global = nullptr;  // [experts][matrices]
  int matrices = 0;
  Divisor matrix_rows;
  int first_row = 0;  // in the first matrix, of a projection that begins within the weight
};

}  // namespace ex

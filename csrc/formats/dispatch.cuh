// The way from a run-time format to its policy. Every kernel gets its instances from here.
#pragma once

#include <stdexcept>

#include "formats/fp8.cuh"
#include "formats/int4.cuh"
#include "formats/int8.cuh"
#include "formats/mxfp4.cuh"
#include "formats/nvfp4.cuh"

namespace ex {

// Each calls body(F{}).
template <typename Body>
void dispatch_packed(Format format, Body&& body) {
  const auto among = [&](auto... policies) { return ((format == policies.kFormat && (body(policies), true)) || ...); };
  if (!among(Int4{}, Int8{}, Fp8{}, Mxfp4{}, Nvfp4{})) throw std::logic_error("no kernel for this format");
}

template <typename Body>
void dispatch_format(Format format, Body&& body) {
  format == Format::kPlain ? body(Plain{}) : dispatch_packed(format, body);
}

}  // namespace ex

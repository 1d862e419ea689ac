// RMS norm, alone, after a residual or before a gate. A block's x index runs along a row and its y index over rows.
//
// Thread t of n owns the row's 16-byte vectors t, t + n, and so on. Both kernels sum them in that order and n depends
// on the width and types alone, so a row has the same bits in any batch and any layout.
#include <algorithm>

#include "activation/gating.cuh"
#include "core/vector.cuh"
#include "norm/rms_norm.h"
#include "ptx/arch.cuh"
#include "runtime/launch.cuh"

namespace ex {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kBlockThreads = 128;  // narrower rows share a block
constexpr int kWideRowVectors = 256;

// Each stands in for a residual's type.
struct NoResidual {};
struct Gated {};

template <typename S, int kSize>
EX_DEVICE float add_squares(float sum, const Vector<S, kSize>& vector) {
#pragma unroll
  for (int i = 0; i < kSize; ++i) sum = fmaf(vector[i], vector[i], sum);
  return sum;
}

// This thread's row. T is the type of x, and R of the residual.
template <typename T, typename R>
struct Row {
  static constexpr bool kGated = std::is_same_v<R, Gated>, kAdds = !kGated && !std::is_same_v<R, NoResidual>;
  static constexpr int kSize = kVectorSize<T>;
  using Input = std::conditional_t<kAdds, R, T>;

  const T* x;
  const T* gate;
  T* out;
  Input* input;  // what is normalised: the residual, or else x
  int width;     // 0 past the last row, whose threads still take part in the reduction

  EX_DEVICE explicit Row(const RmsNormParams& p) {
    const unsigned row = blockIdx.x * blockDim.y + threadIdx.y;
    const unsigned outer = p.inner_rows == p.rows ? 0 : row / p.inner_rows, inner = row - outer * p.inner_rows;
    const auto offset = [&](const NormRows& rows) { return outer * rows.outer_stride + inner * rows.inner_stride; };
    const NormRows& source = kAdds ? p.residual : p.x;
    x = static_cast<const T*>(p.x.data) + offset(p.x);
    gate = static_cast<const T*>(p.gate.data) + offset(p.gate);
    out = static_cast<T*>(p.out.data) + offset(p.out);
    input = static_cast<Input*>(source.data) + offset(source);
    width = row < p.rows ? p.width : 0;
  }

  static EX_DEVICE float gated(float normed, float gate) { return kGated ? swiglu(gate, normed) : normed; }
};

// 1 / rms of the row, from each thread's sum of squares. blockDim.x is a power of two or a multiple of 32.
EX_DEVICE float inverse_rms(float sum, const RmsNormParams& p) {
  __shared__ float warp_sums[kMaxThreads / 32];
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    if (distance < blockDim.x) sum += shuffle_xor(sum, distance);
  }
  if (const int warps = blockDim.x / 32; warps > 1) {
    float* row_sums = warp_sums + threadIdx.y * warps;
    if (lane_index() == 0) row_sums[threadIdx.x / 32] = sum;
    __syncthreads();
    sum = 0;
#pragma unroll 4
    for (int warp = 0; warp < warps; ++warp) sum += row_sums[warp];
  }
  return rsqrtf(fmaf(sum, p.inverse_width, p.eps));
}

// Aligned rows that fit in registers: all loads are in flight together, and each byte moves once. W is the weight's
// type.
template <typename T, typename R, typename W, int kVectors>
__global__ void __launch_bounds__(kMaxThreads) rms_norm_in_registers(const RmsNormParams p) {
  using Own = Row<T, R>;
  constexpr int kSize = Own::kSize;
  const Own row(p);
  const auto column = [](int vector) -> int { return (vector * blockDim.x + threadIdx.x) * kSize; };
  ptx::begin_kernel();

  Vector<typename Own::Input, kSize> input[kVectors];
  Vector<T, kSize> x[kVectors], gate[kVectors];
  Vector<W, kSize> weight[kVectors];
#pragma unroll
  for (int c = 0; c < kVectors; ++c) {
    if (column(c) < row.width) {
      input[c].load(row.input + column(c));
      if constexpr (Own::kAdds) x[c].load(row.x + column(c));
      if constexpr (Own::kGated) gate[c].load(row.gate + column(c));
      weight[c].load(static_cast<const W*>(p.weight.data) + column(c));
    }
  }
  float sum = 0;
#pragma unroll
  for (int c = 0; c < kVectors; ++c) {
    if constexpr (Own::kAdds) {
      input[c].fill([&](int i) { return input[c][i] + x[c][i]; });
      if (column(c) < row.width) input[c].store(row.input + column(c));
    }
    sum = add_squares(sum, input[c]);
  }
  const float scale = inverse_rms(sum, p);
#pragma unroll
  for (int c = 0; c < kVectors; ++c) {
    x[c].fill([&](int i) { return Own::gated(input[c][i] * scale * weight[c][i], gate[c][i]); });
    if (column(c) < row.width) x[c].store(row.out + column(c));
  }
}

template <int kSize, typename S>
EX_DEVICE Vector<S, kSize> read_vector(const S* row, const NormRows& layout, int column, int width) {
  Vector<S, kSize> vector;
  if (layout.aligned && column + kSize <= width) {
    vector.load(row + column);
  } else {
    vector.gather(row + column * layout.column_stride, layout.column_stride, width - column);
  }
  return vector;
}

template <int kSize, typename S>
EX_DEVICE void write_vector(const Vector<S, kSize>& vector, S* row, const NormRows& layout, int column, int width) {
  if (layout.aligned && column + kSize <= width) return vector.store(row + column);
  vector.scatter(row + column * layout.column_stride, layout.column_stride, width - column);
}

// Any width, layout and type of weight. The second pass finds the row in the cache.
template <typename T, typename R>
__global__ void __launch_bounds__(kMaxThreads, 1) rms_norm_in_two_passes(const RmsNormParams p) {
  using Own = Row<T, R>;
  constexpr int kSize = Own::kSize;
  const Own row(p);
  const NormRows& input_layout = Own::kAdds ? p.residual : p.x;
  const int first = threadIdx.x * kSize, step = blockDim.x * kSize;
  ptx::begin_kernel();

  float sum = 0;
  for (int column = first; column < row.width; column += step) {
    auto input = read_vector<kSize>(row.input, input_layout, column, row.width);
    if constexpr (Own::kAdds) {
      const auto x = read_vector<kSize>(row.x, p.x, column, row.width);
      input.fill([&](int i) { return input[i] + x[i]; });
      write_vector(input, row.input, input_layout, column, row.width);
    }
    sum = add_squares(sum, input);
  }
  const float scale = inverse_rms(sum, p);
  for (int column = first; column < row.width; column += step) {
    const auto input = read_vector<kSize>(row.input, input_layout, column, row.width);
    Vector<T, kSize> out, gate;
    if constexpr (Own::kGated) gate = read_vector<kSize>(row.gate, p.gate, column, row.width);
    const auto weigh = [&](auto zero) {
      const auto weight = read_vector<kSize>(static_cast<decltype(zero)*>(p.weight.data), p.weight, column, row.width);
      out.fill([&](int i) { return Own::gated(input[i] * scale * weight[i], gate[i]); });
    };
    if (p.weight.dtype == DType::kFloat16) weigh(__half{});
    if (p.weight.dtype == DType::kBFloat16) weigh(__nv_bfloat16{});
    if (p.weight.dtype == DType::kFloat32) weigh(float{});
    write_vector(out, row.out, p.out, column, row.width);
  }
}

template <typename T, typename R, typename W, int kVectors>
void launch_vectors(const RmsNormParams& p, DType w_dtype, const Stream& stream) {
  const int needed = ceil_div(p.width, kVectorSize<T> * kVectors);
  int threads = 1;
  while (threads < std::min(needed, 32)) threads *= 2;
  threads = std::min(round_up(needed, threads), kMaxThreads);
  const int rows = std::max(1, kBlockThreads / threads);
  const bool aligned = p.x.aligned && p.out.aligned && p.residual.aligned && p.gate.aligned && p.weight.aligned;
  const bool in_registers =
      p.weight.dtype == w_dtype && aligned && p.width % kVectorSize<T> == 0 && needed <= kMaxThreads;
  launch(in_registers ? rms_norm_in_registers<T, R, W, kVectors> : rms_norm_in_two_passes<T, R>,
         {dim3(ceil_div(p.rows, rows)), dim3(threads, rows)}, stream, p);
}

template <typename T, typename R>
void launch_typed(const RmsNormParams& p, const Stream& stream) {
  if (p.weight.dtype != p.x.dtype) return launch_vectors<T, R, float, 2>(p, DType::kFloat32, stream);
  // Few blocks of a wide row fit an SM. With nothing else to load, each thread needs more bytes in flight.
  if constexpr (std::is_same_v<R, NoResidual>) {
    if (p.width > kWideRowVectors * kVectorSize<T>) return launch_vectors<T, R, T, 4>(p, p.x.dtype, stream);
  }
  launch_vectors<T, R, T, 2>(p, p.x.dtype, stream);
}

}  // namespace

void launch_rms_norm(const RmsNormParams& p, const Stream& stream) {
  dispatch_float(p.x.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (p.gate.data) return launch_typed<T, Gated>(p, stream);
    if (!p.residual.data) return launch_typed<T, NoResidual>(p, stream);
    if (p.residual.dtype == DType::kFloat32) return launch_typed<T, float>(p, stream);
    launch_typed<T, T>(p, stream);
  });
}

}  // namespace ex

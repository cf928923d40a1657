// The quantising norm, and quantisation with given scales.
#include "cuda/kernels.h"
#include "cuda/packets.cuh"

namespace jaxops {
namespace {

constexpr int kMaxWarps = 16;

struct Max {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Combines over the threads with one `threadIdx.y`. If they are several warps, they are the block.
template <typename Value, typename Combine>
__device__ Value ReduceRow(Value value, Combine combine) {
  __shared__ Value of_warp[kMaxWarps];
  value = ReduceWarp(value, combine);
  if (blockDim.x == kWarpSize) return value;
  if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = of_warp[0];
  for (int warp = 1; warp < blockDim.x / kWarpSize; ++warp) value = combine(value, of_warp[warp]);
  __syncthreads();
  return value;
}

// A row comes from memory once; the later passes find it in the cache.
struct Row {
  const NormCall& call;
  const void *x, *weight, *bias;
  Format format;
  InverseRms inverse;

  __device__ __forceinline__ Float4 Result(int64_t first, int64_t end) const {
    Float4 result = Float4::Load(format, x, first, end);
    const Float4 gain = weight ? Float4::Load(call.weight.format, weight, first, end) : Float4();
    const Float4 shift = bias ? Float4::Load(call.bias.format, bias, first, end) : Float4();
#pragma unroll
    for (int i = 0; i < Float4::kCount; ++i) {
      result.at[i] = result.at[i] * inverse.prescale * inverse.factor;
      if (weight) result.at[i] *= gain.at[i] + call.weight_offset;
      if (bias) result.at[i] += shift.at[i];
    }
    return result;
  }
};

__global__ void Norm(const __grid_constant__ NormCall call, int64_t rows) {
  const int64_t length = call.Length();
  const int own = threadIdx.x * Float4::kCount, stride = blockDim.x * Float4::kCount;
  for (int64_t number = blockIdx.x * int64_t{blockDim.y} + threadIdx.y; number < rows;
       number += int64_t{gridDim.x} * blockDim.y) {
    Row row{call, call.x.Row(call.y, number), call.weight.Row(call.y, number),
            call.bias.Row(call.y, number), call.x.format};
    if (call.residual) {
      void* const sum = call.sum.At(number * length);
      const void* const residual = call.residual.Row(call.y, number);
      for (int64_t first = own; first < length; first += stride) {
        Float4 total = Float4::Load(row.format, row.x, first, length);
        const Float4 added = Float4::Load(call.residual.format, residual, first, length);
        for (int i = 0; i < Float4::kCount; ++i) total.at[i] += added.at[i];
        total.Store(call.sum.format, sum, first, length);
      }
      row.x = sum, row.format = call.sum.format;
    }
    if (call.normalise) {
      // Float64 holds the squares of any row.
      double squares = 0;
      for (int64_t first = own; first < length; first += stride) {
        for (const double value : Float4::Load(row.format, row.x, first, length).at)
          squares += value * value;
      }
      row.inverse = InverseRms::Of(ReduceRow(squares, Add()), length, call.eps);
    }
    __syncwarp();

    // A whole row's threads share one group, or each warp takes groups of its own.
    const int64_t groups = call.scales ? call.scales.Size(-1) : 1, size = length / groups;
    const int warps = groups > 1 ? blockDim.x / kWarpSize : 1, step = stride / warps;
    for (int64_t group = own / step; group < groups; group += warps) {
      const int64_t begin = group * size + own % step, end = (group + 1) * size;
      float scale = 1;
      if (call.scales) {
        float amax = 0;
        for (int64_t first = begin; first < end; first += step) {
          for (const float value : row.Result(first, end).at)
            amax = isfinite(value) ? fmaxf(amax, fabsf(value)) : amax;
        }
        amax = groups > 1 ? ReduceWarp(amax, Max()) : ReduceRow(amax, Max());
        scale = StoreScaleFor(amax, call.y.format, call.scales, number * groups + group);
      }
      const ScaleDivisor divisor(call, scale);
      for (int64_t first = begin; first < end; first += step) {
        Float4 result = row.Result(first, end);
        for (float& value : result.at) value = divisor.Divide(value);
        result.Store(call.y.format, call.y.At(number * length), first, end);
      }
    }
  }
}

__global__ void EncodeBlocks(const __grid_constant__ EncodeCall call, int64_t quads_in_row,
                             int64_t quads) {
  const int64_t height = call.codes.Size(-2), width = call.codes.Size(-1);
  for (int64_t number = blockIdx.x * int64_t{blockDim.x} + threadIdx.x; number < quads;
       number += int64_t{gridDim.x} * blockDim.x) {
    const int64_t row = Divide(number, quads_in_row),
                  first = (number - row * quads_in_row) * Float4::kCount;
    const int64_t entry = Divide(row, height);
    const int64_t matrix = call.scales.grid.BroadcastIndex(call.codes, call.codes.rank - 2, entry);
    const int64_t first_scale = call.scales.RowStart(matrix, row - entry * height);
    Float4 quad = Float4::Load(call.x.format, call.x.Row(call.codes, row), first, width);
    for (int i = 0; i < Float4::kCount; ++i) {
      quad.at[i] /= LoadScale(call.scales.grid, first_scale + Divide(Min(first + i, width - 1),
                                                                     call.scales.block_columns));
    }
    quad.Store(call.codes.format, call.codes.At(row * width), first, width);
  }
}

}  // namespace

void LaunchNorm(cudaStream_t stream, const NormCall& call) {
  const dim3 threads = call.Length() <= 1024
                           ? dim3(kWarpSize, 4)
                           : dim3(kWarpSize * (call.Length() < 16384 ? 8 : kMaxWarps));
  Norm<<<GridFor(CeilDiv(call.Rows(), threads.y)), threads, 0, stream>>>(call, call.Rows());
}

void LaunchEncode(cudaStream_t stream, const EncodeCall& call) {
  constexpr int kThreads = 256;
  const int64_t quads_in_row = CeilDiv(call.codes.Size(-1), Float4::kCount);
  const int64_t quads = call.codes.Count(call.codes.rank - 1) * quads_in_row;
  EncodeBlocks<<<GridFor(CeilDiv(quads, kThreads)), kThreads, 0, stream>>>(call, quads_in_row,
                                                                           quads);
}

}  // namespace jaxops

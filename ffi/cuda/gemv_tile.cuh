// What the gemv kernels share: the call's sizes, a block's part of it, and the decoding of codes.
#pragma once

#include "cuda/kernels.h"
#include "cuda/packets.cuh"

namespace jaxops {
namespace {

constexpr int kPacket = 16;

// The call, with the sizes that the inner loops need worked out once on the host.
struct Params {
  GemvCall call;
  int64_t outputs, terms, matrices, tiles, splits, terms_per_split, blocks, scale_rows,
      scale_columns;
  int vectors;
  // Whether the scales vary along the summed axis. If not, they go on the finished sums.
  bool scales_terms;
};

// Where an entry of the batch starts in `a`, in `x` and in the scales.
struct Offsets {
  int64_t a = 0, x = 0, scales = 0;
};

__device__ __noinline__ Offsets OffsetsOf(const Params& params, int64_t entry) {
  const GemvCall& call = params.call;
  return {
      call.MatrixIndex(call.a, entry) * params.outputs * params.terms,
      call.x.BroadcastIndex(call.result, call.BatchRank(), entry) * params.vectors * params.terms,
      call.MatrixIndex(call.scales.grid, entry) * params.scale_rows * params.scale_columns};
}

// Not inlined, so that this rare path takes no registers from the kernels' loops.
__device__ __noinline__ float RedoInFloat64(const Params& params, int64_t entry, int vector,
                                            int64_t output, int64_t begin, int64_t end) {
  return params.call.ProductInFloat64</*kOnlyFp8=*/true>(entry, vector, output, begin, end);
}

// A block's tile of outputs and its range of terms. Positions within a matrix are `Index`es.
template <typename Index>
struct BlockTile {
  Index entry = 0, split = 0, first_output, begin, end;
  const uint8_t* a;
  const char* x;
  int64_t first_scale;

  __device__ __forceinline__ BlockTile(const Params& params, Index number, int tile_outputs) {
    if (number >= params.tiles) {
      const Index rest = number / Index(params.tiles);
      number -= rest * params.tiles, entry = rest / Index(params.splits),
                                     split = rest - entry * params.splits;
    }
    first_output = number * tile_outputs;
    begin = Min(params.terms, split * params.terms_per_split),
    end = Min(params.terms, begin + params.terms_per_split);
    const Offsets offsets = entry == 0 && !params.call.index ? Offsets() : OffsetsOf(params, entry);
    a = static_cast<const uint8_t*>(params.call.a.data) + offsets.a;
    x = static_cast<const char*>(params.call.x.At(offsets.x)), first_scale = offsets.scales;
  }

  __device__ __forceinline__ int64_t ScaleRow(const Params& params, Index row) const {
    return first_scale + row / Index(params.call.scales.block_rows) * params.scale_columns;
  }

  __device__ __forceinline__ float Scale(const Params& params, Index row, Index column) const {
    return LoadScale(params.call.scales.grid,
                     ScaleRow(params, row) + column / Index(params.call.scales.block_columns));
  }

  // What the sum for an output is still to be multiplied by.
  __device__ __forceinline__ float OutputScale(const Params& params, Index output) const {
    if (!params.call.scales.grid || params.scales_terms || output >= params.outputs) return 1;
    return Scale(params, params.call.transpose ? 0 : output, params.call.transpose ? output : 0);
  }

  __device__ __forceinline__ void Store(const Params& params, int vector, Index output,
                                        float sum) const {
    if (vector >= params.vectors || output >= params.outputs) return;
    if (params.call.MayHaveOverflowed(sum))
      sum = RedoInFloat64(params, entry, vector, output, begin, end);
    if (!params.call.partials) return params.call.EpilogueOf(entry, vector)(output, sum);
    const int64_t row = (split * params.matrices + entry) * params.vectors + vector;
    static_cast<float*>(params.call.partials.data)[row * params.outputs + output] = sum;
  }
};

constexpr uint32_t kEachByte = 0x01010101;

template <Format kFormat>
__device__ __forceinline__ void Decode(const Words<kPacket / 4>& codes, float* values) {
#pragma unroll
  for (int word = 0; word < kPacket / 4; ++word)
    UnpackCodes<kFormat>(codes.at[word], values + 4 * word);
}

// Neighbouring blocks take one tile with different vectors, so it comes from memory once.
template <int kVectors>
__device__ __forceinline__ uint32_t VectorGroups(const Params& params) {
  return kVectors == 1 ? 1 : CeilDiv(params.vectors, kVectors);
}

}  // namespace
}  // namespace jaxops

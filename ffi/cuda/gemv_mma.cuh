// gemv along fp8 rows on the tensor cores, for up to eight 16-bit vectors in one pass.
#pragma once

#include "cuda/gemv_tile.cuh"

namespace jaxops {
namespace {

// The tile of `mma.m16n8k16`. Four neighbouring lanes hold rows `r` and `r + 8`, and vector `r`.
constexpr int kMmaRows = 16, kMmaVectors = 8, kLanesPerRow = 4;
// A step takes one packet in each of those lanes. The order of a sum's terms is free, so the
// packets go into the fragments as they were loaded.
constexpr int kMmaTerms = kLanesPerRow * kPacket;
constexpr int kMmaThreads = kMmaRows * kMmaVectors, kMmaWarps = kMmaThreads / kWarpSize;
// The neighbouring steps that a warp loads before it uses them.
constexpr int kMmaUnroll = 2;

// Whether the vectors have 16 bits and each step has one scale a row.
bool TakesMma(const Params& params) {
  return params.call.x.format != Format::kF32 &&
         (!params.scales_terms || params.call.scales.block_columns % kMmaTerms == 0);
}

// Both formats hold every decoded value exactly.
template <Format kHalf>
__device__ __forceinline__ uint32_t PackPair(const float* pair) {
  if constexpr (kHalf == Format::kF16)
    return BitCast<uint32_t>(__half2_raw(__floats2half2_rn(pair[0], pair[1])));
  return __byte_perm(__float_as_uint(pair[0]), __float_as_uint(pair[1]), 0x7632);
}

// Adds the products of four terms of two rows, and of a vector, from each lane.
template <Format kHalf>
__device__ __forceinline__ void Mma(const float* upper, const float* lower, const uint32_t* vector,
                                    float (&sums)[4]) {
#define JAXOPS_MMA(type)                                                                           \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                       \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                       \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                 \
      : "r"(PackPair<kHalf>(upper)), "r"(PackPair<kHalf>(lower)), "r"(PackPair<kHalf>(upper + 2)), \
        "r"(PackPair<kHalf>(lower + 2)), "r"(vector[0]), "r"(vector[1]))
  if constexpr (kHalf == Format::kF16)
    JAXOPS_MMA("f16");
  else
    JAXOPS_MMA("bf16");
#undef JAXOPS_MMA
}

// A block takes 16 rows, and its warps share their terms.
template <Format kFormat, Format kHalf>
__global__ void __launch_bounds__(kMmaThreads)
    AlongRowsWithMma(const __grid_constant__ Params params) {
  __shared__ float warp_sums[kMmaWarps][kMmaVectors][kMmaRows];
  const BlockTile<uint32_t> tile(params, blockIdx.x / VectorGroups<kMmaVectors>(params), kMmaRows);
  const int first_vector = blockIdx.x % VectorGroups<kMmaVectors>(params) * kMmaVectors;
  const int warp = threadIdx.x / kWarpSize, length = tile.end - tile.begin;
  const int own_row = threadIdx.x % kWarpSize / kLanesPerRow, place = threadIdx.x % kLanesPerRow;
  const uint8_t* rows[2];
  int64_t scale_rows[2] = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t row = Min(tile.first_output + own_row + 8 * half, params.outputs - 1);
    rows[half] = tile.a + row * params.terms + tile.begin;
    if (params.scales_terms) scale_rows[half] = tile.ScaleRow(params, row);
  }
  const uint16_t* const vector = reinterpret_cast<const uint16_t*>(tile.x) + tile.begin +
                                 min(first_vector + own_row, params.vectors - 1) * params.terms;

  float sums[4] = {};
  uint32_t nans[2] = {};
  constexpr int kWarpTerms = kMmaUnroll * kMmaTerms;
  for (int first = warp * kWarpTerms; first < length; first += kMmaWarps * kWarpTerms) {
    // Past the row's end, codes and vectors stay zero.
    Words<kPacket / 4> codes[kMmaUnroll][2] = {};
    Words<kPacket / 2> factors[kMmaUnroll] = {};
    float scales[kMmaUnroll][2];
#pragma unroll
    for (int step = 0; step < kMmaUnroll; ++step) {
      const int at = first + step * kMmaTerms + place * kPacket;
      if (at >= length) continue;
      factors[step] = LoadAligned<kPacket / 2>(vector + at);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        codes[step][half] = LoadAligned<kPacket / 4>(rows[half] + at);
    }
#pragma unroll
    for (int step = 0; step < kMmaUnroll; ++step) {
      scales[step][0] = scales[step][1] = 1;
      if (!params.scales_terms || first + step * kMmaTerms >= length) continue;
      const uint32_t block = (tile.begin + first + step * kMmaTerms) /
                             uint32_t(params.call.scales.block_columns);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        scales[step][half] = LoadScale(params.call.scales.grid, scale_rows[half] + block);
    }
#pragma unroll
    for (int step = 0; step < kMmaUnroll; ++step) {
      // The tensor cores truncate, so each step starts a chain of its own.
      float values[2][kPacket], step_sums[4] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Decode<kFormat>(codes[step][half], values[half]);
#pragma unroll
        for (const uint32_t word : codes[step][half].at)
          nans[half] |= Fp8NanFlags<kFormat>(word, kEachByte);
      }
#pragma unroll
      for (int at = 0; at < kPacket; at += 4)
        Mma<kHalf>(values[0] + at, values[1] + at, factors[step].at + at / 2, step_sums);
#pragma unroll
      for (int at = 0; at < 4; ++at) sums[at] += step_sums[at] * scales[step][at / 2];
    }
  }
#pragma unroll
  for (int at = 0; at < 4; ++at) {
    // A NaN in any lane of a row spoils that row's sums in all of them.
    const uint32_t lanes = __ballot_sync(~0u, nans[at / 2] & kEachByte << 7);
    const bool has_nan = lanes >> own_row * kLanesPerRow & ((1 << kLanesPerRow) - 1);
    warp_sums[warp][2 * place + at % 2][own_row + 8 * (at / 2)] = has_nan ? NAN : sums[at];
  }
  __syncthreads();
  const int row = threadIdx.x % kMmaRows, own_vector = threadIdx.x / kMmaRows;
  float sum = 0;
  for (const auto& each : warp_sums) sum += each[own_vector][row];
  const uint32_t output = tile.first_output + row;
  tile.Store(params, first_vector + own_vector, output,
             sum * FloatTraits<kFormat>::kHalfScale * tile.OutputScale(params, output));
}

}  // namespace
}  // namespace jaxops

// gemv on fp8 matrices, with the scales applied in registers.
#include "cuda/gemv_mma.cuh"
#include "cuda/gemv_tile.cuh"

namespace jaxops {
namespace {

constexpr int kThreads = 128;

constexpr int kRows = 4;

// A warp takes four rows, and each thread `kUnroll` packets of 16 terms of each at a time.
template <Format kFormat, int kVectors, int kUnroll>
__global__ void __launch_bounds__(kWarpSize) AlongRows(const __grid_constant__ Params params) {
  constexpr int kStride = kWarpSize * kPacket;
  const BlockTile<uint32_t> tile(params, blockIdx.x / VectorGroups<kVectors>(params), kRows);
  const int first_vector = blockIdx.x % VectorGroups<kVectors>(params) * kVectors;
  const Format x_format = params.call.x.format;
  const int length = tile.end - tile.begin;
  const uint8_t* rows[kRows];
  const char* vectors[kVectors];
  int64_t scale_rows[kRows] = {};
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const uint32_t row = Min(tile.first_output + r, params.outputs - 1);
    rows[r] = tile.a + row * params.terms + tile.begin;
    if (params.scales_terms) scale_rows[r] = tile.ScaleRow(params, row);
  }
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    vectors[v] = tile.x + (min(first_vector + v, params.vectors - 1) * params.terms + tile.begin) *
                              SizeOf(x_format);
  }
  const uint32_t own_output = tile.first_output + threadIdx.x / kVectors % kRows;
  const float output_scale = tile.OutputScale(params, own_output);

  float sums[kRows][kVectors] = {};
  uint32_t nans[kRows] = {};
  for (int first = threadIdx.x * kPacket; first < length; first += kUnroll * kStride) {
    Words<kPacket / 4> codes[kUnroll][kRows];
    WidePacket<kPacket> packets[kUnroll][kVectors];
    float scales[kUnroll][kRows];
#pragma unroll
    for (int step = 0; step < kUnroll; ++step) {
      const uint32_t at = min(first + step * kStride, length - kPacket);
#pragma unroll
      for (int r = 0; r < kRows; ++r)
        codes[step][r] = LoadAligned<kPacket / 4>(rows[r] + at), scales[step][r] = 1;
#pragma unroll
      for (int v = 0; v < kVectors; ++v)
        packets[step][v].Load(x_format, vectors[v] + at * SizeOf(x_format));
    }
#pragma unroll
    for (int step = 0; step < kUnroll && params.scales_terms; ++step) {
      const uint32_t term = tile.begin + min(first + step * kStride, length - kPacket);
      const uint32_t block = term / uint32_t(params.call.scales.block_columns);
#pragma unroll
      for (int r = 0; r < kRows; ++r)
        scales[step][r] = LoadScale(params.call.scales.grid, scale_rows[r] + block);
    }
#pragma unroll
    for (int step = 0; step < kUnroll; ++step) {
      if (first + step * kStride >= length) break;
      float factors[kVectors][kPacket];
#pragma unroll
      for (int v = 0; v < kVectors; ++v) packets[step][v].Unpack(x_format, factors[v]);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        float values[kPacket];
        Decode<kFormat>(codes[step][r], values);
#pragma unroll
        for (const uint32_t word : codes[step][r].at)
          nans[r] |= Fp8NanFlags<kFormat>(word, kEachByte);
#pragma unroll
        for (int v = 0; v < kVectors; ++v) {
          float dot = values[0] * factors[v][0];
#pragma unroll
          for (int at = 1; at < kPacket; ++at) dot += values[at] * factors[v][at];
          sums[r][v] += dot * scales[step][r];
        }
      }
    }
  }
  float own_sum = 0;
#pragma unroll
  for (int at = 0; at < kRows * kVectors; ++at) {
    const int r = at / kVectors;
    const float sum = ReduceWarp(nans[r] & kEachByte << 7 ? NAN : sums[r][at % kVectors], Add());
    if (threadIdx.x == at) own_sum = sum * FloatTraits<kFormat>::kHalfScale * output_scale;
  }
  if (threadIdx.x < kRows * kVectors)
    tile.Store(params, first_vector + threadIdx.x % kVectors, own_output, own_sum);
}

constexpr int kColumnThreads = kBlockColumns / kPacket;
// A block has one thread for each column, so that each can finish one sum.
constexpr int kRowThreads = kBlockColumns / kColumnThreads;

// A block takes 16 packets of 16 columns, and each thread every sixteenth row of one packet.
template <Format kFormat, int kVectors, int kUnroll>
__global__ void __launch_bounds__(kBlockColumns)
    DownColumns(const __grid_constant__ Params params) {
  __shared__ float factors[kMaxTermsDownColumn][kVectors];
  __shared__ float row_sums[kRowThreads][kBlockColumns + 1];
  const BlockTile<uint32_t> tile(params, blockIdx.x / VectorGroups<kVectors>(params),
                                 kBlockColumns);
  const int first_vector = blockIdx.x % VectorGroups<kVectors>(params) * kVectors;
  const int thread = threadIdx.y * kColumnThreads + threadIdx.x, length = tile.end - tile.begin;
  for (int row = thread; row < length; row += kBlockColumns) {
    for (int v = 0; v < kVectors; ++v) {
      const int64_t vector = min(first_vector + v, params.vectors - 1);
      factors[row][v] =
          LoadWide(params.call.x.format, tile.x, vector * params.terms + tile.begin + row);
    }
  }
  // Threads past the last column repeat it, and their sums are dropped.
  const uint32_t column = Min(tile.first_output + threadIdx.x * kPacket, params.outputs - kPacket);
  const uint32_t block = column / uint32_t(params.call.scales.block_columns);
  const uint8_t* const top = tile.a + tile.begin * params.outputs + column;
  const float output_scale = tile.OutputScale(params, tile.first_output + thread);
  __syncthreads();

  float sums[kVectors][kPacket] = {};
  uint32_t nans[kPacket / 4] = {};
  for (int first = threadIdx.y; first < length; first += kUnroll * kRowThreads) {
    Words<kPacket / 4> codes[kUnroll];
    float scales[kUnroll];
#pragma unroll
    for (int step = 0; step < kUnroll; ++step) {
      codes[step] = LoadAligned<kPacket / 4>(top + min(first + step * kRowThreads, length - 1) *
                                                       params.outputs);
    }
#pragma unroll
    for (int step = 0; step < kUnroll; ++step) {
      const uint32_t row = tile.begin + min(first + step * kRowThreads, length - 1);
      scales[step] = params.scales_terms
                         ? LoadScale(params.call.scales.grid, tile.ScaleRow(params, row) + block)
                         : 1;
    }
#pragma unroll
    for (int step = 0; step < kUnroll; ++step) {
      if (first + step * kRowThreads >= length) break;
      float values[kPacket];
      Decode<kFormat>(codes[step], values);
#pragma unroll
      for (int word = 0; word < kPacket / 4; ++word)
        nans[word] |= Fp8NanFlags<kFormat>(codes[step].at[word], kEachByte);
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const float factor = factors[first + step * kRowThreads][v] * scales[step];
#pragma unroll
        for (int at = 0; at < kPacket; ++at) sums[v][at] += values[at] * factor;
      }
    }
  }
  __shared__ float totals[kVectors][kBlockColumns];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
#pragma unroll
    for (int at = 0; at < kPacket; ++at) {
      row_sums[threadIdx.y][threadIdx.x * kPacket + at] =
          nans[at / 4] >> 8 * (at % 4) & 0x80 ? NAN : sums[v][at];
    }
    __syncthreads();
    float sum = 0;
    for (int part = 0; part < kRowThreads; ++part) sum += row_sums[part][thread];
    totals[v][thread] = sum * FloatTraits<kFormat>::kHalfScale * output_scale;
    __syncthreads();
  }
#pragma unroll 1
  for (int v = 0; v < kVectors; ++v)
    tile.Store(params, first_vector + v, tile.first_output + thread, totals[v][thread]);
}

// For rows that wide loads cannot take, or scales that change within a packet: element by element.
// A block takes 32 outputs down columns, and one output along a row.
__global__ void __launch_bounds__(kThreads) AnyShape(const __grid_constant__ Params params) {
  __shared__ double thread_sums[kThreads];
  const bool transpose = params.call.transpose;
  const int tile_outputs = transpose ? kWarpSize : 1, term_threads = kThreads / tile_outputs;
  for (int64_t number = blockIdx.x; number < params.blocks; number += gridDim.x) {
    const BlockTile<int64_t> tile(params, number, tile_outputs);
    const int64_t output = tile.first_output + threadIdx.x % tile_outputs;
    for (int v = 0; v < params.vectors; ++v) {
      double sum = 0;
      for (int64_t term = tile.begin + threadIdx.x / tile_outputs;
           term < tile.end && output < params.outputs; term += term_threads) {
        const int64_t row = transpose ? term : output, column = transpose ? output : term;
        const float value = LoadElement(params.call.a.format, tile.a,
                                        row * (transpose ? params.outputs : params.terms) + column);
        sum += (params.scales_terms ? value * tile.Scale(params, row, column) : value) *
               LoadWide(params.call.x.format, tile.x, v * params.terms + term);
      }
      thread_sums[threadIdx.x] = sum;
      __syncthreads();
      if (threadIdx.x < tile_outputs) {
        for (int other = 1; other < term_threads; ++other)
          sum += thread_sums[threadIdx.x + other * tile_outputs];
        tile.Store(params, v, output, sum * tile.OutputScale(params, output));
      }
      __syncthreads();
    }
  }
}

// Each warp adds up every eighth partial sum of 32 outputs.
constexpr int kSummingWarps = 8;

__global__ void SumPartials(const __grid_constant__ Params params, int64_t count) {
  __shared__ double warp_sums[kSummingWarps][kWarpSize];
  for (int64_t first = blockIdx.x * int64_t{kWarpSize}; first < count;
       first += gridDim.x * int64_t{kWarpSize}) {
    const int64_t at = first + threadIdx.x;
    double sum = 0;
#pragma unroll 4
    for (int64_t split = threadIdx.y; split < params.splits; split += kSummingWarps) {
      sum +=
          static_cast<const float*>(params.call.partials.data)[split * count + Min(at, count - 1)];
    }
    warp_sums[threadIdx.y][threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.y == 0 && at < count) {
      for (int warp = 1; warp < kSummingWarps; ++warp) sum += warp_sums[warp][threadIdx.x];
      const int64_t row = Divide(at, params.outputs), entry = Divide(row, params.vectors);
      params.call.EpilogueOf(entry, row - entry * params.vectors)(at - row * params.outputs, sum);
    }
    __syncthreads();
  }
}

bool TakesWideLoads(const Params& params) {
  const GemvCall& call = params.call;
  const uintptr_t addresses =
      reinterpret_cast<uintptr_t>(call.a.data) | reinterpret_cast<uintptr_t>(call.x.data);
  const bool packets_share_scales =
      !params.scales_terms || params.scale_columns == 1 || call.scales.block_columns % kPacket == 0;
  const bool fits_32_bits =
      call.result.Count(call.result.rank) * params.splits <= INT32_MAX && params.terms <= INT32_MAX;
  return addresses % kPacket == 0 && call.a.Size(-1) % kPacket == 0 && packets_share_scales &&
         fits_32_bits;
}

template <Format kFormat>
void Launch(cudaStream_t stream, Params params) {
  const auto launch = [&](auto kernel, int tile_outputs, int block_vectors, dim3 threads) {
    params.tiles = CeilDiv(params.outputs, tile_outputs),
    params.blocks = params.matrices * params.splits * params.tiles;
    kernel<<<GridFor(params.blocks * CeilDiv(params.vectors, block_vectors)), threads, 0, stream>>>(
        params);
  };
  const dim3 columns_by_rows(kColumnThreads, kRowThreads);
  if (!TakesWideLoads(params)) {
    launch(AnyShape, params.call.transpose ? kWarpSize : 1, kMaxVectors, kThreads);
  } else if (params.call.transpose && params.vectors == 1) {
    launch(DownColumns<kFormat, 1, 8>, kBlockColumns, 1, columns_by_rows);
  } else if (params.call.transpose) {
    launch(DownColumns<kFormat, kBlockVectors, 4>, kBlockColumns, kBlockVectors, columns_by_rows);
  } else if (params.vectors == 1) {
    launch(AlongRows<kFormat, 1, 2>, kRows, 1, kWarpSize);
  } else if (TakesMma(params) && params.call.x.format == Format::kBF16) {
    launch(AlongRowsWithMma<kFormat, Format::kBF16>, kMmaRows, kMmaVectors, kMmaThreads);
  } else if (TakesMma(params)) {
    launch(AlongRowsWithMma<kFormat, Format::kF16>, kMmaRows, kMmaVectors, kMmaThreads);
  } else {
    launch(AlongRows<kFormat, kBlockVectors, 1>, kRows, kBlockVectors, kWarpSize);
  }
}

}  // namespace

void LaunchGemv(cudaStream_t stream, const GemvCall& call) {
  const Array& grid = call.scales.grid;
  Params params{call, call.Outputs(), call.Terms(), call.Matrices()};
  params.vectors = call.Vectors();
  params.splits = call.partials ? call.partials.sizes[0] : 1;
  params.terms_per_split =
      RoundUp(CeilDiv(params.terms, params.splits), call.transpose ? kPacket : kMmaTerms);
  params.scale_rows = grid ? grid.Size(-2) : 1, params.scale_columns = grid ? grid.Size(-1) : 1;
  params.scales_terms = (call.transpose ? params.scale_rows : params.scale_columns) > 1;
  WithFloatFormat(call.a.format, [&](auto tag) {
    if constexpr (IsFp8(tag.value)) Launch<tag.value>(stream, params);
  });
  if (call.partials) {
    const int64_t count = call.result.Count(call.result.rank);
    SumPartials<<<GridFor(CeilDiv(count, kWarpSize)), dim3(kWarpSize, kSummingWarps), 0, stream>>>(
        params, count);
  }
}

}  // namespace jaxops

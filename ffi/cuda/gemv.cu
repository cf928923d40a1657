// gemv on fp8 matrices, with the scales applied in registers.
#include "cuda/kernels.h"
#include "cuda/runs.cuh"

namespace jaxops {
namespace {

constexpr int kThreads = 128;
constexpr int kRun = 16;

// The call, with the sizes that the inner loops need worked out once on the host.
struct Job {
  GemvCall call;
  int64_t outputs, terms, matrices, tiles, splits, share, blocks, scale_rows, scale_columns;
  int vectors;
  // If not, any scales belong to the outputs and go on the finished sums.
  bool scales_terms;
};

// Where an entry of the batch starts in `a`, in `x` and in the scales.
struct Offsets {
  int64_t a = 0, x = 0, scales = 0;
};

__device__ __noinline__ Offsets OffsetsOf(const Job& job, int64_t entry) {
  const GemvCall& call = job.call;
  return {call.Pick(call.a, entry) * job.outputs * job.terms,
          call.x.Follow(call.result, call.BatchRank(), entry) * job.vectors * job.terms,
          call.Pick(call.scales.grid, entry) * job.scale_rows * job.scale_columns};
}

// Not inlined, so that this rare path takes no registers from the kernels' loops.
__device__ __noinline__ float RedoInFloat64(const Job& job, int64_t entry, int vector,
                                            int64_t output, int64_t begin, int64_t end) {
  return job.call.ProductInFloat64(entry, vector, output, begin, end);
}

// A block's tile of outputs and its range of terms. Positions within a matrix are `Index`es.
template <typename Index>
struct Work {
  Index entry = 0, split = 0, first_output, begin, end;
  const uint8_t* a;
  const char* x;
  int64_t first_scale;

  __device__ __forceinline__ Work(const Job& job, Index number, int tile_outputs) {
    if (number >= job.tiles) {
      const Index rest = number / Index(job.tiles);
      number -= rest * job.tiles, entry = rest / Index(job.splits),
                                  split = rest - entry * job.splits;
    }
    first_output = number * tile_outputs;
    begin = Min(job.terms, split * job.share), end = Min(job.terms, begin + job.share);
    const Offsets offsets = entry == 0 && !job.call.index ? Offsets() : OffsetsOf(job, entry);
    a = static_cast<const uint8_t*>(job.call.a.data) + offsets.a;
    x = static_cast<const char*>(job.call.x.At(offsets.x)), first_scale = offsets.scales;
  }

  __device__ __forceinline__ int64_t ScaleRow(const Job& job, Index row) const {
    return first_scale + row / Index(job.call.scales.block_rows) * job.scale_columns;
  }

  __device__ __forceinline__ float Scale(const Job& job, Index row, Index column) const {
    return LoadScale(job.call.scales.grid,
                     ScaleRow(job, row) + column / Index(job.call.scales.block_columns));
  }

  // What the sum for an output is still to be multiplied by.
  __device__ __forceinline__ float OutputScale(const Job& job, Index output) const {
    if (!job.call.scales.grid || job.scales_terms || output >= job.outputs) return 1;
    return Scale(job, job.call.transpose ? 0 : output, job.call.transpose ? output : 0);
  }

  __device__ __forceinline__ void Emit(const Job& job, int vector, Index output, float sum) const {
    if (vector >= job.vectors || output >= job.outputs) return;
    if (job.call.MayHaveOverflowed(sum))
      sum = RedoInFloat64(job, entry, vector, output, begin, end);
    if (!job.call.partials) return job.call.FinisherOf(entry, vector)(output, sum);
    const int64_t row = (split * job.matrices + entry) * job.vectors + vector;
    static_cast<float*>(job.call.partials.data)[row * job.outputs + output] = sum;
  }
};

constexpr uint32_t kEachByte = 0x01010101;

template <Format kFormat>
__device__ __forceinline__ void Decode(const Words<kRun / 4>& codes, float* values) {
#pragma unroll
  for (int word = 0; word < kRun / 4; ++word)
    UnpackCodes<kFormat>(codes.at[word], values + 4 * word);
}

// Neighbouring blocks take one tile with different vectors, so it comes from memory once.
template <int kVectors>
__device__ __forceinline__ uint32_t VectorGroups(const Job& job) {
  return kVectors == 1 ? 1 : CeilDiv(job.vectors, kVectors);
}

constexpr int kRows = 4;

// A warp takes four rows, and each thread `kInFlight` runs of 16 terms of each at a time.
template <Format kFormat, int kVectors, int kInFlight>
__global__ void __launch_bounds__(kLanes) AlongRows(const __grid_constant__ Job job) {
  constexpr int kStride = kLanes * kRun;
  const Work<uint32_t> work(job, blockIdx.x / VectorGroups<kVectors>(job), kRows);
  const int first_vector = blockIdx.x % VectorGroups<kVectors>(job) * kVectors;
  const Format x_format = job.call.x.format;
  const int length = work.end - work.begin;
  const uint8_t* rows[kRows];
  const char* vectors[kVectors];
  int64_t scale_rows[kRows] = {};
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const uint32_t row = Min(work.first_output + r, job.outputs - 1);
    rows[r] = work.a + row * job.terms + work.begin;
    if (job.scales_terms) scale_rows[r] = work.ScaleRow(job, row);
  }
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    vectors[v] = work.x + (min(first_vector + v, job.vectors - 1) * job.terms + work.begin) *
                              SizeOf(x_format);
  }
  const uint32_t own_output = work.first_output + threadIdx.x / kVectors % kRows;
  const float output_scale = work.OutputScale(job, own_output);

  float sums[kRows][kVectors] = {};
  uint32_t nans[kRows] = {};
  for (int first = threadIdx.x * kRun; first < length; first += kInFlight * kStride) {
    Words<kRun / 4> codes[kInFlight][kRows];
    WideRun<kRun> runs[kInFlight][kVectors];
    float scales[kInFlight][kRows];
#pragma unroll
    for (int step = 0; step < kInFlight; ++step) {
      const uint32_t at = min(first + step * kStride, length - kRun);
#pragma unroll
      for (int r = 0; r < kRows; ++r)
        codes[step][r] = LoadAligned<kRun / 4>(rows[r] + at), scales[step][r] = 1;
#pragma unroll
      for (int v = 0; v < kVectors; ++v)
        runs[step][v].Load(x_format, vectors[v] + at * SizeOf(x_format));
    }
#pragma unroll
    for (int step = 0; step < kInFlight && job.scales_terms; ++step) {
      const uint32_t term = work.begin + min(first + step * kStride, length - kRun);
      const uint32_t block = term / uint32_t(job.call.scales.block_columns);
#pragma unroll
      for (int r = 0; r < kRows; ++r)
        scales[step][r] = LoadScale(job.call.scales.grid, scale_rows[r] + block);
    }
#pragma unroll
    for (int step = 0; step < kInFlight; ++step) {
      if (first + step * kStride >= length) break;
      float factors[kVectors][kRun];
#pragma unroll
      for (int v = 0; v < kVectors; ++v) runs[step][v].Unpack(x_format, factors[v]);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        float values[kRun];
        Decode<kFormat>(codes[step][r], values);
#pragma unroll
        for (const uint32_t word : codes[step][r].at)
          nans[r] |= Fp8NanFlags<kFormat>(word, kEachByte);
#pragma unroll
        for (int v = 0; v < kVectors; ++v) {
          float dot = values[0] * factors[v][0];
#pragma unroll
          for (int at = 1; at < kRun; ++at) dot += values[at] * factors[v][at];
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
    if (threadIdx.x == at) own_sum = sum * Narrow<kFormat>::kHalfUnit * output_scale;
  }
  if (threadIdx.x < kRows * kVectors)
    work.Emit(job, first_vector + threadIdx.x % kVectors, own_output, own_sum);
}

constexpr int kColumnThreads = 16;
constexpr int kRowThreads = 16;
constexpr int kWidth = kColumnThreads * kRun;

// A block takes 16 runs of 16 columns, and each thread every sixteenth row of one run.
template <Format kFormat, int kVectors, int kInFlight>
__global__ void __launch_bounds__(kWidth) DownColumns(const __grid_constant__ Job job) {
  __shared__ float factors[kMostDownColumn][kVectors];
  __shared__ float row_sums[kRowThreads][kWidth + 1];
  const Work<uint32_t> work(job, blockIdx.x / VectorGroups<kVectors>(job), kWidth);
  const int first_vector = blockIdx.x % VectorGroups<kVectors>(job) * kVectors;
  const int thread = threadIdx.y * kColumnThreads + threadIdx.x, length = work.end - work.begin;
  for (int row = thread; row < length; row += kWidth) {
    for (int v = 0; v < kVectors; ++v) {
      const int64_t vector = min(first_vector + v, job.vectors - 1);
      factors[row][v] = LoadWide(job.call.x.format, work.x, vector * job.terms + work.begin + row);
    }
  }
  // Threads past the last column repeat it, and their sums are dropped.
  const uint32_t column = Min(work.first_output + threadIdx.x * kRun, job.outputs - kRun);
  const uint32_t block = column / uint32_t(job.call.scales.block_columns);
  const uint8_t* const top = work.a + work.begin * job.outputs + column;
  const float output_scale = work.OutputScale(job, work.first_output + thread);
  __syncthreads();

  float sums[kVectors][kRun] = {};
  uint32_t nans[kRun / 4] = {};
  for (int first = threadIdx.y; first < length; first += kInFlight * kRowThreads) {
    Words<kRun / 4> codes[kInFlight];
    float scales[kInFlight];
#pragma unroll
    for (int step = 0; step < kInFlight; ++step) {
      codes[step] =
          LoadAligned<kRun / 4>(top + min(first + step * kRowThreads, length - 1) * job.outputs);
    }
#pragma unroll
    for (int step = 0; step < kInFlight; ++step) {
      const uint32_t row = work.begin + min(first + step * kRowThreads, length - 1);
      scales[step] =
          job.scales_terms ? LoadScale(job.call.scales.grid, work.ScaleRow(job, row) + block) : 1;
    }
#pragma unroll
    for (int step = 0; step < kInFlight; ++step) {
      if (first + step * kRowThreads >= length) break;
      float values[kRun];
      Decode<kFormat>(codes[step], values);
#pragma unroll
      for (int word = 0; word < kRun / 4; ++word)
        nans[word] |= Fp8NanFlags<kFormat>(codes[step].at[word], kEachByte);
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const float factor = factors[first + step * kRowThreads][v] * scales[step];
#pragma unroll
        for (int at = 0; at < kRun; ++at) sums[v][at] += values[at] * factor;
      }
    }
  }
  __shared__ float totals[kVectors][kWidth];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
#pragma unroll
    for (int at = 0; at < kRun; ++at) {
      row_sums[threadIdx.y][threadIdx.x * kRun + at] =
          nans[at / 4] >> 8 * (at % 4) & 0x80 ? NAN : sums[v][at];
    }
    __syncthreads();
    float sum = 0;
    for (int part = 0; part < kRowThreads; ++part) sum += row_sums[part][thread];
    totals[v][thread] = sum * Narrow<kFormat>::kHalfUnit * output_scale;
    __syncthreads();
  }
#pragma unroll 1
  for (int v = 0; v < kVectors; ++v)
    work.Emit(job, first_vector + v, work.first_output + thread, totals[v][thread]);
}

// For rows that wide loads cannot take, or scales that change within a run: element by element.
// A block takes 32 outputs down columns, and one output along a row.
__global__ void __launch_bounds__(kThreads) AnyShape(const __grid_constant__ Job job) {
  __shared__ double thread_sums[kThreads];
  const bool transpose = job.call.transpose;
  const int tile_outputs = transpose ? kLanes : 1, term_threads = kThreads / tile_outputs;
  for (int64_t number = blockIdx.x; number < job.blocks; number += gridDim.x) {
    const Work<int64_t> work(job, number, tile_outputs);
    const int64_t output = work.first_output + threadIdx.x % tile_outputs;
    for (int v = 0; v < job.vectors; ++v) {
      double sum = 0;
      for (int64_t term = work.begin + threadIdx.x / tile_outputs;
           term < work.end && output < job.outputs; term += term_threads) {
        const int64_t row = transpose ? term : output, column = transpose ? output : term;
        const float value = LoadElement(job.call.a.format, work.a,
                                        row * (transpose ? job.outputs : job.terms) + column);
        sum += (job.scales_terms ? value * work.Scale(job, row, column) : value) *
               LoadWide(job.call.x.format, work.x, v * job.terms + term);
      }
      thread_sums[threadIdx.x] = sum;
      __syncthreads();
      if (threadIdx.x < tile_outputs) {
        for (int other = 1; other < term_threads; ++other)
          sum += thread_sums[threadIdx.x + other * tile_outputs];
        work.Emit(job, v, output, sum * work.OutputScale(job, output));
      }
      __syncthreads();
    }
  }
}

// Each warp adds up every eighth partial sum of 32 outputs.
constexpr int kSummingWarps = 8;

__global__ void SumPartials(const __grid_constant__ Job job, int64_t count) {
  __shared__ double warp_sums[kSummingWarps][kLanes];
  for (int64_t first = blockIdx.x * int64_t{kLanes}; first < count;
       first += gridDim.x * int64_t{kLanes}) {
    const int64_t at = first + threadIdx.x;
    double sum = 0;
#pragma unroll 4
    for (int64_t split = threadIdx.y; split < job.splits; split += kSummingWarps) {
      sum += static_cast<const float*>(job.call.partials.data)[split * count + Min(at, count - 1)];
    }
    warp_sums[threadIdx.y][threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.y == 0 && at < count) {
      for (int warp = 1; warp < kSummingWarps; ++warp) sum += warp_sums[warp][threadIdx.x];
      const int64_t row = Divide(at, job.outputs), entry = Divide(row, job.vectors);
      job.call.FinisherOf(entry, row - entry * job.vectors)(at - row * job.outputs, sum);
    }
    __syncthreads();
  }
}

bool TakesWideLoads(const Job& job) {
  const GemvCall& call = job.call;
  const uintptr_t addresses =
      reinterpret_cast<uintptr_t>(call.a.data) | reinterpret_cast<uintptr_t>(call.x.data);
  const bool runs_share_scales =
      !job.scales_terms || job.scale_columns == 1 || call.scales.block_columns % kRun == 0;
  const bool fits_32_bits =
      call.result.Count(call.result.rank) * job.splits <= INT32_MAX && job.terms <= INT32_MAX;
  return addresses % kRun == 0 && call.a.Size(-1) % kRun == 0 && runs_share_scales && fits_32_bits;
}

template <Format kFormat>
void Launch(cudaStream_t stream, Job job) {
  const auto launch = [&](auto kernel, int tile_outputs, int block_vectors, dim3 threads) {
    job.tiles = CeilDiv(job.outputs, tile_outputs),
    job.blocks = job.matrices * job.splits * job.tiles;
    kernel<<<GridFor(job.blocks * CeilDiv(job.vectors, block_vectors)), threads, 0, stream>>>(job);
  };
  const dim3 columns_by_rows(kColumnThreads, kRowThreads);
  if (!TakesWideLoads(job)) {
    launch(AnyShape, job.call.transpose ? kLanes : 1, kMostVectors, kThreads);
  } else if (job.call.transpose && job.vectors == 1) {
    launch(DownColumns<kFormat, 1, 8>, kWidth, 1, columns_by_rows);
  } else if (job.call.transpose) {
    launch(DownColumns<kFormat, 4, 4>, kWidth, 4, columns_by_rows);
  } else if (job.vectors == 1) {
    launch(AlongRows<kFormat, 1, 2>, kRows, 1, kLanes);
  } else {
    launch(AlongRows<kFormat, 4, 1>, kRows, 4, kLanes);
  }
}

}  // namespace

void LaunchGemv(cudaStream_t stream, const GemvCall& call) {
  const Array& grid = call.scales.grid;
  Job job{call, call.Outputs(), call.Terms(), call.Matrices()};
  job.vectors = call.Vectors();
  job.splits = call.partials ? call.partials.sizes[0] : 1;
  job.share = RoundUp(CeilDiv(job.terms, job.splits), kRun);
  job.scale_rows = grid ? grid.Size(-2) : 1, job.scale_columns = grid ? grid.Size(-1) : 1;
  job.scales_terms = (call.transpose ? job.scale_rows : job.scale_columns) > 1;
  WithFloatFormat(call.a.format, [&](auto tag) {
    if constexpr (IsFp8(tag.value)) Launch<tag.value>(stream, job);
  });
  if (call.partials) {
    const int64_t count = call.result.Count(call.result.rank);
    SumPartials<<<GridFor(CeilDiv(count, kLanes)), dim3(kLanes, kSummingWarps), 0, stream>>>(job,
                                                                                             count);
  }
}

}  // namespace jaxops

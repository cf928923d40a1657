// gemv without a transpose: dot products of a few rows at a time with a few vectors at a time.
#include <atomic>
#include <vector>

#include "cpu/gemv.h"

namespace jaxops {
namespace {

// Float32 chains of 32 products and then of 16 such sums, under a float64 sum, meet the bound.
constexpr int64_t kSegment = 32 * kWidth;
constexpr int kSegmentsInChain = 16;
constexpr int64_t kTaskBytes = 32 << 10;
// Every tile height divides this.
constexpr int64_t kRowsInStep = 12;

bool HasShortBlocks(const BlockScales& scales) {
  return scales.grid && scales.grid.Size(-1) > 1 && scales.block_columns < 2 * kWidth;
}

// A tile's rows lie apart, since a core reads several long streams faster than one.
struct TileRows {
  int64_t first, stride, end;
};

template <typename Decode, int kRows, int kVectors>
JAXOPS_INLINE void DotTile(const Matrix& matrix, const float* x, bool scaled, TileRows tile,
                           int first_vector, float* products, int64_t products_stride) {
  constexpr Format kFormat = Decode::kFormat;
  const GemvCall& call = matrix.call;
  const int64_t terms = matrix.columns, block = scaled ? call.scales.block_columns : terms;
  // A tile that is not full repeats its last row or vector.
  const char* rows[kRows];
  const float* vectors[kVectors];
  int64_t first_scale[kRows] = {};
  for (int r = 0; r < kRows; ++r) {
    const int64_t row = Min(tile.first + r * tile.stride, tile.end - 1);
    rows[r] = matrix.Row<kFormat>(row);
    if (scaled) first_scale[r] = call.scales.RowStart(matrix.scale_matrix, row);
  }
  for (int v = 0; v < kVectors; ++v)
    vectors[v] = x + Min(first_vector + v, call.Vectors() - 1) * call.Terms();

  Decode decoder;
  double totals[kRows][kVectors] = {};
  for (int64_t at = 0, block_number = 0, block_end = block; at < terms;) {
    Floats chains[kRows][kVectors] = {};
    for (int segment = 0; segment < kSegmentsInChain && at < terms; ++segment) {
      Floats sums[kRows][kVectors] = {};
      const auto add = [&](auto load_row, auto load_vector) __attribute__((always_inline)) {
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r) {
          const auto values = load_row(rows[r] + at * SizeOf(kFormat));
#pragma GCC unroll 8
          for (int v = 0; v < kVectors; ++v) {
#pragma GCC unroll 4
            for (int part = 0; part < Decode::kParts; ++part)
              sums[r][v] += values[part] * load_vector(vectors[v] + at, part * kWidth);
          }
        }
      };
      const int64_t end = Min(Min(terms, block_end), at + kSegment);
      for (; at + Decode::kStep <= end; at += Decode::kStep) {
        for (int r = 0; r < kRows; ++r)
          __builtin_prefetch(rows[r] + at * SizeOf(kFormat) + kPrefetchBytes);
        add([&](const char* from) { return decoder.Load(from); },
            [](const float* from, int skip) { return Read<Floats>(from + skip); });
      }
      if (at < end) {
        // Interleaved vectors were padded to whole steps.
        const int count = Decode::kInterleaves ? Decode::kStep : end - at;
        add([&](const char* from) { return LoadPartOfStep(decoder, from, end - at); },
            [&](const float* from, int skip) {
              return (Floats)ReadFirst(from + skip, 4 * std::clamp(count - skip, 0, kWidth));
            });
        at = end;
      }
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        const float scale = scaled ? LoadScale(call.scales.grid, first_scale[r] + block_number) : 1;
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) chains[r][v] += sums[r][v] * scale;
      }
      if (at == block_end) block_end += block, ++block_number;
    }
    for (int r = 0; r < kRows; ++r) {
      for (int v = 0; v < kVectors; ++v) totals[r][v] += Sum(chains[r][v]);
    }
  }

  const float sum_scale = decoder.MissedNan() ? NAN : Decode::kSumScale;
  for (int64_t r = 0, row = tile.first; r < kRows && row < tile.end; ++r, row += tile.stride) {
    for (int v = 0; v < Min(kVectors, call.Vectors() - first_vector); ++v) {
      products[(first_vector + v) * products_stride + r * tile.stride] = totals[r][v] * sum_scale;
    }
  }
}

template <typename Decode, int kRows, int kVectors>
bool DotRows(const Matrix& matrix, int64_t begin, int64_t end) {
  const GemvCall& call = matrix.call;
  const BlockScales& scales = call.scales;
  // Scales that belong to columns go on the vectors, once for all these rows.
  const bool by_column = HasShortBlocks(scales) && scales.grid.Size(-2) == 1;
  std::vector<float> scaled_x(by_column ? call.Vectors() * matrix.columns : 0);
  for (size_t at = 0; at < scaled_x.size(); ++at) {
    scaled_x[at] = matrix.x[at] * scales.At(matrix.scale_matrix, 0, at % matrix.columns);
  }
  const float* const x = by_column ? scaled_x.data() : matrix.x;
  const bool scaled = IsFp8(Decode::kFormat) && scales.grid && !by_column;
  const int64_t count = end - begin, stride = CeilDiv(count, kRows);
  for (int at = 0; at < kPrefetchBytes; at += 64) {
    for (int r = 0; r < kRows; ++r)
      __builtin_prefetch(matrix.Row<Decode::kFormat>(begin + r * stride) + at);
  }
  const std::unique_ptr<float[]> products(new float[call.Vectors() * count]);
  for (int64_t row = 0; row < stride; ++row) {
    for (int vector = 0; vector < call.Vectors(); vector += kVectors) {
      DotTile<Decode, kRows, kVectors>(matrix, x, scaled, {begin + row, stride, end}, vector,
                                       &products[row], count);
    }
  }
  bool is_finite = true;
  for (int vector = 0; vector < call.Vectors(); ++vector)
    is_finite &= matrix.StoreResults(vector, {begin, end}, &products[vector * count]);
  return is_finite;
}

}  // namespace

bool GemvAlongRows(const Workers& workers, const GemvCall& call, bool shifts) {
  const int64_t step_bytes = kRowsInStep * call.Terms() * SizeOf(call.a.format);
  const int64_t task_rows = kRowsInStep * std::max<int64_t>(HasShortBlocks(call.scales) ? 64 : 1,
                                                            kTaskBytes / step_bytes);
  const int64_t parts = CeilDiv(call.Outputs(), task_rows);
  std::atomic<bool> is_finite = true;
  WithDecoder(call.a.format, shifts, [&]<typename Decode>(Decode) {
    constexpr int kRowsOfFour = kWidth == 16 ? 4 : 2;
    const auto dot = call.Vectors() == 1   ? DotRows<Decode, 4, 1>
                     : call.Vectors() == 2 ? DotRows<Decode, 4, 2>
                                           : DotRows<Decode, kRowsOfFour, 4>;
    workers.RunRanges(call.Matrices() * parts, MatrixBytes(call), [&](int64_t first, int64_t last) {
      for (int64_t entry = first / parts; entry * parts < last; ++entry) {
        const int64_t begin = std::max<int64_t>(0, first - entry * parts) * task_rows;
        const int64_t end = Min(call.Outputs(), (last - entry * parts) * task_rows);
        if (!dot(Matrix(call, entry, shifts), begin, end)) is_finite = false;
      }
    });
  });
  return is_finite;
}

}  // namespace jaxops

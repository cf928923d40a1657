// Transposed gemv: adds a few rows at a time, each times its factor, to a panel of sums in the
// cache.
#include <atomic>
#include <vector>

#include "cpu/gemv.h"

namespace jaxops {
namespace {

constexpr int kRows = 4;
// Float32 chains of 32 sums of four products, under a float64 sum, meet the bound.
constexpr int64_t kChainSteps = 32;
constexpr int64_t kChainRows = kChainSteps * kRows;
// A panel's sums fill half of a first-level cache.
constexpr int64_t kPanelSums = 4096;
constexpr int64_t kTargetTasks = 32;

// Adds `rows[r][column] * factors[vector][r]` to `sums[vector * stride + column]`.
template <typename Decode, int kKnownVectors>
JAXOPS_INLINE void AddRows(Decode& decoder, const char* const* rows, const float (*factors)[kRows],
                           int given_vectors, Range columns, int64_t ahead, float* __restrict sums,
                           int64_t stride) {
  constexpr Format kFormat = Decode::kFormat;
  const int vectors = kKnownVectors ? kKnownVectors : given_vectors;
  const auto add = [&](int64_t at, auto load, auto keep) __attribute__((always_inline)) {
    std::array<Floats, Decode::kParts> values[kRows];
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) values[r] = load(rows[r] + at * SizeOf(kFormat));
    for (int v = 0; v < vectors; ++v) {
#pragma GCC unroll 4
      for (int part = 0; part < Decode::kParts; ++part) {
        Floats sum = values[0][part] * factors[v][0];
#pragma GCC unroll 8
        for (int r = 1; r < kRows; ++r) sum += values[r][part] * factors[v][r];
        float* const to = sums + v * stride + at + part * kWidth;
        Write(to, Read<Floats>(to) + keep(sum, part));
      }
    }
  };
  int64_t at = columns.begin;
  for (; at + Decode::kStep <= columns.end; at += Decode::kStep) {
    for (int r = 0; r < kRows; ++r) __builtin_prefetch(rows[r] + at * SizeOf(kFormat) + ahead);
    add(
        at, [&](const char* from) { return decoder.Load(from); },
        [](Floats sum, int) { return sum; });
  }
  if (const int count = columns.end - at) {
    add(
        at, [&](const char* from) { return LoadPartOfStep(decoder, from, count); },
        [=](Floats sum, int part) {
          // The missing lanes may hold NaN, from zero times an infinite factor. Interleaved steps
          // are partial only at the panel's end, where the extra lanes are dropped anyway.
          return LaneNumbers() < (Decode::kInterleaves ? kWidth : count - part * kWidth) ? sum
                                                                                         : Floats();
        });
  }
}

// Gives `totals[vector][column]` for a panel of columns, over a range of rows.
template <typename Decode, int kKnownVectors>
void SumPanel(const Matrix& matrix, bool scaled, Range range, Range panel, double* totals) {
  constexpr Format kFormat = Decode::kFormat;
  static const float kZeros[kPanelSums] = {};
  const BlockScales& scales = matrix.call.scales;
  const int vectors = matrix.call.Vectors();
  const int64_t width = panel.end - panel.begin, terms = matrix.call.Terms();
  const int64_t block = scaled ? scales.block_columns : matrix.columns;
  const int64_t first_block = panel.begin / block;
  alignas(64) float sums[kPanelSums + Decode::kStep];
  // Each vector's sums start on a whole step, and a last part of one may add zeros past them.
  const int64_t padded = RoundUp(width, Decode::kStep);
  std::fill_n(totals, vectors * width, 0);

  // The rows of a step lie apart, since a core reads several streams faster than one.
  const int64_t stride = CeilDiv(range.end - range.begin, kRows), stop = range.begin + stride;
  const int64_t ahead = std::max<int64_t>(
      kPrefetchBytes, width < matrix.columns ? matrix.columns * SizeOf(kFormat) : 0);
  Decode decoder;
  for (int64_t first = range.begin; first < stop; first += kChainSteps) {
    std::fill_n(sums, vectors * padded + Decode::kStep, 0);
    for (int64_t row = first; row < Min(stop, first + kChainSteps); ++row) {
      const auto is_present = [&](int r) { return row + r * stride < range.end; };
      const char* rows[kRows];
      int64_t first_scale[kRows] = {};
      for (int r = 0; r < kRows; ++r) {
        rows[r] = is_present(r)
                      ? matrix.Row<kFormat>(row + r * stride) + panel.begin * SizeOf(kFormat)
                      : reinterpret_cast<const char*>(kZeros);
        if (scaled && is_present(r))
          first_scale[r] = scales.RowStart(matrix.scale_matrix, row + r * stride);
      }
      for (int64_t begin = 0, number = first_block; begin < width; ++number) {
        const int64_t end = Min(width, (number + 1) * block - panel.begin);
        float factors[kKnownVectors ? kKnownVectors : kMaxVectors][kRows];
        for (int r = 0; r < kRows; ++r) {
          const float scale =
              scaled && is_present(r) ? LoadScale(scales.grid, first_scale[r] + number) : 1;
          for (int v = 0; v < (kKnownVectors ? kKnownVectors : vectors); ++v) {
            factors[v][r] = is_present(r) ? matrix.x[v * terms + row + r * stride] * scale : 0;
          }
        }
        AddRows<Decode, kKnownVectors>(decoder, rows, factors, vectors, {begin, end}, ahead, sums,
                                       padded);
        begin = end;
      }
    }
    if (Decode::kInterleaves) TransposeEach<Decode::kParts, kWidth>(sums, vectors * padded);
    for (int v = 0; v < vectors; ++v) {
      for (int64_t at = 0; at < width; ++at) totals[v * width + at] += sums[v * padded + at];
    }
  }
  if (decoder.MissedNan()) std::fill_n(totals, vectors * width, NAN);
}

bool StorePanel(const Matrix& matrix, bool scaled, float sum_scale, Range panel,
                const double* totals) {
  const GemvCall& call = matrix.call;
  const int64_t width = panel.end - panel.begin;
  float products[kPanelSums];
  bool is_finite = true;
  for (int v = 0; v < call.Vectors(); ++v, totals += width) {
    if (scaled && call.scales.grid) {
      for (int64_t at = 0; at < width; ++at) {
        products[at] =
            totals[at] * sum_scale * call.scales.At(matrix.scale_matrix, 0, panel.begin + at);
      }
    } else {
      std::transform(totals, totals + width, products,
                     [=](double total) { return total * sum_scale; });
    }
    is_finite &= matrix.StoreResults(v, panel, products);
  }
  return is_finite;
}

}  // namespace

bool GemvDownColumns(const Workers& workers, const GemvCall& call, bool shifts) {
  const int vectors = call.Vectors();
  const int64_t outputs = call.Outputs(), terms = call.Terms();
  const int64_t max_width = kPanelSums / vectors / 128 * 128;
  const int64_t width = RoundUp(CeilDiv(outputs, CeilDiv(outputs, max_width)), 128);
  const int64_t panels = call.Matrices() * CeilDiv(outputs, width);
  // The cuts depend on the shape alone, so the number of threads changes no bit.
  const int64_t task_rows = RoundUp(CeilDiv(terms, CeilDiv(kTargetTasks, panels)), kChainRows);
  const int64_t parts = CeilDiv(terms, task_rows);
  const bool scales_rows = call.scales.grid && call.scales.grid.Size(-2) > 1;
  const std::unique_ptr<double[]> partials(
      new double[parts > 1 ? panels * parts * vectors * width : 0]);

  const auto columns_of = [&](int64_t panel) {
    const int64_t begin = panel % CeilDiv(outputs, width) * width;
    return Range{begin, Min(outputs, begin + width)};
  };
  std::atomic<bool> is_finite = true;
  WithDecoder(call.a.format, shifts, [&]<typename Decode>(Decode) {
    const auto store = [&](int64_t panel, const double* totals) {
      const Matrix matrix(call, panel / CeilDiv(outputs, width), shifts);
      if (!StorePanel(matrix, !scales_rows, Decode::kSumScale, columns_of(panel), totals))
        is_finite = false;
    };
    const auto sum_panel = vectors == 1 ? SumPanel<Decode, 1> : SumPanel<Decode, 0>;
    workers.Run(panels * parts, MatrixBytes(call), [&](int64_t task) {
      const int64_t panel = task / parts, begin = task % parts * task_rows;
      double own[kPanelSums];
      double* const totals = parts > 1 ? partials.get() + task * vectors * width : own;
      const Range rows{begin, Min(terms, begin + task_rows)};
      sum_panel(Matrix(call, panel / CeilDiv(outputs, width), shifts), scales_rows, rows,
                columns_of(panel), totals);
      if (parts == 1) store(panel, totals);
    });
    if (parts == 1) return;
    workers.Run(panels, 8 * panels * parts * vectors * width, [&](int64_t panel) {
      double* const totals = partials.get() + panel * parts * vectors * width;
      const int64_t count = vectors * (columns_of(panel).end - columns_of(panel).begin);
      for (int64_t part = 1; part < parts; ++part) {
        std::transform(totals, totals + count, totals + part * vectors * width, totals,
                       std::plus<>());
      }
      store(panel, totals);
    });
  });
  return is_finite;
}

}  // namespace jaxops

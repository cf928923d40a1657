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

bool ScalesEachRow(const BlockScales& scales) { return scales.grid && scales.grid.Size(-2) > 1; }

// Whether the block scales go on the rows as they are added, and not on the finished sums.
bool ScalesRows(const GemvCall& call) {
  return ScalesEachRow(call.scales) || call.zero_points.grid;
}

// The rows that are added at once. They start at the panel's first column.
struct Rows {
  const char* codes[kRows];
  RowScales scales[kRows];
};

// Adds `rows[r][column] * factors[vector][r]` to `sums[vector * stride + column]`. The columns
// count from `origin`, where the panel starts.
template <typename Method, int kKnownVectors>
JAXOPS_INLINE void AddRows(const Method& method, typename Method::Decode& decoder, const Rows& rows,
                           const float (*factors)[kRows], int given_vectors, int64_t origin,
                           Range columns, int64_t ahead, float* __restrict sums, int64_t stride) {
  using Decode = Method::Decode;
  // With one vector, it is cheaper to scale its factor than every part of a step.
  constexpr bool kScalesFactors = Method::kScalesSteps && kKnownVectors == 1;
  const int vectors = kKnownVectors ? kKnownVectors : given_vectors;
  const auto add = [&](int64_t at, auto load, auto keep) JAXOPS_INLINE_LAMBDA {
    const auto step_of = [&](int r) JAXOPS_INLINE_LAMBDA {
      const char* const from = rows.codes[r] + Decode::Bytes(at);
      return method.Step([&](auto... zero_point)
                             JAXOPS_INLINE_LAMBDA { return load(from, zero_point...); },
                         rows.scales[r], origin + at);
    };
    decltype(step_of(0)) steps[kRows];
    Floats scales[kRows];
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      steps[r] = step_of(r);
      scales[r] = method.StepScales(rows.scales[r], origin + at);
    }
#pragma GCC unroll 4
    for (int pair = 0; pair < Decode::kParts; pair += 2) {
      Floats values[kRows][2];
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        values[r][0] = steps[r][pair], values[r][1] = steps[r][pair + 1];
        if (Method::kScalesSteps && !kScalesFactors)
          values[r][0] *= scales[r], values[r][1] *= scales[r];
      }
      for (int v = 0; v < vectors; ++v) {
        const auto factor = [&](int r) JAXOPS_INLINE_LAMBDA {
          return kScalesFactors ? scales[r] * factors[v][r] : Splat(factors[v][r]);
        };
#pragma GCC unroll 2
        for (int part = 0; part < 2; ++part) {
          Floats sum = values[0][part] * factor(0);
#pragma GCC unroll 8
          for (int r = 1; r < kRows; ++r) sum += values[r][part] * factor(r);
          float* const to = sums + v * stride + at + (pair + part) * kWidth;
          Write(to, Read<Floats>(to) + keep(sum, pair + part));
        }
      }
    }
  };
  int64_t at = columns.begin;
  for (; at + Decode::kStep <= columns.end; at += Decode::kStep) {
    for (int r = 0; r < kRows; ++r) __builtin_prefetch(rows.codes[r] + Decode::Bytes(at) + ahead);
    add(
        at,
        [&](const char* from, auto... zero_point)
            JAXOPS_INLINE_LAMBDA { return decoder.Load(from, zero_point...); },
        [](Floats sum, int) { return sum; });
  }
  if (const int count = columns.end - at) {
    add(
        at,
        [&](const char* from, auto... zero_point)
            JAXOPS_INLINE_LAMBDA { return LoadPartOfStep(decoder, from, count, zero_point...); },
        [=](Floats sum, int part) {
          // The missing lanes may hold NaN, from zero times an infinite factor. Interleaved steps
          // are partial only at the panel's end, where the extra lanes are dropped anyway.
          return Decode::kInterleaves                    ? sum
                 : LaneNumbers() < count - part * kWidth ? sum
                                                         : Floats();
        });
  }
}

// Gives `totals[vector * stride + column]` for a panel of columns, over a range of rows. The
// columns are in the decoder's order, and the stride is whole steps.
template <typename Method, int kKnownVectors>
void SumPanel(const Method& method, const Matrix& matrix, bool scaled, Range range, Range panel,
              double* totals, int64_t stride) {
  using Decode = Method::Decode;
  static const float kZeros[kPanelSums] = {};
  const GemvCall& call = matrix.call;
  const int vectors = kKnownVectors ? kKnownVectors : call.Vectors();
  const int64_t width = panel.end - panel.begin, terms = call.Terms();
  const bool scales_runs = Method::kScalesRuns && Decode::kBits <= 8 && scaled;
  const int64_t first_block = scaled ? panel.begin / call.scales.block_columns : 0;
  const int64_t block = scales_runs ? call.scales.block_columns : matrix.columns;
  const int64_t first_run = scales_runs ? first_block : 0;
  // A last part of a step may add zeros past the sums.
  alignas(64) float sums[kPanelSums + Decode::kStep];
  std::fill_n(totals, vectors * stride, 0);

  // The rows of a step lie apart, since a core reads several streams faster than one.
  const int64_t apart = CeilDiv(range.end - range.begin, kRows), stop = range.begin + apart;
  // What follows a panel's part of a row is its part of the next row.
  const int64_t ahead = width < matrix.columns ? 2 * matrix.row_bytes : kPrefetchBytes;
  ScaleCursor cursors[kRows];
  for (int r = 0; r < kRows && scaled; ++r) {
    const int64_t first = range.begin + r * apart;
    cursors[r].Start(call, matrix.entry, {first, Min(range.end, first + apart)}, panel);
  }
  const bool has_row_factors = ScalesEachRow(call.tensor_scales);
  Decode decoder = method.decoder;
  for (int64_t first = range.begin; first < stop; first += kChainSteps) {
    std::fill_n(sums, vectors * stride + Decode::kStep, 0);
    for (int64_t top = first; top < Min(stop, first + kChainSteps); ++top) {
      Rows rows = {};
      float x[kKnownVectors ? kKnownVectors : kMaxVectors][kRows];
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        const bool is_present = top + r * apart < range.end;
        const int64_t row = Min(top + r * apart, range.end - 1);
        rows.codes[r] = is_present ? matrix.Row(row) + Decode::Bytes(panel.begin)
                                   : reinterpret_cast<const char*>(kZeros);
        if (Decode::kBits <= 8 && scaled) {
          rows.scales[r] = cursors[r].At(row);
        }
        rows.scales[r].first_block = first_block;
        const float row_factor = has_row_factors ? matrix.TensorScale(row) : 1;
        for (int v = 0; v < vectors; ++v)
          x[v][r] = is_present ? matrix.x[v * terms + row] * row_factor : 0;
      }
      for (int64_t begin = 0, number = first_run; begin < width; ++number) {
        const int64_t end = Min(width, (number + 1) * block - panel.begin);
        float factors[kKnownVectors ? kKnownVectors : kMaxVectors][kRows];
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r) {
          const float scale = scales_runs ? rows.scales[r].scales[number - first_block] : 1;
          for (int v = 0; v < vectors; ++v) factors[v][r] = x[v][r] * scale;
        }
        AddRows<Method, kKnownVectors>(method, decoder, rows, factors, vectors, panel.begin,
                                       {begin, end}, ahead, sums, stride);
        begin = end;
      }
    }
    for (int64_t at = 0; at < vectors * stride; ++at) totals[at] += sums[at];
  }
  if (decoder.MissedNan()) std::fill_n(totals, vectors * stride, NAN);
}

// What the code around `SumPanel` needs to know of a method.
struct PanelKernel {
  std::function<void(const Matrix&, Range rows, Range panel, double* totals, int64_t stride)> sum;
  // Puts whole steps of totals in the order of the columns. It is null if they are already.
  void (*put_in_order)(double*, int64_t);
  int step;
  float sum_scale;
};

// Applies the scales that all rows share, and stores the results.
bool StorePanel(const PanelKernel& kernel, const Matrix& matrix, Range panel, double* totals) {
  const GemvCall& call = matrix.call;
  const int64_t width = panel.end - panel.begin, stride = RoundUp(width, kernel.step);
  if (kernel.put_in_order) kernel.put_in_order(totals, call.Vectors() * stride);
  const double scale =
      double{kernel.sum_scale} * (ScalesEachRow(call.tensor_scales) ? 1 : matrix.TensorScale(0));
  float products[kPanelSums];
  bool is_finite = true;
  for (int v = 0; v < call.Vectors(); ++v, totals += stride) {
    if (call.scales.grid && !ScalesRows(call)) {
      for (int64_t at = 0; at < width; ++at)
        products[at] =
            totals[at] * scale * call.scales.At(matrix.scale_matrix, 0, panel.begin + at);
    } else {
      std::transform(totals, totals + width, products, [=](double total) { return total * scale; });
    }
    is_finite &= matrix.StoreResults(v, panel, products);
  }
  return is_finite;
}

bool ForAllPanels(const Workers& workers, const GemvCall& call, bool shifts,
                  const PanelKernel& kernel) {
  const int vectors = call.Vectors();
  const int64_t outputs = call.Outputs(), terms = call.Terms();
  // Every decoder's step divides 128.
  const int64_t max_width = kPanelSums / vectors / 128 * 128;
  const int64_t width = RoundUp(CeilDiv(outputs, CeilDiv(outputs, max_width)), 128);
  const int64_t panels = call.Matrices() * CeilDiv(outputs, width);
  // The cuts depend on the shape alone, so the number of threads changes no bit.
  const int64_t task_rows = RoundUp(CeilDiv(terms, CeilDiv(kTargetTasks, panels)), kChainRows);
  const int64_t parts = CeilDiv(terms, task_rows);
  const std::unique_ptr<double[]> partials(
      new double[parts > 1 ? panels * parts * vectors * width : 0]);

  const auto columns_of = [&](int64_t panel) {
    const int64_t begin = panel % CeilDiv(outputs, width) * width;
    return Range{begin, Min(outputs, begin + width)};
  };
  const auto stride_of = [&](int64_t panel) {
    return RoundUp(columns_of(panel).end - columns_of(panel).begin, kernel.step);
  };
  std::atomic<bool> is_finite = true;
  const auto store = [&](int64_t panel, double* totals) {
    const Matrix matrix(call, panel / CeilDiv(outputs, width), shifts);
    if (!StorePanel(kernel, matrix, columns_of(panel), totals)) is_finite = false;
  };
  workers.Run(panels * parts, MatrixBytes(call), [&](int64_t task) {
    const int64_t panel = task / parts, begin = task % parts * task_rows;
    double own[kPanelSums];
    double* const totals = parts > 1 ? partials.get() + task * vectors * width : own;
    const Range rows{begin, Min(terms, begin + task_rows)};
    kernel.sum(Matrix(call, panel / CeilDiv(outputs, width), shifts), rows, columns_of(panel),
               totals, stride_of(panel));
    if (parts == 1) store(panel, totals);
  });
  if (parts == 1) return is_finite;
  workers.Run(panels, 8 * panels * parts * vectors * width, [&](int64_t panel) {
    double* const totals = partials.get() + panel * parts * vectors * width;
    const int64_t count = vectors * stride_of(panel);
    for (int64_t part = 1; part < parts; ++part)
      std::transform(totals, totals + count, totals + part * vectors * width, totals,
                     std::plus<>());
    store(panel, totals);
  });
  return is_finite;
}

}  // namespace

bool GemvDownColumns(const Workers& workers, const GemvCall& call, bool shifts) {
  const bool scaled = ScalesRows(call);
  bool is_finite = true;
  WithMethod(call, shifts, scaled, [&]<typename Method>(const Method& method) {
    using Decode = Method::Decode;
    const auto sum_panel = call.Vectors() == 1 ? SumPanel<Method, 1> : SumPanel<Method, 0>;
    const auto sum = [&](const Matrix& matrix, Range rows, Range panel, double* totals,
                         int64_t stride) {
      sum_panel(method, matrix, scaled, rows, panel, totals, stride);
    };
    const auto put_in_order =
        Decode::kInterleaves ? TransposeEach<Decode::kParts, kWidth, double> : nullptr;
    is_finite =
        ForAllPanels(workers, call, shifts, {sum, put_in_order, Decode::kStep, Decode::kSumScale});
  });
  return is_finite;
}

}  // namespace jaxops

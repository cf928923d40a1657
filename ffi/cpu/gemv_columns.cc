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
// Every decoder's step divides this.
constexpr int kLongestStep = 128;
constexpr int64_t kTargetTasks = 32;

// What a vector multiplies the rows of a chain's steps by.
using Terms = float[kRows][kChainSteps];

// The rows that are added at once, from the panel's first column on.
struct Rows {
  const char* codes[kRows];
  RowScales scales[kRows];
};

// The float32 sums of a panel, as `sums[vector * stride + column]`. The columns are in the
// decoder's order, and the stride is whole steps.
struct Panel {
  Range columns;
  float* sums;
  int64_t stride;
  int vectors;
  // The width of the blocks if the inner loops apply their scales, or 0.
  int64_t block;
  int64_t first_block;
  int64_t prefetch_bytes;
  // For tall blocks, the columns' zero points in the order of the sums.
  const float* zero_points;
};

// Adds `rows[r][column] * x[vector][r][step]` to the sums of some of a panel's columns.
template <typename Method, int kKnownVectors>
JAXOPS_INLINE void AddRun(const Method& method, typename Method::Decode& decoder, const Rows& rows,
                          const Terms* x, int64_t step, const Panel& panel, Range columns,
                          float* __restrict sums) {
  using Decode = Method::Decode;
  // With one vector, it is cheaper to scale its factor than every part of a step.
  constexpr bool kScalesFactors = Method::kScalesSteps && kKnownVectors == 1;
  const int vectors = kKnownVectors ? kKnownVectors : panel.vectors;
  const int64_t origin = panel.columns.begin, stride = panel.stride;
  const auto add = [&](int64_t at, auto load, auto keep) JAXOPS_INLINE_LAMBDA {
    const auto step_of = [&](int r) JAXOPS_INLINE_LAMBDA {
      const char* const from = rows.codes[r] + Decode::Bytes(at);
      return method.Step([&](auto... zero_point)
                             JAXOPS_INLINE_LAMBDA { return load(from, zero_point...); },
                         rows.scales[r], origin + at, panel.first_block);
    };
    decltype(step_of(0)) steps[kRows];
    Floats scales[kRows];
    Unroll<kRows>([&](int r) JAXOPS_INLINE_LAMBDA {
      steps[r] = step_of(r);
      scales[r] = method.StepScales(rows.scales[r], origin + at, panel.first_block);
    });
#pragma GCC unroll 4
    for (int pair = 0; pair < Decode::kParts; pair += 2) {
      Floats values[kRows][2];
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        values[r][0] = steps[r][pair], values[r][1] = steps[r][pair + 1];
        if (Method::kScalesSteps && !kScalesFactors)
          values[r][0] *= scales[r], values[r][1] *= scales[r];
      }
#pragma GCC unroll 2
      for (int v = 0; v < vectors; ++v) {
        const auto factor = [&](int r) JAXOPS_INLINE_LAMBDA {
          return kScalesFactors ? scales[r] * x[v][r][step] : Splat(x[v][r][step]);
        };
#pragma GCC unroll 2
        for (int part = 0; part < 2; ++part) {
          Floats sum = Decode::EmptySum() + values[0][part] * factor(0);
#pragma GCC unroll 8
          for (int r = 1; r < kRows; ++r) sum += values[r][part] * factor(r);
          float* const to = sums + v * stride + at + (pair + part) * kWidth;
          Write(to, Read<Floats>(to) + keep(sum, pair + part));
        }
      }
    }
  };
  int64_t at = columns.begin;
  for (; at + (Decode::kInterleaves ? 1 : Decode::kStep) <= columns.end; at += Decode::kStep) {
    for (int r = 0; r < kRows; ++r)
      __builtin_prefetch(rows.codes[r] + Decode::Bytes(at) + panel.prefetch_bytes);
    add(
        at,
        [&](const char* from, auto... zero_point)
            JAXOPS_INLINE_LAMBDA { return decoder.Load(from, zero_point...); },
        [](Floats sum, int) { return sum; });
  }
  if constexpr (!Decode::kInterleaves) {
    const int count = columns.end - at;
    if (count == 0) return;
    // The missing lanes may hold NaN, from zero times an infinite factor.
    add(
        at,
        [&](const char* from) JAXOPS_INLINE_LAMBDA { return LoadPartOfStep(decoder, from, count); },
        [=](Floats sum, int part) {
          return LaneNumbers() < count - part * kWidth ? sum : Floats();
        });
  }
}

// The rows whose products one chain of float32 sums adds up. Step `s` has those at
// `first + s + r * apart`, where they are before `end`.
struct Chain {
  const Matrix& matrix;
  int64_t first, steps, apart, end;
  ScaleCursor* cursors;
  // One for each vector.
  Terms* x;
};

// Stands in for the rows that a step lacks. A real row might hold an infinity.
const float kZeros[kPanelSums] = {};

// Adds a chain's products to a panel's sums. Returns whether the decoder failed.
template <typename Method, int kKnownVectors>
bool AddChain(const Method& method, const Chain& given_chain, const Panel& given_panel) {
  using Decode = Method::Decode;
  // The compiler would load the originals again after each store to the sums.
  const Chain chain = given_chain;
  const Panel panel = given_panel;
  const int vectors = kKnownVectors ? kKnownVectors : panel.vectors;
  const int64_t width = panel.columns.end - panel.columns.begin;
  const bool scaled = Decode::kBits <= 8 && panel.block,
             scales_runs = Method::kScalesRuns && scaled;
  const int64_t first_end =
      scales_runs ? (panel.first_block + 1) * panel.block - panel.columns.begin : width;
  const Matrix matrix = chain.matrix;
  Decode decoder = method.decoder;
  for (int64_t step = 0; step < chain.steps; ++step) {
    Rows rows = {};
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const int64_t row = chain.first + step + r * chain.apart;
      rows.codes[r] = row < chain.end ? matrix.Row(row) + Decode::Bytes(panel.columns.begin)
                                      : reinterpret_cast<const char*>(kZeros);
      if (scaled) rows.scales[r] = chain.cursors[r].At(Min(row, chain.end - 1));
      if (Method::kByColumn) rows.scales[r].zero_points = panel.zero_points;
    }
    for (int64_t begin = 0, end = first_end, run = 0; begin < width;
         begin = end, end += panel.block, ++run) {
      // A run's scales go on a copy of the terms.
      const bool copies = kKnownVectors == 1 || scales_runs;
      Terms scaled_x[kKnownVectors ? kKnownVectors : kMaxVectors];
#pragma GCC unroll 1
      for (int v = 0; v < vectors && copies; ++v) {
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r)
          scaled_x[v][r][0] = chain.x[v][r][step] * (scales_runs ? rows.scales[r].scales[run] : 1);
      }
      AddRun<Method, kKnownVectors>(method, decoder, rows, copies ? scaled_x : chain.x,
                                    copies ? 0 : step, panel, {begin, Min(width, end)}, panel.sums);
    }
  }
  return decoder.Failed();
}

// What the code around `AddChain` needs to know of a method.
struct PanelKernel {
  std::function<bool(const Chain&, const Panel&)> add_chain;
  // Puts whole steps of totals in the order of the columns. It is null if they are already.
  void (*put_in_order)(double*, int64_t);
  // The reverse.
  Arrange* arrange;
  std::vector<LaneBlocks> map;
  int step;
  float scale_boost, sum_scale;
};

// Fills `chain.x`. It multiplies in the rows' tensor scales, and if asked their first block scales.
void GatherTerms(const Chain& chain, bool applies_scales) {
  const Matrix& matrix = chain.matrix;
  const int vectors = matrix.call.Vectors();
  const int64_t terms = matrix.call.Terms();
  const bool has_row_factors = ScalesEachRow(matrix.call.tensor_scales);
  for (int r = 0; r < kRows; ++r) {
    const int64_t first = chain.first + r * chain.apart;
    const int64_t present = std::clamp<int64_t>(chain.end - first, 0, chain.steps);
    alignas(64) float factors[kChainSteps];
    std::fill_n(factors, kChainSteps, 1);
    for (int64_t step = 0; step < present && applies_scales; ++step)
      factors[step] = *chain.cursors[r].At(first + step).scales;
    for (int64_t step = 0; step < present && has_row_factors; ++step)
      factors[step] *= matrix.TensorScale(first + step);
    for (int v = 0; v < vectors; ++v) {
      const FloatRowView x{const_cast<float*>(matrix.x + v * terms)};
      float* const to = chain.x[v][r];
      std::fill_n(to, kChainSteps, 0);
      ForEachVector(0, present, [&](int64_t step, auto lanes) {
        Write(to + step, x.Load(first + step, lanes) * Read<Floats>(factors + step));
      });
    }
  }
}

// Adds the products of some columns over a range of rows to float64 `totals`, which are laid out as
// a `Panel`'s sums. `tall` has the columns' scales, if the blocks are tall.
void AddRows(const PanelKernel& kernel, const Matrix& matrix, Range range, Range columns,
             RowScales tall, double* totals) {
  const GemvCall& call = matrix.call;
  const int vectors = call.Vectors();
  const int64_t width = columns.Size();
  const bool scaled = call.scales.grid && !tall.scales;
  // A row's only scale goes on the vectors' terms.
  const bool scales_columns = scaled && (call.scales.grid.Size(-1) > 1 || call.zero_points.grid);
  // A last part of a step may add zeros past the sums.
  alignas(64) float sums[kPanelSums + kLongestStep];
  const Panel panel{columns, sums, RoundUp(width, kernel.step), vectors,
                    scales_columns ? call.scales.block_columns : 0,
                    tall.scales ? columns.begin : columns.begin / call.scales.block_columns,
                    // What follows a panel's part of a row is its part of the next row.
                    width < matrix.columns ? matrix.row_bytes : kPrefetchBytes, tall.zero_points};
  const int64_t count = vectors * panel.stride;

  // The rows of a step lie apart, since a core reads several streams faster than one.
  const int64_t apart = CeilDiv(range.end - range.begin, kRows), stop = range.begin + apart;
  ScaleCursor cursors[kRows];
  for (int r = 0; r < kRows && scaled; ++r) {
    const int64_t first = range.begin + r * apart;
    cursors[r].Start(call, matrix.entry, {first, Min(range.end, first + apart)}, columns,
                     kernel.scale_boost);
  }
  for (int64_t at = 0; at < kPrefetchBytes && width == matrix.columns; at += 64) {
    for (int r = 0; r < kRows; ++r)
      __builtin_prefetch(matrix.a + (range.begin + r * apart) * matrix.row_bytes + at);
  }
  bool failed = false;
  alignas(64) Terms x[kMaxVectors];
  Chain chain{matrix, range.begin, 0, apart, range.end, cursors, x};
  for (; chain.first < stop; chain.first += kChainSteps) {
    chain.steps = Min(kChainSteps, stop - chain.first);
    GatherTerms(chain, scaled && !panel.block);
    std::fill_n(sums, count + kernel.step, 0);
    failed |= kernel.add_chain(chain, panel);
    for (int64_t first = 0; first < count; first += panel.stride) {
      for (int64_t at = 0; at < panel.stride; at += kWidth) {
        DoublePair sum = ToDoubles(Read<Floats>(sums + first + at));
        if (tall.scales) sum = sum * ToDoubles(Read<Floats>(tall.scales + at));
        WriteDoubles(totals + first + at, ReadDoubles(totals + first + at) + sum);
      }
    }
  }
  if (failed) std::fill_n(totals, count, NAN);
}

void SumPanel(const PanelKernel& kernel, const Matrix& matrix, Range rows, Range columns,
              double* totals) {
  const GemvCall& call = matrix.call;
  std::fill_n(totals, call.Vectors() * RoundUp(columns.Size(), kernel.step), 0);
  if (!HasTallBlocks(call)) return AddRows(kernel, matrix, rows, columns, {}, totals);
  ColumnScales scales(call, matrix.entry, rows, columns, kernel.step, kernel.map, kernel.arrange);
  scales.ForEachRowOfBlocks([&](Range own_rows, RowScales own) {
    AddRows(kernel, matrix, own_rows, columns, own, totals);
  });
}

// Applies the tensor scale, and stores the results.
bool StorePanel(const PanelKernel& kernel, const Matrix& matrix, Range panel, double* totals) {
  const GemvCall& call = matrix.call;
  const int64_t width = panel.end - panel.begin, stride = RoundUp(width, kernel.step);
  if (kernel.put_in_order) kernel.put_in_order(totals, call.Vectors() * stride);
  const double scale =
      double{kernel.sum_scale} * (ScalesEachRow(call.tensor_scales) ? 1 : matrix.TensorScale(0));
  float products[kPanelSums];
  bool is_finite = true;
  for (int v = 0; v < call.Vectors(); ++v, totals += stride) {
    std::transform(totals, totals + width, products, [=](double total) { return total * scale; });
    is_finite &= matrix.StoreResults({v, v + 1}, panel, products);
  }
  return is_finite;
}

bool ForAllPanels(const Workers& workers, const GemvCall& call, bool is_prepared,
                  const PanelKernel& kernel) {
  const int vectors = call.Vectors();
  const int64_t outputs = call.Outputs(), terms = call.Terms();
  const int64_t max_width = kPanelSums / vectors / kLongestStep * kLongestStep;
  const int64_t width = RoundUp(CeilDiv(outputs, CeilDiv(outputs, max_width)), kLongestStep);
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
  const PaddedRows padded(call, kernel.put_in_order ? kernel.step : 1);
  std::atomic<bool> is_finite = true;
  const auto store = [&](int64_t panel, double* totals) {
    const Matrix matrix(call, padded, panel / CeilDiv(outputs, width), is_prepared);
    if (!StorePanel(kernel, matrix, columns_of(panel), totals)) is_finite = false;
  };
  workers.Run(panels * parts, MatrixBytes(call), [&](int64_t task) {
    const int64_t panel = task / parts, begin = task % parts * task_rows;
    double own[kPanelSums];
    double* const totals = parts > 1 ? partials.get() + task * vectors * width : own;
    const Range rows{begin, Min(terms, begin + task_rows)};
    SumPanel(kernel, Matrix(call, padded, panel / CeilDiv(outputs, width), is_prepared), rows,
             columns_of(panel), totals);
    if (parts == 1) store(panel, totals);
  });
  if (parts == 1) return is_finite;
  workers.Run(panels, 8 * panels * parts * vectors * width, [&](int64_t panel) {
    double* const totals = partials.get() + panel * parts * vectors * width;
    const int64_t count =
        vectors * RoundUp(columns_of(panel).end - columns_of(panel).begin, kernel.step);
    for (int64_t part = 1; part < parts; ++part)
      std::transform(totals, totals + count, totals + part * vectors * width, totals,
                     std::plus<>());
    store(panel, totals);
  });
  return is_finite;
}

}  // namespace

bool GemvDownColumns(const Workers& workers, const GemvCall& call, bool is_prepared) {
  bool is_finite = true;
  const bool scaled = call.scales.grid && !HasTallBlocks(call);
  WithMethod(call, is_prepared, scaled, [&]<typename Method>(const Method& method) {
    using Decode = Method::Decode;
    static_assert(kLongestStep % Decode::kStep == 0);
    const auto add_chain = std::bind_front(
        call.Vectors() == 1 ? AddChain<Method, 1> : AddChain<Method, 0>, std::cref(method));
    const auto put_in_order =
        Decode::kInterleaves ? TransposeEach<Decode::kParts, kWidth, double> : nullptr;
    const auto arrange = Decode::kInterleaves ? Interleave<Decode::kParts> : nullptr;
    is_finite = ForAllPanels(workers, call, is_prepared,
                             {add_chain, put_in_order, arrange, MapColumns(call), Decode::kStep,
                              Method::kScaleBoost, Method::kSumScale});
  });
  return is_finite;
}

}  // namespace jaxops

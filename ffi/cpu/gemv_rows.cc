// gemv without a transpose: dot products of a few rows at a time with a few vectors at a time.
#include "cpu/gemv_rows.h"

#include <atomic>
#include <vector>

namespace jaxops {
namespace {

// Float32 chains of 32 products and then of 16 such sums, under a float64 sum, meet the bound.
constexpr int64_t kSegment = 32 * kWidth;
constexpr int kSegmentsInChain = 16;

// Copies of vectors, padded to whole steps and in the order in which a decoder gives its elements.
template <int kParts>
class ArrangedVectors {
 public:
  ArrangedVectors(int64_t count, int64_t terms, bool interleaves)
      : stride(RoundUp(terms, kParts * kWidth)),
        count_(count),
        terms_(terms),
        interleaves_(interleaves),
        storage_(count ? new Floats[count * stride / kWidth] : nullptr) {}

  void Fill(const float* vectors) {
    for (int64_t vector = 0; vector < count_; ++vector)
      std::fill(std::copy_n(vectors + vector * terms_, terms_, At(vector)), At(vector) + stride, 0);
    if (interleaves_) Interleave<kParts>(At(0), count_ * stride);
  }

  // With scales that are arranged in the same way.
  void FillScaled(ArrangedVectors& vectors, const float* scales) {
    for (int64_t vector = 0; vector < count_; ++vector)
      std::transform(scales, scales + stride, vectors.At(vector), At(vector), std::multiplies<>());
  }

  float* At(int64_t vector) { return reinterpret_cast<float*>(storage_.get()) + vector * stride; }

  const int64_t stride;

 private:
  int64_t count_, terms_;
  bool interleaves_;
  std::unique_ptr<Floats[]> storage_;
};

// A few rows and a few vectors. A tile that is not full repeats its last row or vector.
template <int kRows, int kVectors>
struct Tile {
  const char* rows[kRows];
  RowScales scales[kRows];
  const float* vectors[kVectors];
};

// Whether a step's scales go on its sums, which takes more registers, or on its elements.
constexpr bool ScalesStepSums(int vectors) { return vectors <= 2; }

// Adds the products of the step at column `at` to `sums`.
template <typename Method, int kRows, int kVectors>
JAXOPS_INLINE void AddStep(const Method& method, const Tile<kRows, kVectors>& tile, int64_t at,
                           auto load_row, auto load_vector, Floats (&sums)[kRows][kVectors]) {
  using Decode = Method::Decode;
  const auto step_of = [&](int r) JAXOPS_INLINE_LAMBDA {
    const char* const from = tile.rows[r] + Decode::Bytes(at);
    return method.Step([&](auto... zero_point)
                           JAXOPS_INLINE_LAMBDA { return load_row(from, zero_point...); },
                       tile.scales[r], at);
  };
  if constexpr (Decode::kGivesPairs) {
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const auto pairs = step_of(r);
      const Floats scales = method.StepScales(tile.scales[r], at);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        Floats sum = {};
#pragma GCC unroll 4
        for (int pair = 0; pair < 4; ++pair) {
          const Floats x = load_vector(tile.vectors[v] + at, 2 * pair * kWidth);
          AddPairProducts(sum, pairs[pair], (Words)x);
        }
        sums[r][v] += sum * scales;
      }
    }
  } else if constexpr (Decode::kParts == 2) {
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const auto values = step_of(r);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
#pragma GCC unroll 2
        for (int part = 0; part < 2; ++part)
          sums[r][v] += values[part] * load_vector(tile.vectors[v] + at, part * kWidth);
      }
    }
  } else {
    // Long steps go part by part. The registers cannot hold whole ones, and a core stalls on a long
    // chain of dependent instructions.
    constexpr bool kScalesSums = Method::kScalesSteps && ScalesStepSums(kVectors);
    decltype(step_of(0)) steps[kRows];
    Floats scales[kRows], step_sums[kRows][kVectors];
    Unroll<kRows>([&](int r) JAXOPS_INLINE_LAMBDA { steps[r] = step_of(r); });
    Unroll<Decode::kParts>([&](int part) JAXOPS_INLINE_LAMBDA {
      Unroll<kRows>([&](int r) JAXOPS_INLINE_LAMBDA {
        // Scales are fetched when they are first needed, to leave registers for the rest.
        if (part == (kScalesSums ? Decode::kParts - 1 : 0))
          scales[r] = method.StepScales(tile.scales[r], at);
        const Floats value =
            Method::kScalesSteps && !kScalesSums ? steps[r][part] * scales[r] : steps[r][part];
        Unroll<kVectors>([&](int v) JAXOPS_INLINE_LAMBDA {
          const Floats product = value * load_vector(tile.vectors[v] + at, part * kWidth);
          Floats sum = !kScalesSums ? sums[r][v] + product
                       : part == 0  ? Decode::EmptySum() + product
                                    : step_sums[r][v] + product;
          ComputeHere(sum);
          (kScalesSums ? step_sums : sums)[r][v] = sum;
          if (kScalesSums && part == Decode::kParts - 1) sums[r][v] += sum * scales[r];
        });
      });
    });
  }
}

// Adds the tile's products to `totals`, row by row. `block` is the width of the runs that share a
// scale, or 0.
template <typename Method, int kRows, int kVectors>
JAXOPS_INLINE void DotTile(const Method& method, typename Method::Decode& decoder,
                           const Tile<kRows, kVectors>& tile, int64_t terms, int64_t block,
                           Vector<double, 4> (&totals)[kRows * kVectors / 4]) {
  using Decode = Method::Decode;
  const bool scales_runs = Method::kScalesRuns && Decode::kBits <= 8 && block;
  // Where a step has its own sum of up to 8 products, a chain of 24 such sums is as accurate.
  constexpr bool kSumsSteps =
      Decode::kGivesPairs || (Method::kScalesSteps && ScalesStepSums(kVectors));
  constexpr int64_t kTerms = kSumsSteps ? 24 * Decode::kStep : kSegment;
  for (int64_t at = 0, block_number = 0, block_end = scales_runs ? block : terms; at < terms;) {
    Floats chains[kRows * kVectors] = {};
    for (int segment = 0; segment < kSegmentsInChain && at < terms; ++segment) {
      Floats sums[kRows][kVectors] = {};
      const int64_t end = Min(Min(terms, block_end), at + kTerms);
      for (; at + Decode::kStep <= end; at += Decode::kStep) {
        for (int r = 0; r < kRows; ++r)
          __builtin_prefetch(tile.rows[r] + Decode::Bytes(at) + kPrefetchBytes);
        AddStep(
            method, tile, at,
            [&](const char* from, auto... zero_point)
                JAXOPS_INLINE_LAMBDA { return decoder.Load(from, zero_point...); },
            [](const float* from, int skip)
                JAXOPS_INLINE_LAMBDA { return Read<Floats>(from + skip); },
            sums);
      }
      if constexpr (!Decode::kInterleaves) {
        if (at < end) {
          const int count = end - at;
          AddStep(
              method, tile, at,
              [&](const char* from)
                  JAXOPS_INLINE_LAMBDA { return LoadPartOfStep(decoder, from, count); },
              [&](const float* from, int skip) JAXOPS_INLINE_LAMBDA {
                return (Floats)ReadFirst(from + skip, 4 * std::clamp(count - skip, 0, kWidth));
              },
              sums);
          at = end;
        }
      }
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        const float scale = scales_runs ? tile.scales[r].scales[block_number] : 1;
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) chains[r * kVectors + v] += sums[r][v] * scale;
      }
      if (at == block_end) block_end += block, ++block_number;
    }
#pragma GCC unroll 4
    for (int four = 0; four < kRows * kVectors / 4; ++four)
      totals[four] += __builtin_convertvector(SumEachOfFour(&chains[4 * four]), Vector<double, 4>);
  }
}

// Vectors of float32, `stride` apart.
struct Vectors {
  const float* first;
  int64_t stride;
  // For tall blocks, the columns' zero points in the same order.
  const float* zero_points = nullptr;
};

// Gives `products[vector][row]` for a range of rows.
template <typename Method, int kRows, int kVectors>
void DotRows(const Method& method, const Matrix& matrix, Vectors x, bool scaled, Range range,
             float* products) {
  const GemvCall& call = matrix.call;
  const int vectors = call.Vectors();
  const int64_t terms = matrix.columns;
  const int64_t length =
      Method::Decode::kInterleaves ? RoundUp(terms, Method::Decode::kStep) : terms;
  const int64_t block = !scaled                         ? 0
                        : call.scales.grid.Size(-1) > 1 ? call.scales.block_columns
                                                        : length;
  RowStreams<kRows> streams(matrix, range, scaled, Method::kScaleBoost);
  for (int64_t number = 0; number < streams.tiles; ++number) {
    Tile<kRows, kVectors> tile = {};
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const int64_t row = streams.Row(number, r);
      tile.rows[r] = matrix.Row(row);
      if (Method::Decode::kBits <= 8 && scaled) tile.scales[r] = streams.cursors[r].At(row);
      if (Method::kByColumn) tile.scales[r].zero_points = x.zero_points;
    }
    for (int vector = 0; vector < vectors; vector += kVectors) {
      for (int v = 0; v < kVectors; ++v)
        tile.vectors[v] = x.first + Min(vector + v, vectors - 1) * x.stride;
      auto decoder = method.decoder;
      Vector<double, 4> totals[kRows * kVectors / 4] = {};
      DotTile(method, decoder, tile, length, block, totals);
      const double sum_scale = decoder.Failed() ? NAN : Method::kSumScale;
      // Repeats of the last row or vector store the same product again.
#pragma GCC unroll 16
      for (int at = 0; at < kRows * kVectors; ++at) {
        const int64_t row = streams.Row(number, at / kVectors) - range.begin;
        products[Min(vector + at % kVectors, vectors - 1) * range.Size() + row] =
            __builtin_convertvector(totals[at / 4] * sum_scale, Vector<float, 4>)[at % 4];
      }
    }
  }
}

// Calls `dot(matrix, x, rows, products)` on all rows of all matrices, and stores the results.
template <int kParts>
bool ForAllRows(const Workers& workers, const GemvCall& call, bool is_prepared, bool interleaves,
                const std::function<void(const Matrix&, Vectors, Range, float*)>& dot) {
  const bool scales_vectors = HasTallBlocks(call);
  const int64_t terms = call.Terms();
  // Vectors that all matrices share are arranged once, and others as their matrix comes up.
  const bool arranges = interleaves || scales_vectors;
  const bool is_shared = call.x.Count(call.BatchRank()) == 1;
  ArrangedVectors<kParts> shared(arranges && is_shared ? call.Vectors() : 0, terms, interleaves);
  shared.Fill(static_cast<const float*>(call.x.data));
  const PaddedRows padded(call, interleaves ? kParts * kWidth : 1);

  std::atomic<bool> is_finite = true;
  const auto multiply = [&](const Matrix& matrix, Vectors x, Range rows) {
    if (!StoreDotProducts(matrix, rows, [&](float* to) { dot(matrix, x, rows, to); }))
      is_finite = false;
  };
  const std::vector<LaneBlocks> map = MapColumns(call);
  const auto multiply_by_blocks = [&](const Matrix& matrix, ArrangedVectors<kParts>& x,
                                      Range rows) {
    ArrangedVectors<kParts> scaled(call.Vectors(), terms, interleaves);
    ColumnScales columns(call, matrix.entry, rows, {0, terms}, kParts * kWidth, map,
                         interleaves ? Interleave<kParts> : nullptr);
    columns.ForEachRowOfBlocks([&](Range own_rows, RowScales own) {
      scaled.FillScaled(x, own.scales);
      multiply(matrix, {scaled.At(0), scaled.stride, own.zero_points}, own_rows);
    });
  };
  ForRangesOfRows(workers, call, [&] {
    ArrangedVectors<kParts> room(arranges && !is_shared ? call.Vectors() : 0, terms, interleaves);
    return [&, own = std::move(room)](int64_t entry, Range rows) mutable {
      const Matrix matrix(call, padded, entry, is_prepared);
      own.Fill(matrix.x);
      ArrangedVectors<kParts>& x = is_shared ? shared : own;
      if (scales_vectors) {
        multiply_by_blocks(matrix, x, rows);
      } else if (arranges) {
        multiply(matrix, {x.At(0), x.stride}, rows);
      } else {
        multiply(matrix, {matrix.x, terms}, rows);
      }
    };
  });
  return is_finite;
}

}  // namespace

bool GemvAlongRows(const Workers& workers, const GemvCall& call, bool is_prepared) {
  const bool scaled = call.scales.grid && !HasTallBlocks(call);
  bool is_finite = true;
  WithDotMethod(call, is_prepared, scaled, [&]<typename Method>(const Method& method) {
    using Decode = Method::Decode;
    constexpr int kRowsOfFour = kWidth == 16 ? 4 : 2;
    const auto dot = call.Vectors() == 1   ? DotRows<Method, 4, 1>
                     : call.Vectors() == 2 ? DotRows<Method, 4, 2>
                                           : DotRows<Method, kRowsOfFour, 4>;
    is_finite = ForAllRows<Decode::kParts>(
        workers, call, is_prepared, Decode::kInterleaves,
        [&](const Matrix& matrix, Vectors x, Range rows, float* products) {
          dot(method, matrix, x, scaled, rows, products);
        });
  });
  return is_finite;
}

}  // namespace jaxops

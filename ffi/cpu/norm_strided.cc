// Sums are float64, so that no column needs a second pass at another scale.
#include "cpu/norm_strided.h"

#include <algorithm>
#include <array>

namespace jaxops {
namespace {

// A column's sums stay in registers for this many positions.
constexpr int64_t kUnroll = 4;

// Left to the hardware's prefetcher, a float32 norm of 16 by 3136 by 128 took 1.7 times as long.
int64_t PrefetchDistance(ColumnTile tile, int64_t stride) {
  constexpr int64_t kElementsAhead = 2048;
  return std::max(kUnroll, kElementsAhead / tile.width) * stride;
}

// For each SIMD vector of columns, `kCount` sums.
template <int kCount>
class ColumnSums {
 public:
  using Sums = std::array<DoublePair, kCount>;

  // `add(position, column, lanes, sums)` adds the terms of a vector.
  ColumnSums(const RowChunks& chunks, int64_t width, auto add)
      : parts_(CeilDiv(chunks.length, chunks.chunk) * CeilDiv(width, kWidth)) {
    const int64_t vectors = CeilDiv(width, kWidth);
    Sums* const parts = parts_.Data();
    chunks.ForEachChunk([&](int64_t begin, int64_t end) {
      Sums* const own = parts + begin / chunks.chunk * vectors;
      for (int64_t first = begin; first < end; first += kUnroll) {
        ForEachVector(0, width, [=](int64_t column, auto lanes) {
          Sums sums = first == begin ? Sums() : own[column / kWidth];
          for (int64_t at = first; at < Min(end, first + kUnroll); ++at)
            add(at, column, lanes, sums);
          own[column / kWidth] = sums;
        });
      }
    });
    for (int64_t part = 1; part * chunks.chunk < chunks.length; ++part) {
      for (int64_t at = 0; at < vectors; ++at) {
        for (int which = 0; which < kCount; ++which)
          parts[at][which] = parts[at][which] + parts[part * vectors + at][which];
      }
    }
  }

  const Sums& operator[](int64_t column) { return parts_.Data()[column / kWidth]; }

 private:
  Scratch<Sums, ColumnTile::kMaxWidth / kWidth> parts_;
};

// One number for each column.
struct Columns {
  Floats values[ColumnTile::kMaxWidth / kWidth];

  JAXOPS_INLINE Floats& operator[](uint64_t column) { return values[column / kWidth]; }
};

template <Format kFormat>
RowView<kFormat> ViewOfTile(const Array& array, const Array& whole, ColumnTile tile) {
  const RowView<kFormat> matrix{array.Row(whole, tile.outer), array.format};
  return {array ? matrix.Address(tile.first) : nullptr, array.format};
}

template <Format kFormat>
void Forward(const NormCall& call, const RowChunks& chunks, ColumnTile tile) {
  const auto view_of = [&](const Array& array) { return ViewOfTile<kFormat>(array, call.y, tile); };
  const auto x = view_of(call.x), residual = view_of(call.residual), sum = view_of(call.sum),
             y = view_of(call.y);
  const auto normalised = residual ? sum : x;
  const int64_t stride = call.stride, ahead = PrefetchDistance(tile, stride);
  ColumnSums<1> squares(chunks, tile.width,
                        [=](int64_t position, int64_t column, auto lanes, auto& sums) {
                          const int64_t at = position * stride + column;
                          x.Prefetch(at + ahead);
                          if (residual) {
                            residual.Prefetch(at + ahead), sum.Prefetch(at + ahead);
                            sum.Store(at, lanes, x.Load(at, lanes) + residual.Load(at, lanes));
                          }
                          const DoublePair value = ToDoubles(normalised.Load(at, lanes));
                          sums[0].AddProduct(value, value);
                        });

  Columns prescales, factors;
  for (int64_t column = 0; column < tile.width; column += kWidth) {
    const InverseRmsOfLanes inverse(squares[column][0], chunks.length, call.eps);
    prescales[column] = inverse.prescale, factors[column] = inverse.factor;
  }
  const float* const weight = static_cast<const float*>(call.weight.Row(call.y, tile.outer));
  const float* const bias = static_cast<const float*>(call.bias.Row(call.y, tile.outer));
  chunks.ForEachChunk([&](int64_t begin, int64_t end) {
    for (int64_t position = begin; position < end; ++position) {
      // Adding a negative zero changes nothing, not even a negative zero.
      const float gain = weight ? weight[position] : 1, shift = bias ? bias[position] : -0.0f;
      ForEachVector(0, tile.width, [=, &prescales, &factors](int64_t column, auto lanes) {
        const int64_t at = position * stride + column;
        normalised.Prefetch(at + ahead), y.Prefetch(at + ahead);
        const Floats x_hat = normalised.Load(at, lanes) * prescales[column] * factors[column];
        y.Store(at, lanes, x_hat * gain + shift);
      });
    }
  });
}

template <Format kFormat>
void Backward(const NormBackwardCall& call, const RowChunks& chunks, ColumnTile tile,
              ParameterSums parameter_sums) {
  const auto views = BackwardViews<kFormat>::Of(
      call, [&](const Array& array) { return ViewOfTile<kFormat>(array, call.dy, tile); });
  const auto x = views.x, dy = views.dy;
  const float* const weight = static_cast<const float*>(call.weight.Row(call.dy, tile.outer));
  const int64_t stride = call.stride, width = tile.width, ahead = PrefetchDistance(tile, stride);
  ColumnSums<2> totals(
      chunks, width, [=](int64_t position, int64_t column, auto lanes, auto& sums) {
        const int64_t at = position * stride + column;
        x.Prefetch(at + ahead), dy.Prefetch(at + ahead);
        const DoublePair value = ToDoubles(x.Load(at, lanes));
        sums[0].AddProduct(value, value);
        sums[1].AddProduct(value, ToDoubles(dy.Load(at, lanes) * (weight ? weight[position] : 1)));
      });

  Columns prescales, factors, projection;
  for (int64_t column = 0; column < width; column += kWidth) {
    const InverseRmsOfLanes inverse(totals[column][0], chunks.length, call.eps);
    // Without an eps, the zeros past the last column would give NaNs, which dweight would sum.
    prescales[column] = inverse.prescale;
    factors[column] = LaneNumbers() < int(width - column) ? inverse.factor : Floats();
    projection[column] = inverse.Projection(totals[column][1], chunks.length);
  }
  chunks.ForEachChunk([&](int64_t begin, int64_t end) {
    for (int64_t position = begin; position < end; ++position) {
      const float gain = weight ? weight[position] : 1;
      const double dweight = SumOfVectors(
          0, width, [=, &prescales, &factors, &projection](int64_t column, auto lanes) {
            const int64_t at = position * stride + column;
            const Floats prescale = prescales[column], factor = factors[column];
            const Floats x_hat = x.Load(at, lanes) * prescale * factor,
                         dy_value = dy.Load(at, lanes);
            views.StoreDx(at, lanes, dy_value * gain, x_hat, projection[column], prescale, factor);
            return dy_value * x_hat;
          });
      if (parameter_sums.dweight) parameter_sums.dweight[position] += dweight;
      if (!parameter_sums.dbias) continue;
      parameter_sums.dbias[position] += SumOfVectors(0, width, [=](int64_t column, auto lanes) {
        return dy.Load(position * stride + column, lanes);
      });
    }
  });
}

}  // namespace

void StridedNorm(const NormCall& call, const RowChunks& chunks, ColumnTile tile) {
  WithSharedFormat({&call.x, &call.residual, &call.sum, &call.y},
                   [&](auto tag) { Forward<tag.value>(call, chunks, tile); });
}

void StridedNormBackward(const NormBackwardCall& call, const RowChunks& chunks, ColumnTile tile,
                         ParameterSums sums) {
  WithSharedFormat({&call.x, &call.dy, &call.dsum, &call.dx[0], &call.dx[1]},
                   [&](auto tag) { Backward<tag.value>(call, chunks, tile, sums); });
}

}  // namespace jaxops

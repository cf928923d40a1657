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

// For each column, `kCount` sums. `add(position, column, lanes, sums)` adds the terms of a vector.
template <int kCount, typename Add>
std::array<std::vector<double>, kCount> SumColumns(const RowChunks& chunks, int64_t width,
                                                   Add add) {
  using Sums = std::array<DoublePair, kCount>;
  const int64_t vectors = CeilDiv(width, kWidth);
  std::vector<Sums> parts(CeilDiv(chunks.length, chunks.chunk) * vectors);
  chunks.ForEachChunk([&](int64_t begin, int64_t end) {
    Sums* const own = parts.data() + begin / chunks.chunk * vectors;
    for (int64_t first = begin; first < end; first += kUnroll) {
      ForEachVector(0, width, [=](int64_t column, auto lanes) {
        Sums sums = own[column / kWidth];
        for (int64_t at = first; at < Min(end, first + kUnroll); ++at) add(at, column, lanes, sums);
        own[column / kWidth] = sums;
      });
    }
  });
  std::array<std::vector<double>, kCount> totals;
  for (int which = 0; which < kCount; ++which) {
    totals[which].resize(vectors * kWidth);
    for (size_t part = 0; part < parts.size(); ++part) {
      const auto sums = BitCast<std::array<double, kWidth>>(parts[part][which]);
      double* const to = totals[which].data() + part % vectors * kWidth;
      std::transform(sums.begin(), sums.end(), to, to, std::plus<>());
    }
  }
  return totals;
}

// One number for each column, and zeros up to a whole vector.
struct Columns {
  alignas(64) float values[ColumnTile::kMaxWidth];

  explicit Columns(int64_t width) { std::fill(values + width, values + RoundUp(width, kWidth), 0); }
  JAXOPS_INLINE Floats operator[](int64_t column) const { return Read<Floats>(values + column); }
};

struct Inverses {
  Columns prescale, factor;

  Inverses(const std::vector<double>& squares, int64_t width, int64_t length, float eps)
      : prescale(width), factor(width) {
    for (int64_t column = 0; column < width; ++column) {
      const InverseRms inverse = InverseRms::Of(squares[column], length, eps);
      prescale.values[column] = inverse.prescale, factor.values[column] = inverse.factor;
    }
  }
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
  const auto [squares] = SumColumns<1>(
      chunks, tile.width, [=](int64_t position, int64_t column, auto lanes, auto& sums) {
        const int64_t at = position * stride + column;
        x.Prefetch(at + ahead);
        if (residual) {
          residual.Prefetch(at + ahead), sum.Prefetch(at + ahead);
          sum.Store(at, lanes, x.Load(at, lanes) + residual.Load(at, lanes));
        }
        const DoublePair value = ToDoubles(normalised.Load(at, lanes));
        sums[0].AddProduct(value, value);
      });

  const Inverses inverse(squares, tile.width, chunks.length, call.eps);
  const float* const weight = static_cast<const float*>(call.weight.Row(call.y, tile.outer));
  const float* const bias = static_cast<const float*>(call.bias.Row(call.y, tile.outer));
  chunks.ForEachChunk([&](int64_t begin, int64_t end) {
    for (int64_t position = begin; position < end; ++position) {
      // Adding a negative zero changes nothing, not even a negative zero.
      const float gain = weight ? weight[position] : 1, shift = bias ? bias[position] : -0.0f;
      ForEachVector(0, tile.width, [=, &inverse](int64_t column, auto lanes) {
        const int64_t at = position * stride + column;
        normalised.Prefetch(at + ahead), y.Prefetch(at + ahead);
        const Floats x_hat =
            normalised.Load(at, lanes) * inverse.prescale[column] * inverse.factor[column];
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
  const auto [squares, products] =
      SumColumns<2>(chunks, width, [=](int64_t position, int64_t column, auto lanes, auto& sums) {
        const int64_t at = position * stride + column;
        x.Prefetch(at + ahead), dy.Prefetch(at + ahead);
        const DoublePair value = ToDoubles(x.Load(at, lanes));
        sums[0].AddProduct(value, value);
        sums[1].AddProduct(value, ToDoubles(dy.Load(at, lanes) * (weight ? weight[position] : 1)));
      });

  const Inverses inverse(squares, width, chunks.length, call.eps);
  Columns projection(width);
  for (int64_t at = 0; at < width; ++at) {
    projection.values[at] =
        products[at] * inverse.prescale.values[at] * inverse.factor.values[at] / chunks.length;
  }
  chunks.ForEachChunk([&](int64_t begin, int64_t end) {
    for (int64_t position = begin; position < end; ++position) {
      const float gain = weight ? weight[position] : 1;
      const double dweight =
          SumOfVectors(0, width, [=, &inverse, &projection](int64_t column, auto lanes) {
            const int64_t at = position * stride + column;
            const Floats prescale = inverse.prescale[column], factor = inverse.factor[column];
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

// Sums are float64, so that no column needs a second pass at another scale.
#include "cpu/strip.h"

#include <algorithm>
#include <array>

namespace jaxops {
namespace {

// A column's sums stay in registers for this many positions.
constexpr int64_t kBand = 4;

using Doubles = Vector<double, kWidth / 2>;

struct WideFloats {
  Doubles low, high;

  JAXOPS_INLINE void AddProduct(WideFloats a, WideFloats b) {
    low += a.low * b.low, high += a.high * b.high;
  }
};

JAXOPS_INLINE WideFloats ToDoubles(Floats value) {
  return BitCast<WideFloats>(__builtin_convertvector(value, Vector<double>));
}

// For each column, `kCount` sums. `add(position, column, lanes, sums)` adds the terms of a vector.
template <int kCount, typename Add>
std::array<std::vector<double>, kCount> SumColumns(const RowWalk& walk, int64_t width, Add add) {
  using Sums = std::array<WideFloats, kCount>;
  const int64_t vectors = CeilDiv(width, kWidth);
  std::vector<Sums> parts(CeilDiv(walk.length, walk.chunk) * vectors);
  walk.ForEachChunk([&](int64_t begin, int64_t end) {
    Sums* const own = parts.data() + begin / walk.chunk * vectors;
    for (int64_t first = begin; first < end; first += kBand) {
      ForEachVector(0, width, [=](int64_t column, auto lanes) {
        Sums sums = own[column / kWidth];
        for (int64_t at = first; at < Min(end, first + kBand); ++at) add(at, column, lanes, sums);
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
  alignas(64) float values[Strip::kWidest];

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
Stream<kFormat> StripOf(const Array& array, const Array& whole, Strip strip) {
  const Stream<kFormat> slab{array.Row(whole, strip.slab), array.format};
  return {array ? slab.Address(strip.first) : nullptr, array.format};
}

template <Format kFormat>
void Forward(const NormCall& call, const RowWalk& walk, Strip strip) {
  const auto strip_of = [&](const Array& array) { return StripOf<kFormat>(array, call.y, strip); };
  const auto x = strip_of(call.x), residual = strip_of(call.residual), sum = strip_of(call.sum),
             y = strip_of(call.y);
  const auto normalised = residual ? sum : x;
  const int64_t stride = call.stride;
  const auto [squares] = SumColumns<1>(
      walk, strip.width, [=](int64_t position, int64_t column, auto lanes, auto& sums) {
        const int64_t at = position * stride + column;
        if (residual) sum.Store(at, lanes, x.Load(at, lanes) + residual.Load(at, lanes));
        const WideFloats value = ToDoubles(normalised.Load(at, lanes));
        sums[0].AddProduct(value, value);
      });

  const Inverses inverse(squares, strip.width, walk.length, call.eps);
  const float* const weight = static_cast<const float*>(call.weight.Row(call.y, strip.slab));
  const float* const bias = static_cast<const float*>(call.bias.Row(call.y, strip.slab));
  walk.ForEachChunk([&](int64_t begin, int64_t end) {
    for (int64_t position = begin; position < end; ++position) {
      // Adding a negative zero changes nothing, not even a negative zero.
      const float gain = weight ? weight[position] : 1, shift = bias ? bias[position] : -0.0f;
      ForEachVector(0, strip.width, [=, &inverse](int64_t column, auto lanes) {
        const int64_t at = position * stride + column;
        const Floats unit =
            normalised.Load(at, lanes) * inverse.prescale[column] * inverse.factor[column];
        y.Store(at, lanes, unit * gain + shift);
      });
    }
  });
}

template <Format kFormat>
void Backward(const NormBackwardCall& call, const RowWalk& walk, Strip strip,
              ParameterSums parameter_sums) {
  const auto strip_of = [&](const Array& array) { return StripOf<kFormat>(array, call.dy, strip); };
  const auto x = strip_of(call.x), dy = strip_of(call.dy), dsum = strip_of(call.dsum);
  const auto dx = strip_of(call.dx[0]), other_dx = strip_of(call.dx[1]);
  const float* const weight = static_cast<const float*>(call.weight.Row(call.dy, strip.slab));
  const int64_t stride = call.stride, width = strip.width;
  const auto [squares, products] =
      SumColumns<2>(walk, width, [=](int64_t position, int64_t column, auto lanes, auto& sums) {
        const int64_t at = position * stride + column;
        const WideFloats value = ToDoubles(x.Load(at, lanes));
        sums[0].AddProduct(value, value);
        sums[1].AddProduct(value, ToDoubles(dy.Load(at, lanes) * (weight ? weight[position] : 1)));
      });

  const Inverses inverse(squares, width, walk.length, call.eps);
  Columns along(width);
  for (int64_t at = 0; at < width; ++at) {
    along.values[at] =
        products[at] * inverse.prescale.values[at] * inverse.factor.values[at] / walk.length;
  }
  walk.ForEachChunk([&](int64_t begin, int64_t end) {
    for (int64_t position = begin; position < end; ++position) {
      const float gain = weight ? weight[position] : 1;
      const double dweight =
          SumOfVectors(0, width, [=, &inverse, &along](int64_t column, auto lanes) {
            const int64_t at = position * stride + column;
            const Floats prescale = inverse.prescale[column], factor = inverse.factor[column];
            const Floats unit = x.Load(at, lanes) * prescale * factor, own_dy = dy.Load(at, lanes);
            Floats gradient = (own_dy * gain - unit * along[column]) * factor * prescale;
            if (dsum) gradient += dsum.Load(at, lanes);
            if (dx) dx.Store(at, lanes, gradient);
            if (other_dx) other_dx.Store(at, lanes, gradient);
            return own_dy * unit;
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

void NormStrip(const NormCall& call, const RowWalk& walk, Strip strip) {
  WithSharedFormat({&call.x, &call.residual, &call.sum, &call.y},
                   [&](auto tag) { Forward<tag.value>(call, walk, strip); });
}

void BackwardStrip(const NormBackwardCall& call, const RowWalk& walk, Strip strip,
                   ParameterSums sums) {
  WithSharedFormat({&call.x, &call.dy, &call.dsum, &call.dx[0], &call.dx[1]},
                   [&](auto tag) { Backward<tag.value>(call, walk, strip, sums); });
}

}  // namespace jaxops

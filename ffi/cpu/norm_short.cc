// Sums are float64, so that no row needs a second pass at another scale.
#include "cpu/norm_short.h"

#include <algorithm>

#include "cpu/row.h"

namespace jaxops {
namespace {

// The rows of `whole` that the lanes have. Spare lanes repeat the last, and store nothing.
struct Lanes {
  const Array& whole;
  int count;
  int64_t rows[kWidth];

  JAXOPS_INLINE Lanes(const Array& whole, int64_t left, auto row_of)
      : whole(whole), count(Min(left, kWidth)) {
    for (int lane = 0; lane < kWidth; ++lane) rows[lane] = row_of(Min(lane, count - 1));
  }
};

// Calls `visit(views, at, elements)` for each square of `kWidth` rows by as many elements.
JAXOPS_INLINE void ForEachSquare(const Array& array, const Lanes& lanes, auto visit) {
  WithFloatFormat(array.format, [&](auto tag) {
    RowView<tag.value> views[kWidth];
    const bool has_all_rows = array.Count(array.rank - 1) == lanes.whole.Count(array.rank - 1);
    for (int lane = 0; lane < kWidth; ++lane) {
      const int64_t row = lanes.rows[lane];
      views[lane] = {has_all_rows ? array.At(row * array.Size(-1)) : array.Row(lanes.whole, row)};
    }
    ForEachVector(0, array.Size(-1), [&](int64_t at, auto elements) JAXOPS_INLINE_LAMBDA {
      visit(views, at, elements);
    });
  });
}

// An operand's rows, as a SIMD vector for each position.
class Transposed {
 public:
  // It starts filled with `if_absent`, or with the row that all lanes share.
  Transposed(const Array& array, int64_t size, float if_absent = 0)
      : array_(array),
        varies_(array && array.Count(array.rank - 1) > 1),
        room_(RoundUp(size, kWidth)),
        data_(room_.Data()) {
    for (int64_t at = 0; at < size && !varies_; ++at)
      data_[at] = Splat(array ? array.Load(at) : if_absent);
  }

  JAXOPS_INLINE Floats& operator[](int64_t at) const { return data_[at]; }

  void Load(const Lanes& lanes) {
    if (varies_) LoadFrom(array_, lanes);
  }

  void LoadFrom(const Array& array, const Lanes& lanes) {
    ForEachSquare(
        array, lanes, [to = data_](auto& views, int64_t at, auto elements) JAXOPS_INLINE_LAMBDA {
          Floats square[kWidth];
          Unroll<kWidth>([&](int lane) JAXOPS_INLINE_LAMBDA {
            square[lane] = views[lane].Load(at, elements);
          });
          Transpose(square);
          Unroll<kWidth>([&](int each) JAXOPS_INLINE_LAMBDA { to[at + each] = square[each]; });
        });
  }

  void StoreTo(const Array& array, const Lanes& lanes) const {
    if (!array) return;
    ForEachSquare(array, lanes,
                  [from = data_, count = lanes.count](auto& views, int64_t at, auto elements)
                      JAXOPS_INLINE_LAMBDA {
                        Floats square[kWidth];
                        Unroll<kWidth>([&](int each) JAXOPS_INLINE_LAMBDA {
                          square[each] = from[at + Min(each, elements - 1)];
                        });
                        Transpose(square);
                        for (int lane = 0; lane < count; ++lane)
                          views[lane].Store(at, elements, square[lane]);
                      });
  }

 private:
  const Array& array_;
  const bool varies_;
  Scratch<Floats, 128> room_;
  Floats* const data_;
};

// In each lane, the sum of the products of the pairs that `factors(position)` gives.
JAXOPS_INLINE DoublePair SumOfProducts(int64_t length, auto factors) {
  DoublePair sums[2] = {};
  const auto add = [&](DoublePair& sum, int64_t position) JAXOPS_INLINE_LAMBDA {
    const auto [left, right] = factors(position);
    sum.AddProduct(ToDoubles(left), ToDoubles(right));
  };
  int64_t position = 0;
  for (; position + 2 <= length; position += 2) add(sums[0], position), add(sums[1], position + 1);
  if (position < length) add(sums[0], position);
  return sums[0] + sums[1];
}

// `x` points at a row's first position.
JAXOPS_INLINE InverseRmsOfLanes FindInverse(const Floats* x, int64_t length, int64_t stride,
                                            float eps) {
  const auto factors = [=](int64_t at) { return std::pair(x[at * stride], x[at * stride]); };
  return {SumOfProducts(length, factors), length, eps};
}

// Stores the scales, and divides the values by them.
void ScaleGroups(const NormCall& call, const Lanes& lanes, const Transposed& values) {
  const int64_t groups = call.scales.Size(-1), size = call.Length() / groups;
  for (int64_t group = 0; group < groups; ++group) {
    Floats* const own = &values[group * size];
    Mask amax = {};
    for (int64_t at = 0; at < size; ++at) amax = LargerFiniteMagnitude(amax, own[at]);
    Floats scales = Splat(1);
    for (int lane = 0; lane < lanes.count; ++lane) {
      scales[lane] = StoreScaleFor(BitCast<Floats>(amax)[lane], call.y.format, call.scales,
                                   lanes.rows[lane] * groups + group);
    }
    const ScaleDivisor divisor(call, scales);
    for (int64_t at = 0; at < size; ++at) own[at] = divisor.Divide(own[at]);
  }
}

}  // namespace

void ShortNorm(const NormCall& call, int64_t first_row, int64_t end_row) {
  const int64_t length = call.Length(), stride = call.stride, size = length * stride;
  // Adding a negative zero changes nothing, not even a negative zero.
  Transposed x(call.x, size), residual(call.residual, call.residual ? size : 0),
      weight(call.weight, length, 1), bias(call.bias, length, -0.0f);
  for (int64_t first = first_row; first < end_row; first += kWidth) {
    const Lanes lanes(call.y, end_row - first, [&](int lane) { return first + lane; });
    x.LoadFrom(call.x, lanes), weight.Load(lanes), bias.Load(lanes);
    if (call.residual) {
      residual.Load(lanes);
      // What is normalised is the sum as it is stored.
      WithFloatFormat(call.sum.format, [&](auto tag) {
        for (int64_t at = 0; at < size; ++at) {
          Floats stored;
          StoreVector<tag.value>(&stored, x[at] + residual[at]);
          x[at] = LoadVector<tag.value>(&stored);
        }
      });
      x.StoreTo(call.sum, lanes);
    }
    for (int64_t column = 0; column < stride; ++column) {
      Floats* const row = &x[column];
      const auto inverse =
          call.normalise ? FindInverse(row, length, stride, call.eps) : InverseRmsOfLanes();
      for (int64_t at = 0; at < length; ++at)
        row[at * stride] =
            row[at * stride] * inverse.prescale * inverse.factor * weight[at] + bias[at];
    }
    if (call.scales) ScaleGroups(call, lanes, x);
    x.StoreTo(call.y, lanes);
  }
}

void ShortNormBackward(const NormBackwardCall& call, const int64_t* rows, int64_t count,
                       ParameterSums sums) {
  const int64_t length = call.Length(), stride = call.stride, size = length * stride;
  const Array absent;
  Transposed x(call.x, size), dy(call.dy, size), dsum(call.dsum, call.dsum ? size : 0),
      weight(call.weight, length, 1), dweight(absent, length), dbias(absent, length);
  for (int64_t first = 0; first < count; first += kWidth) {
    const Lanes lanes(call.dy, count - first, [&](int lane) { return rows[first + lane]; });
    x.Load(lanes), dy.LoadFrom(call.dy, lanes), dsum.Load(lanes), weight.Load(lanes);
    const Mask is_real = LaneNumbers() < lanes.count;
    // The gradient takes the place of dy.
    const BackwardViews<Format::kF32> views{.dsum = {call.dsum ? &dsum[0] : nullptr},
                                            .dx = {&dy[0]}};
    for (int64_t column = 0; column < stride; ++column) {
      const auto inverse = FindInverse(&x[column], length, stride, call.eps);
      const DoublePair products = SumOfProducts(length, [&](int64_t position) {
        const int64_t at = position * stride + column;
        return std::pair(x[at], dy[at] * weight[position]);
      });
      const Floats projection = inverse.Projection(products, length);
      for (int64_t position = 0, at = column; position < length; ++position, at += stride) {
        const Floats x_hat = x[at] * inverse.prescale * inverse.factor, dy_value = dy[at];
        dweight[position] += is_real ? dy_value * x_hat : Floats();
        dbias[position] += is_real ? dy_value : Floats();
        views.StoreDx(at * kWidth, FullVector(), dy_value * weight[position], x_hat, projection,
                      inverse.prescale, inverse.factor);
      }
    }
    dy.StoreTo(call.dx[0], lanes), dy.StoreTo(call.dx[1], lanes);
  }
  for (int64_t position = 0; position < length; ++position) {
    if (sums.dweight) sums.dweight[position] += Sum(dweight[position]);
    if (sums.dbias) sums.dbias[position] += Sum(dbias[position]);
  }
}

}  // namespace jaxops

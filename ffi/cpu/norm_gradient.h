// The norm's backward formula, for contiguous rows and strided ones alike:
//
//   x_hat = x / rms        g = dy * weight        projection = mean(g * x_hat)
//   dx = (g - x_hat * projection) / rms + dsum
//   dweight = sum(dy * x_hat)                     dbias = sum(dy)
#pragma once

#include "common/calls.h"
#include "cpu/row_view.h"

namespace jaxops {

// Where a kernel adds a row's terms of dweight and dbias. An unwanted one is null.
struct ParameterSums {
  float *dweight, *dbias;
};

// One row, or one tile of columns, of each array that has the shape of x.
template <Format kFormat>
struct BackwardViews {
  RowView<kFormat> x, dy, dsum, dx, other_dx;

  template <typename ViewOf>
  static BackwardViews Of(const NormBackwardCall& call, ViewOf view_of) {
    return {view_of(call.x), view_of(call.dy), view_of(call.dsum), view_of(call.dx[0]),
            view_of(call.dx[1])};
  }

  // `prescale` and `factor` are the parts of `InverseRms`. Like `projection`, each is a float for a
  // row, and a vector for a tile.
  template <typename Lanes, typename PerRow>
  JAXOPS_INLINE void StoreDx(int64_t at, Lanes lanes, Floats g, Floats x_hat, PerRow projection,
                             PerRow prescale, PerRow factor) const {
    Floats gradient = (g - x_hat * projection) * factor * prescale;
    if (dsum) gradient += dsum.Load(at, lanes);
    if (dx) dx.Store(at, lanes, gradient);
    if (other_dx) other_dx.Store(at, lanes, gradient);
  }
};

}  // namespace jaxops

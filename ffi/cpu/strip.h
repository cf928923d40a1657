// The norm over axes that are not the last: rows lie side by side, and each lane takes one.
#pragma once

#include "cpu/row.h"

namespace jaxops {

// Some neighbouring columns of a `[length, stride]` slab.
struct Strip {
  static constexpr int64_t kWidest = 1024;

  int64_t slab, first, width;

  static int64_t Count(int64_t stride) { return CeilDiv(stride, kWidest); }
  static int64_t Width(int64_t stride) {
    return Min(stride, RoundUp(CeilDiv(stride, Count(stride)), 16));
  }
  static Strip Of(int64_t slab, int64_t number, int64_t stride) {
    const int64_t first = number * Width(stride);
    return {slab, first, Min(stride - first, Width(stride))};
  }
};

// The weight and the bias are float32.
void NormStrip(const NormCall& call, const RowWalk& walk, Strip strip);
void BackwardStrip(const NormBackwardCall& call, const RowWalk& walk, Strip strip,
                   ParameterSums sums);

}  // namespace jaxops

// The norm over axes that are not the last. An array is then `[outer, length, stride]`, each column
// of a `[length, stride]` matrix is normalised, and each SIMD lane takes one column.
#pragma once

#include "cpu/norm_gradient.h"
#include "cpu/row.h"

namespace jaxops {

// The `width` columns from `first` on, of the matrix at index `outer`.
struct ColumnTile {
  static constexpr int64_t kMaxWidth = 1024;

  int64_t outer, first, width;

  static int64_t Count(int64_t stride) { return CeilDiv(stride, kMaxWidth); }
  static int64_t Width(int64_t stride) {
    return Min(stride, RoundUp(CeilDiv(stride, Count(stride)), 16));
  }
  static ColumnTile Of(int64_t outer, int64_t number, int64_t stride) {
    const int64_t first = number * Width(stride);
    return {outer, first, Min(stride - first, Width(stride))};
  }
};

// The weight and the bias are float32.
void StridedNorm(const NormCall& call, const RowChunks& chunks, ColumnTile tile);
void StridedNormBackward(const NormBackwardCall& call, const RowChunks& chunks, ColumnTile tile,
                         ParameterSums sums);

}  // namespace jaxops

// The norm of short rows. They are transposed so that each SIMD lane has one, since a row's own sum
// across lanes and square root would take most of its time.
#pragma once

#include "cpu/norm_gradient.h"

namespace jaxops {

// With a stride, a lane takes all the rows that lie side by side.
inline bool HasShortRows(int64_t length, int64_t stride) {
  if (stride == 1) return length <= 112;
  return stride <= 32 && length * stride <= (stride < kWidth ? 1024 : 256);
}

// The weight and the bias are float32.
void ShortNorm(const NormCall& call, int64_t first_row, int64_t end_row);
void ShortNormBackward(const NormBackwardCall& call, const int64_t* rows, int64_t count,
                       ParameterSums sums);

}  // namespace jaxops

// Finds, stores and loads block scales.
#pragma once

#include <cmath>

#include "common/array.h"

namespace jaxops {

// For scales in float32 or e8m0, which is all that the GPU and quantisation take.
JAXOPS_INLINE float LoadScale(const Array& scales, int64_t at) {
  if (scales.format == Format::kF32) return static_cast<const float*>(scales.data)[at];
  return BitCast<float>(E8M0ToFloatBits<uint32_t>(static_cast<const uint8_t*>(scales.data)[at]));
}

// Stores and returns the scale that maps `amax`, a block's largest finite absolute value, to the
// largest fp8 value.
JAXOPS_INLINE float StoreScaleFor(float amax, Format fp8, const Array& scales, int64_t at) {
  const float fp8_max = LargestFinite(fp8);
  if (scales.format == Format::kF32) {
    // A product and not a quotient, to give the bits of `scale_for` in jaxops/_core/fp8.py.
    const float scale = amax == 0 ? 1 : fmaxf(amax * (1 / fp8_max), 0x1p-126f);
    return static_cast<float*>(scales.data)[at] = scale;
  }
  // The difference of the bits is the quotient's exponent, rounded up without any error.
  const int exponent = (BitCast<int32_t>(amax) - BitCast<int32_t>(fp8_max) + 0x7fffff) >> 23;
  const uint32_t code = 127 + (amax == 0 ? 0 : exponent < -126 ? -126 : exponent);
  static_cast<uint8_t*>(scales.data)[at] = code;
  return BitCast<float>(code << 23);
}

// The scales or the zero points of a stack of matrices, and the size of their blocks.
struct BlockScales {
  Array grid;
  int64_t block_rows;
  int64_t block_columns;

  // Where the scales of a matrix row begin.
  JAXOPS_INLINE int64_t RowStart(int64_t matrix, int64_t row) const {
    return (matrix * grid.Size(-2) + row / block_rows) * grid.Size(-1);
  }

  JAXOPS_INLINE float At(int64_t matrix, int64_t row, int64_t column, float if_absent = 1) const {
    if (!grid) return if_absent;
    return LoadNumber(grid.format, grid.data, RowStart(matrix, row) + column / block_columns);
  }
};

}  // namespace jaxops

// A buffer as kernels see it: plain data that can be passed to the GPU by value.
#pragma once

#include "common/element.h"

namespace jaxops {

inline constexpr int kMaxRank = 10;

JAXOPS_INLINE int64_t CeilDiv(int64_t numerator, int64_t denominator) {
  return (numerator + denominator - 1) / denominator;
}

JAXOPS_INLINE int64_t RoundUp(int64_t number, int64_t step) { return CeilDiv(number, step) * step; }

JAXOPS_INLINE int64_t Min(int64_t a, int64_t b) { return a < b ? a : b; }

// An absent operand has no data.
struct Array {
  void* data = nullptr;
  Format format = Format::kOther;
  int rank = 0;
  int64_t sizes[kMaxRank] = {};

  JAXOPS_INLINE explicit operator bool() const { return data != nullptr; }

  // Counts from the end: -1 is the last axis.
  JAXOPS_INLINE int64_t Size(int axis) const { return sizes[rank + axis]; }

  JAXOPS_INLINE int64_t Count(int axes) const {
    int64_t count = 1;
    for (int axis = 0; axis < axes; ++axis) count *= sizes[axis];
    return count;
  }

  // Takes a flat index into the first `axes` axes of `whole`, and gives the flat index into this
  // array's that broadcasts to it.
  JAXOPS_INLINE int64_t BroadcastIndex(const Array& whole, int axes, int64_t entry) const {
    if (axes <= 1) return axes == 0 || sizes[0] == 1 ? 0 : entry;
    int64_t own = 0, stride = 1;
    for (int axis = axes - 1; axis >= 0; --axis) {
      if (sizes[axis] > 1) own += entry % whole.sizes[axis] * stride;
      entry /= whole.sizes[axis];
      stride *= sizes[axis];
    }
    return own;
  }

  JAXOPS_INLINE void* At(int64_t element) const {
    return static_cast<char*>(data) + element * SizeOf(format);
  }

  // The start of the row that broadcasts to `whole`'s row, or null for an absent operand.
  JAXOPS_INLINE void* Row(const Array& whole, int64_t row) const {
    return data ? At(BroadcastIndex(whole, rank - 1, row) * Size(-1)) : nullptr;
  }

  JAXOPS_INLINE float Load(int64_t element) const { return LoadElement(format, data, element); }
  JAXOPS_INLINE void Store(int64_t element, float value) const {
    StoreElement(format, data, element, value);
  }
};

}  // namespace jaxops

// What gemv's two directions share.
#pragma once

#include <algorithm>

#include "cpu/kernels.h"
#include "cpu/stream.h"

namespace jaxops {

// `x` is float32.
void GemvAlongRows(const Workers& workers, const GemvCall& call);
void GemvDownColumns(const Workers& workers, const GemvCall& call);

inline constexpr int kPairWidth = 2 * kWidth;
inline constexpr int64_t kBytesAhead = 512;

struct Pair {
  Floats low, high;
};

// What `LoadPair` gives must be multiplied by this, which is done once, on the sums.
template <Format kFormat>
inline constexpr float kPairUnit = IsFp8(kFormat) ? Narrow<kFormat>::kHalfUnit : 1;

// Fp8 decodes in 16-bit lanes, so two vectors cost little more than one.
template <Format kFormat>
JAXOPS_INLINE Pair LoadPair(const char* from) {
  if constexpr (IsFp8(kFormat)) {
    struct Both {
      Halves low, high;
    } both = BitCast<Both>(Fp8ToHalfBits<kFormat>(ReadTwiceTheCodes(from)));
    return {FromHalfBits(both.low), FromHalfBits(both.high)};
  } else {
    return {LoadVector<kFormat>(from), LoadVector<kFormat>(from + kWidth * SizeOf(kFormat))};
  }
}

// The missing lanes are zero.
template <Format kFormat>
JAXOPS_INLINE Pair LoadPartOfPair(const char* from, int count) {
  constexpr int kBytes = sizeof(Words);
  const int bytes = count * SizeOf(kFormat);
  const Words padded[2] = {ReadFirst(from, std::min(bytes, kBytes)),
                           bytes > kBytes ? ReadFirst(from + kBytes, bytes - kBytes) : Words()};
  return LoadPair<kFormat>(reinterpret_cast<const char*>(padded));
}

// One entry of the batch.
struct Matrix {
  const GemvCall& call;
  int64_t entry, columns, scale_matrix;
  const char* a;
  const float* x;

  Matrix(const GemvCall& call, int64_t entry)
      : call(call),
        entry(entry),
        columns(call.a.Size(-1)),
        scale_matrix(call.Pick(call.scales.grid, entry)),
        a(static_cast<const char*>(
            call.a.At(call.Pick(call.a, entry) * call.a.Size(-2) * columns))),
        x(static_cast<const float*>(call.x.Row(call.result, entry * call.Vectors()))) {}

  template <Format kFormat>
  const char* Row(int64_t row) const {
    return a + row * columns * SizeOf(kFormat);
  }
};

inline int64_t MatrixBytes(const GemvCall& call) {
  return call.Matrices() * call.Outputs() * call.Terms() *
         std::max(SizeOf(call.a.format), call.Vectors());
}

}  // namespace jaxops

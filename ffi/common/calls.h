// The checked arguments of each handler, and the formulas that the CPU and the GPU share.
#pragma once

#include "common/array.h"
#include "common/scales.h"

namespace jaxops {

inline constexpr int kMostVectors = 16;

// Turns the products of one vector into its results.
struct Finisher {
  float alpha, beta;
  void *y, *result;
  Format y_format, result_format;

  // As in BLAS, a zero factor ignores its term, even a NaN.
  template <typename Value, typename LoadY>
  JAXOPS_INLINE Value Combine(Value product, LoadY load_y) const {
    const Value value = alpha == 0 ? Value() : alpha * product;
    return !y ? value : value + (beta == 0 ? Value() : beta * load_y());
  }

  JAXOPS_INLINE void operator()(int64_t output, float product) const {
    StoreElement(result_format, result, output,
                 Combine(product, [&] { return LoadElement(y_format, y, output); }));
  }
};

struct GemvCall {
  Array a;                                 // [*batch, stack, rows, columns]
  Array x, y, alpha, beta, index, result;  // [*batch, vectors, length]
  Array partials;                          // [splits, *batch, vectors, outputs], on the GPU
  BlockScales scales;
  bool transpose;

  JAXOPS_INLINE int BatchRank() const { return result.rank - 2; }
  JAXOPS_INLINE int64_t Matrices() const { return result.Count(BatchRank()); }
  JAXOPS_INLINE int Vectors() const { return result.Size(-2); }
  JAXOPS_INLINE int64_t Outputs() const { return result.Size(-1); }
  JAXOPS_INLINE int64_t Terms() const { return x.Size(-1); }

  // Which matrix of `stacks`, which is `a` or its scales, serves an entry of the batch.
  JAXOPS_INLINE int64_t Pick(const Array& stacks, int64_t entry) const {
    if (!stacks) return 0;
    const int64_t size = stacks.Size(-3);
    int64_t position = 0;
    if (index)
      position = static_cast<const int32_t*>(index.data)[index.Follow(result, BatchRank(), entry)];
    position = position < 0 ? position + size : position;
    return stacks.Follow(result, BatchRank(), entry) * size +
           (position < 0 ? 0 : Min(position, size - 1));
  }

  JAXOPS_INLINE Finisher FinisherOf(int64_t entry, int vector) const {
    const int64_t row = entry * Vectors() + vector;
    const auto factor = [&](const Array& factors) {
      return factors ? LoadElement(factors.format, factors.Row(result, row), 0) : 1;
    };
    return {factor(alpha), factor(beta), y.Row(result, row), result.At(row * Outputs()),
            y.format,      result.format};
  }
};

// 1 / rms may be out of float32's range, so a value is multiplied by one part and then the other.
struct InverseRms {
  float prescale = 1;
  float factor = 1;

  JAXOPS_INLINE static InverseRms Of(double sum_of_squares, int64_t length, float eps) {
    const double inverse = 1 / sqrt(sum_of_squares / length + eps);
    const float prescale = inverse < 0x1p-48 ? 0x1p-8f : inverse > 0x1p48 ? 0x1p42f : 1;
    return {prescale, static_cast<float>(inverse / prescale)};
  }
};

// With a `stride`, that many rows are interleaved, and share the weight and the bias.
struct NormCall {
  Array x, residual, y, sum;  // [*rows, length * stride]
  Array weight, bias;         // [*rows, length]
  Array scales;               // [*rows, groups]
  bool normalise;
  float eps, weight_offset;
  int64_t stride;

  JAXOPS_INLINE int64_t Rows() const { return y.Count(y.rank - 1); }
  JAXOPS_INLINE int64_t Length() const { return y.Size(-1) / stride; }
};

struct NormBackwardCall {
  Array x, dy, dsum, dx[2];      // [*rows, length * stride]
  Array weight, dweight, dbias;  // [*rows, length], with size 1 along the axes that are summed.
  float eps, weight_offset;
  int64_t stride;

  int64_t Length() const { return dy.Size(-1) / stride; }
};

struct EncodeCall {
  Array x, codes;  // [*batch, rows, columns]
  BlockScales scales;
};

struct AllcloseCall {
  Array a, b, rtol, atol;  // [*batch, length or 1]
  Array verdicts;          // [*batch, 1]
  bool equal_nan;
};

}  // namespace jaxops

// The checked arguments of each handler, and the formulas that the CPU and the GPU share.
#pragma once

#include "common/array.h"
#include "common/scales.h"

namespace jaxops {

// The most vectors that meet a matrix: in gemv's own kernels, and in the CPU's matrix product.
inline constexpr int kMaxVectors = 16, kMaxGemmVectors = 1 << 24;

// The last step of gemv for one vector: `result = alpha * product + beta * y`.
struct Epilogue {
  float alpha, beta;
  void *y, *result;
  Format y_format, result_format;

  // As in BLAS, a zero factor ignores its term, even a NaN.
  template <typename Value, typename LoadY>
  JAXOPS_INLINE Value Apply(Value product, LoadY load_y) const {
    const Value value = alpha == 0 ? Value() : alpha * product;
    return !y ? value : value + (beta == 0 ? Value() : beta * load_y());
  }

  JAXOPS_INLINE void operator()(int64_t output, float product) const {
    StoreElement(result_format, result, output,
                 Apply(product, [&] { return LoadElement(y_format, y, output); }));
  }
};

struct GemvCall {
  Array a;                                 // [*batch, stack, rows, columns], in elements
  Array x, y, alpha, beta, index, result;  // [*batch, vectors, length]
  Array partials;                          // [splits, *batch, vectors, outputs], on the GPU
  // A weight is `(a - zero_points) * scales * tensor_scales`. The last have whole rows as blocks.
  BlockScales scales, zero_points, tensor_scales;
  bool transpose;

  JAXOPS_INLINE int BatchRank() const { return result.rank - 2; }
  JAXOPS_INLINE int64_t Matrices() const { return result.Count(BatchRank()); }
  JAXOPS_INLINE int Vectors() const { return result.Size(-2); }
  JAXOPS_INLINE int64_t Outputs() const { return result.Size(-1); }
  JAXOPS_INLINE int64_t Terms() const { return x.Size(-1); }

  // The position in `stacks`, which is `a` or its scales, of the matrix for an entry of the batch.
  // As in `a[index]`, a negative index counts from the end, and one out of range is clamped.
  JAXOPS_INLINE int64_t MatrixIndex(const Array& stacks, int64_t entry) const {
    if (!stacks) return 0;
    const int64_t size = stacks.Size(-3);
    int64_t position = 0;
    if (index)
      position =
          static_cast<const int32_t*>(index.data)[index.BroadcastIndex(result, BatchRank(), entry)];
    position = position < 0 ? position + size : position;
    return stacks.BroadcastIndex(result, BatchRank(), entry) * size +
           (position < 0 ? 0 : Min(position, size - 1));
  }

  JAXOPS_INLINE Epilogue EpilogueOf(int64_t entry, int vector) const {
    const int64_t row = entry * Vectors() + vector;
    const auto factor = [&](const Array& factors) {
      return factors ? LoadElement(factors.format, factors.Row(result, row), 0) : 1;
    };
    return {factor(alpha), factor(beta), y.Row(result, row), result.At(row * Outputs()),
            y.format,      result.format};
  }

  // Kernels sum the codes' values times x in float32, and apply the scales afterwards. Such a sum
  // can overflow though the scaled one would not, so they take it again with `ProductInFloat64`.
  JAXOPS_INLINE bool MayHaveOverflowed(float product) const {
    return (scales.grid || tensor_scales.grid) && !(fabsf(product) < INFINITY);
  }

  // One output's sum over the terms from `begin` to `end`. It is slow, but no finite input makes it
  // overflow, and it still passes on a NaN or an infinity of the input.
  // The GPU sets `kOnlyFp8`, because the other formats' code would cost its kernels registers.
  template <bool kOnlyFp8 = false>
  JAXOPS_INLINE double ProductInFloat64(int64_t entry, int vector, int64_t output, int64_t begin,
                                        int64_t end) const {
    const int64_t first_row = MatrixIndex(a, entry) * a.Size(-2);
    const void* const factors = x.Row(result, entry * Vectors() + vector);
    const int64_t scale_matrix = MatrixIndex(scales.grid, entry);
    [[maybe_unused]] const int64_t zero_matrix = MatrixIndex(zero_points.grid, entry);
    [[maybe_unused]] const int64_t tensor_matrix = MatrixIndex(tensor_scales.grid, entry);
    double sum = 0;
    for (int64_t term = begin; term < end && sum == sum; ++term) {
      const int64_t row = transpose ? term : output, column = transpose ? output : term;
      const int64_t at = (first_row + row) * a.Size(-1) + column;
      double weight;
      if constexpr (kOnlyFp8) {
        weight = LoadElement(a.format, a.data, at);
        if (scales.grid)
          weight *= LoadScale(scales.grid,
                              scales.RowStart(scale_matrix, row) + column / scales.block_columns);
      } else {
        weight = LoadNumber(a.format, a.data, at) - zero_points.At(zero_matrix, row, column, 0);
        weight =
            weight * scales.At(scale_matrix, row, column) * tensor_scales.At(tensor_matrix, row, 0);
      }
      sum += weight * LoadElement(x.format, factors, term);
    }
    return sum;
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

// `quantize` gives the same codes on every implementation, so it needs the correctly rounded
// quotient. A norm's result has rounding errors of its own, so it takes the faster reciprocal.
template <typename Scale>
class ScaleDivisor {
 public:
  JAXOPS_INLINE ScaleDivisor(const NormCall& call, Scale scale)
      : by_reciprocal_(call.normalise), operand_(by_reciprocal_ ? 1 / scale : scale) {}

  template <typename Value>
  JAXOPS_INLINE Value Divide(Value value) const {
    return by_reciprocal_ ? value * operand_ : value / operand_;
  }

 private:
  bool by_reciprocal_;
  Scale operand_;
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

// What gemv's two directions share.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/gemv_method.h"
#include "cpu/kernels.h"
#include "cpu/row_view.h"

namespace jaxops {

// `x` is float32. If it was prepared for a faster decoder, they use that: the `ShiftingDecoder` for
// fp8, and the `PairDecoder` for four bits. They return whether all products were finite.
bool GemvAlongRows(const Workers& workers, const GemvCall& call, bool is_prepared);
bool GemvDownColumns(const Workers& workers, const GemvCall& call, bool is_prepared);

// With an index. Returns false, having done nothing, unless enough entries pick the same matrices.
bool GemvInGroups(const Workers& workers, const GemvCall& call);

// For one bfloat16 vector and four-bit weights. Returns false if another kernel must do the call.
bool GemvInFixedPoint(const Workers& workers, const GemvCall& call);

// For any number of vectors, in any format: a matrix product that decodes each weight once.
void Gemm(const Workers& workers, const GemvCall& call);

// With 512, a large int8 product took 1.4 times as long on a Zen 5 core, and 4,096 gained nothing.
inline constexpr int64_t kPrefetchBytes = 2048;

inline bool ScalesEachRow(const BlockScales& scales) {
  return scales.grid && scales.grid.Size(-2) > 1;
}

// Whether the blocks are so narrow and tall that `ColumnScales` pay. Their scales go on the
// vectors, or with a transpose on the sums, once for many rows.
inline bool HasTallBlocks(const GemvCall& call) {
  const BlockScales& scales = call.scales;
  if (!scales.grid) return false;
  const bool is_one_row = !ScalesEachRow(scales), has_zero_points = !!call.zero_points.grid;
  // With a transpose, each row of blocks ends the sums of every vector.
  const int64_t fewest_rows = call.transpose && call.Vectors() > 2 ? 32 : 16;
  // The inner loops are slowest where the eight codes of a word can lie in different blocks.
  if (scales.grid.Size(-1) > 1 && scales.block_columns % 8)
    return is_one_row || scales.block_rows >= fewest_rows;
  if (has_zero_points) return false;
  if (call.transpose) return is_one_row;
  return scales.grid.Size(-1) > 1 && scales.block_columns < 2 * kWidth &&
         (is_one_row || scales.block_rows >= 32);
}

// What `ColumnScales` need, if the call has any use for them.
inline std::vector<LaneBlocks> MapColumns(const GemvCall& call) {
  if (!HasTallBlocks(call) || call.scales.block_columns == 1) return {};
  return MapLanes(call, 1, kWidth);
}

inline bool HasTensorScaleForEachTerm(const GemvCall& call) {
  return call.transpose && ScalesEachRow(call.tensor_scales);
}

inline int64_t RowBytes(const GemvCall& call) {
  return call.a.Size(-1) * RecordOf(call.a.format).bits / 8;
}

// Some kernels read whole steps, and so past the end of a ragged row. What they find there meets
// zeros or is dropped. The rows from which they would leave the buffer are copied.
class PaddedRows {
 public:
  // Makes it safe to read each row as if its width were a multiple of `step`.
  PaddedRows(const GemvCall& call, int step);

  const char* Safe(const char* row) const {
    return row < first_ ? row : copy_.data() + (row - first_);
  }

 private:
  const char* first_;
  std::vector<char> copy_;
};

// One entry of the batch.
struct Matrix {
  const GemvCall& call;
  const PaddedRows& padded;
  int64_t entry, columns, row_bytes, scale_matrix, tensor_matrix;
  const char* a;
  // The first vector, if they are float32.
  const float* x;
  // Whether `x` was prepared for a faster decoder, and so is not the caller's.
  bool is_prepared;

  Matrix(const GemvCall& call, const PaddedRows& padded, int64_t entry, bool is_prepared)
      : call(call),
        padded(padded),
        entry(entry),
        columns(call.a.Size(-1)),
        row_bytes(RowBytes(call)),
        scale_matrix(call.MatrixIndex(call.scales.grid, entry)),
        tensor_matrix(call.MatrixIndex(call.tensor_scales.grid, entry)),
        a(static_cast<const char*>(call.a.data) +
          call.MatrixIndex(call.a, entry) * call.a.Size(-2) * row_bytes),
        x(static_cast<const float*>(call.x.Row(call.result, entry * call.Vectors()))),
        is_prepared(is_prepared) {}

  const char* Row(int64_t row) const { return padded.Safe(a + row * row_bytes); }

  float TensorScale(int64_t row) const {
    const Array& grid = call.tensor_scales.grid;
    if (!grid) return 1;
    const int64_t rows = grid.Size(-2);
    return static_cast<const float*>(grid.data)[tensor_matrix * rows + (rows > 1 ? row : 0)];
  }

  // Stores the results for some outputs of some vectors, whose products lie `stride` apart and
  // start with the first of each range. Returns whether they are finite.
  bool StoreResults(Range vectors, Range outputs, float* products, int64_t stride = 0) const;

 private:
  // Stores the results again for those of the same products that may have overflowed.
  void RedoOverflows(int vector, Range outputs, const float* products) const;
};

inline int64_t MatrixBytes(const GemvCall& call) {
  return call.Matrices() * call.Outputs() * call.Terms() *
         std::max(SizeOf(call.a.format), call.Vectors());
}

}  // namespace jaxops

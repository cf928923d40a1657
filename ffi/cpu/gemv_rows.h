// What the kernels for gemv without a transpose share: tasks of rows, and the order of reading
// them.
#pragma once

#include "cpu/gemv.h"

namespace jaxops {

// Cuts all matrices into ranges of rows. Each thread calls `start()` once, and then its result with
// the entry of the batch and each range.
void ForRangesOfRows(const Workers& workers, const GemvCall& call, auto start) {
  constexpr int64_t kTaskBytes = 16 << 10;
  // Every tile height divides this.
  constexpr int64_t kRowsInStep = 12;
  const int64_t step_bytes = kRowsInStep * RowBytes(call);
  const int64_t task_rows =
      kRowsInStep * std::max<int64_t>(HasTallBlocks(call) ? 16 : 1, kTaskBytes / step_bytes);
  const int64_t parts = CeilDiv(call.Outputs(), task_rows);
  workers.RunRangesWithState(call.Matrices() * parts, MatrixBytes(call), [&] {
    return [&, visit = start()](int64_t first, int64_t last) mutable {
      for (int64_t entry = first / parts; entry * parts < last; ++entry) {
        const int64_t begin = std::max<int64_t>(0, first - entry * parts) * task_rows;
        visit(entry, Range{begin, Min(call.Outputs(), (last - entry * parts) * task_rows)});
      }
    };
  });
}

// Has `dot(products)` give `products[vector][row]`, and stores the results for these rows. Returns
// whether they are finite.
bool StoreDotProducts(const Matrix& matrix, Range rows, auto dot) {
  const GemvCall& call = matrix.call;
  const int64_t count = rows.Size();
  Scratch<float, 2048> room(call.Vectors() * count);
  float* const products = room.Data();
  dot(products);
  for (int vector = 0; vector < call.Vectors() && call.tensor_scales.grid; ++vector) {
    for (int64_t at = 0; at < count; ++at)
      products[vector * count + at] *= matrix.TensorScale(rows.begin + at);
  }
  return matrix.StoreResults({0, call.Vectors()}, rows, products, count);
}

// Reads a range of rows as `kRows` streams, since a core reads several long ones faster than one.
// Each tile has the next row of every stream. Streams that have ended repeat the last row.
template <int kRows>
class RowStreams {
 public:
  JAXOPS_INLINE RowStreams(const Matrix& matrix, Range range, bool scaled, float scale_boost)
      : tiles(CeilDiv(range.Size(), kRows)), range_(range) {
    for (int at = 0; at < kPrefetchBytes; at += 64) {
      for (int r = 0; r < kRows; ++r)
        __builtin_prefetch(matrix.a + (range.begin + r * tiles) * matrix.row_bytes + at);
    }
    for (int r = 0; r < kRows && scaled; ++r) {
      const int64_t first = range.begin + r * tiles;
      cursors[r].Start(matrix.call, matrix.entry, {first, Min(range.end, first + tiles)},
                       {0, matrix.columns}, scale_boost);
    }
  }

  JAXOPS_INLINE int64_t Row(int64_t tile, int r) const {
    return Min(range_.begin + tile + r * tiles, range_.end - 1);
  }

  const int64_t tiles;
  ScaleCursor cursors[kRows];

 private:
  const Range range_;
};

}  // namespace jaxops

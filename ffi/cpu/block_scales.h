// Brings a matrix's scales and zero points from their stored formats to gemv's inner loops.
#pragma once

#include <memory>
#include <vector>

#include "common/calls.h"
#include "cpu/simd.h"

namespace jaxops {

struct Range {
  int64_t begin, end;

  int64_t Size() const { return end - begin; }
};

// A row's scales and zero points, one for each block from the first that was asked for.
struct RowScales {
  const float *scales, *zero_points;
};

// Follows a run of a matrix's rows. It turns their scales and zero points into float32 a few
// hundred at a time, so that the inner loops need not know the stored formats.
class ScaleCursor {
 public:
  // It gives the scales for these columns, from the block of the first on, times `boost`.
  void Start(const GemvCall& call, int64_t entry, Range rows, Range columns, float boost = 1);

  // Each row must be in the same row of blocks as the last, or in the next.
  JAXOPS_INLINE RowScales At(int64_t row) {
    if (row >= block_end_) {
      block_end_ += block_rows_, at_ += blocks_;
      if (at_ >= filled_) Fill(row);
    }
    return {numbers_ + at_, numbers_ + capacity_ + at_};
  }

 private:
  // Enough to spread the cost of a refill, and few enough to stay in the first-level cache.
  static constexpr int64_t kScalesInFill = 256;

  void Fill(int64_t row);

  const GemvCall* call_;
  int64_t scale_matrix_, zero_matrix_, last_row_, block_rows_, first_block_, blocks_, capacity_;
  float boost_;
  int64_t block_end_ = 0, at_ = 0, filled_ = 0;
  // The scales, and `capacity_` later the zero points. Only long rows need the heap.
  float* numbers_;
  Floats small_[2 * (kScalesInFill / kWidth + 1)];
  std::unique_ptr<Floats[]> large_;
};

// Which blocks the lanes of a vector lie in.
struct LaneBlocks {
  // Each lane's block, counted from `first`.
  Mask places;
  int64_t first;

  // Each lane's number, from a row of them that starts with `first_block`.
  JAXOPS_INLINE Floats Of(const float* numbers, int64_t first_block) const {
    return Pick(numbers + (first - first_block), places);
  }
};

// One entry for each vector of a row, where a lane stands for `lane_columns` neighbouring columns.
// A lane has the block of its first column, and must not be wider than a block. Lanes past the
// row's end take its last block.
std::vector<LaneBlocks> MapLanes(const GemvCall& call, int lane_columns, int step);

// Reorders `count` numbers, which are whole steps.
using Arrange = void(float* numbers, int64_t count);

// The scales and the zero points of one row of blocks, with one of each for every column.
class ColumnScales {
 public:
  // They come in whole steps, which `arrange` puts in a decoder's order unless it is null. `map`
  // has a lane for each column, unless the blocks are one column wide.
  ColumnScales(const GemvCall& call, int64_t entry, Range rows, Range columns, int step,
               const std::vector<LaneBlocks>& map, Arrange* arrange);

  // Calls `visit(rows, scales)` with the rows in each row of blocks.
  void ForEachRowOfBlocks(auto visit) {
    for (int64_t begin = rows_.begin, end; begin < rows_.end; begin = end) {
      end = Min(rows_.end, RoundUp(begin + 1, call_.scales.block_rows));
      visit(Range{begin, end}, At(begin));
    }
  }

 private:
  RowScales At(int64_t row);

  const GemvCall& call_;
  const Range rows_, columns_;
  const int64_t vectors_;
  const std::vector<LaneBlocks>& map_;
  Arrange* const arrange_;
  ScaleCursor cursor_;
  std::unique_ptr<Floats[]> numbers_;
};

}  // namespace jaxops

// Brings a matrix's scales and zero points from their stored formats to gemv's inner loops.
#pragma once

#include <memory>
#include <vector>

#include "common/calls.h"
#include "cpu/simd.h"

namespace jaxops {

struct Range {
  int64_t begin, end;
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
};

// One entry for each vector of a row, where a lane stands for `lane_columns` neighbouring columns.
// That number must divide the blocks' width. Lanes past the row's end take its last block.
std::vector<LaneBlocks> MapLanes(const GemvCall& call, int lane_columns, int step);

}  // namespace jaxops

#include "cpu/block_scales.h"

#include <algorithm>

#include "cpu/row_view.h"

namespace jaxops {
namespace {

// Converts `runs` runs of `count` numbers, each from the next row of the grid, times `factor`, and
// joins them. It may write up to a vector past their end.
template <Format kFormat>
void ConvertRuns(const Array& grid, int64_t first, int64_t runs, int64_t count, float factor,
                 float* to) {
  const RowView<kFormat> from{grid.At(first)};
  const int64_t across = grid.Size(-1), next_fill = runs * across;
  if (count == across) count *= runs, runs = 1;
  for (int64_t run = 0; run < runs; ++run) {
    ForEachVector(0, count, [&](int64_t at, auto lanes) {
      from.Prefetch(next_fill + run * across + at);
      Write(to + run * count + at, from.Load(run * across + at, lanes) * factor);
    });
  }
}

auto ConverterOf(Format format) {
  switch (format) {
    case Format::kE8M0: return ConvertRuns<Format::kE8M0>;
    case Format::kS8: return ConvertRuns<Format::kS8>;
    case Format::kU8: return ConvertRuns<Format::kU8>;
    default: return WithFloatFormat(format, [](auto tag) { return &ConvertRuns<tag.value>; });
  }
}

}  // namespace

void ScaleCursor::Start(const GemvCall& call, int64_t entry, Range rows, Range columns,
                        float boost) {
  const BlockScales& scales = call.scales;
  call_ = &call, boost_ = boost, last_row_ = rows.end - 1, block_rows_ = scales.block_rows;
  scale_matrix_ = call.MatrixIndex(scales.grid, entry);
  zero_matrix_ = call.MatrixIndex(call.zero_points.grid, entry);
  first_block_ = columns.begin / scales.block_columns;
  blocks_ = CeilDiv(columns.end, scales.block_columns) - first_block_;
  capacity_ = RoundUp(std::max(blocks_, kScalesInFill), kWidth) + kWidth;
  if (blocks_ > kScalesInFill) large_.reset(new Floats[2 * capacity_ / kWidth]);
  numbers_ = reinterpret_cast<float*>(large_ ? large_.get() : small_);
}

void ScaleCursor::Fill(int64_t row) {
  const int64_t block_row = row / block_rows_;
  const int64_t runs = Min((capacity_ - kWidth) / blocks_, last_row_ / block_rows_ - block_row + 1);
  block_end_ = (block_row + 1) * block_rows_, at_ = 0, filled_ = runs * blocks_;
  const auto convert = [&](const Array& grid, int64_t matrix, float factor, float* to) {
    const int64_t first = (matrix * grid.Size(-2) + block_row) * grid.Size(-1) + first_block_;
    ConverterOf(grid.format)(grid, first, runs, blocks_, factor, to);
  };
  convert(call_->scales.grid, scale_matrix_, boost_, numbers_);
  if (call_->zero_points.grid)
    convert(call_->zero_points.grid, zero_matrix_, 1, numbers_ + capacity_);
}

std::vector<LaneBlocks> MapLanes(const GemvCall& call, int lane_columns, int step) {
  const int64_t columns = call.a.Size(-1), width = call.scales.block_columns;
  std::vector<LaneBlocks> map(RoundUp(columns, step) / (lane_columns * kWidth));
  int64_t column = 0, block = 0, block_end = width;
  for (LaneBlocks& vector : map) {
    int32_t places[kWidth];
    for (int lane = 0; lane < kWidth; ++lane, column += lane_columns) {
      if (column >= block_end && column < columns) ++block, block_end += width;
      if (lane == 0) vector.first = block;
      places[lane] = block - vector.first;
    }
    vector.places = Read<Mask>(places);
  }
  return map;
}

ColumnScales::ColumnScales(const GemvCall& call, int64_t entry, Range rows, Range columns, int step,
                           const std::vector<LaneBlocks>& map, Arrange* arrange)
    : call_(call),
      rows_(rows),
      columns_(columns),
      vectors_(RoundUp(columns.Size(), step) / kWidth),
      map_(map),
      arrange_(arrange),
      numbers_(new Floats[2 * vectors_]) {
  cursor_.Start(call, entry, rows, columns);
}

RowScales ColumnScales::At(int64_t row) {
  const RowScales blocks = cursor_.At(row);
  const int64_t first_block = columns_.begin / call_.scales.block_columns, width = columns_.Size();
  const auto spread = [&](const float* from, Floats* to) {
    float* const numbers = reinterpret_cast<float*>(to);
    if (call_.scales.block_columns == 1) {
      std::copy_n(from, width, numbers);
    } else {
      const LaneBlocks* const map = &map_[columns_.begin / kWidth];
      for (int64_t at = 0; at * kWidth < width; ++at) to[at] = map[at].Of(from, first_block);
    }
    std::fill(numbers + width, numbers + vectors_ * kWidth, 0);
    if (arrange_) arrange_(numbers, vectors_ * kWidth);
    return numbers;
  };
  return {spread(blocks.scales, &numbers_[0]),
          call_.zero_points.grid ? spread(blocks.zero_points, &numbers_[vectors_]) : nullptr};
}

}  // namespace jaxops

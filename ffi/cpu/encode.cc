// Divides by given block scales and rounds to fp8.
#include "cpu/kernels.h"
#include "cpu/row_view.h"

namespace jaxops {
namespace {

// A task is so many columns of a row.
constexpr int64_t kTileColumns = 1024;

// Gathers the quotients of consecutive elements, so that short rows are rounded in full vectors.
class Encoder {
 public:
  Encoder(const Array& codes, int64_t first) : codes_(codes), next_(first) {}

  // Takes up to a tile of `quotient(at, lanes)`.
  JAXOPS_INLINE void Add(int64_t begin, int64_t end, auto quotient) {
    float* const to = quotients_ + filled_;
    ForEachVector(begin, end, [=](int64_t at, auto lanes) JAXOPS_INLINE_LAMBDA {
      Write(to + (at - begin), quotient(at, lanes));
    });
    if ((filled_ += end - begin) >= kTileColumns) Flush();
  }

  void Flush() {
    WithFloatFormat(codes_.format, [&](auto tag) {
      const RowView<tag.value> to{codes_.At(next_)};
      const FloatRowView from{quotients_};
      ForEachVector(0, filled_,
                    [=](int64_t at, auto lanes) { to.Store(at, lanes, from.Load(at, lanes)); });
    });
    next_ += filled_, filled_ = 0;
  }

 private:
  const Array& codes_;
  int64_t next_, filled_ = 0;
  alignas(64) float quotients_[2 * kTileColumns + kWidth];
};

template <Format kFormat>
JAXOPS_INLINE void EncodeTile(RowView<kFormat> x, const BlockScales& scales, int64_t first_scale,
                              int64_t begin, int64_t end, Encoder& encoder) {
  if (scales.block_columns == 1 && scales.grid.format == Format::kF32) {
    const FloatRowView each{scales.grid.At(first_scale)};
    return encoder.Add(begin, end, [=](int64_t at, auto lanes) {
      return x.Load(at, lanes) / each.Load(at, lanes);
    });
  }
  for (int64_t block = begin ? begin / scales.block_columns : 0; begin < end; ++block) {
    const int64_t stop = Min(end, (block + 1) * scales.block_columns);
    const float scale = LoadScale(scales.grid, first_scale + block);
    encoder.Add(begin, stop, [=](int64_t at, auto lanes) { return x.Load(at, lanes) / scale; });
    begin = stop;
  }
}

template <Format kFormat>
void EncodeTiles(const EncodeCall& call, int64_t task, int64_t end) {
  const BlockScales& scales = call.scales;
  const int batch_rank = call.codes.rank - 2;
  const int64_t height = call.codes.Size(-2), width = call.codes.Size(-1);
  const bool has_all_rows = call.x.Count(call.x.rank - 1) == call.codes.Count(batch_rank + 1);
  const int64_t tiles = CeilDiv(width, kTileColumns);
  int64_t row = task / tiles, column = task % tiles * kTileColumns;
  Encoder encoder(call.codes, row * width + column);
  while (task < end) {
    // Divisions would take most of a short row's time, so they come once for a row of blocks.
    const int64_t own_row = row % height,
                  first_scale = scales.RowStart(
                      scales.grid.BroadcastIndex(call.codes, batch_rank, row / height), own_row);
    const int64_t stop = row + Min(height, RoundUp(own_row + 1, scales.block_rows)) - own_row;
    for (; task < end && row < stop; ++task) {
      const RowView<kFormat> x{has_all_rows ? call.x.At(row * width) : call.x.Row(call.codes, row),
                               call.x.format};
      EncodeTile(x, scales, first_scale, column, Min(width, column + kTileColumns), encoder);
      if ((column += kTileColumns) >= width) column = 0, ++row;
    }
  }
  encoder.Flush();
}

}  // namespace

void EncodeBlocks(const Workers& workers, const EncodeCall& call) {
  const int64_t rows = call.codes.Count(call.codes.rank - 1), width = call.codes.Size(-1);
  WithSharedFormat({&call.x}, [&](auto tag) {
    workers.RunRanges(
        rows * CeilDiv(width, kTileColumns), 4 * rows * width,
        [&](int64_t begin, int64_t end) { EncodeTiles<tag.value>(call, begin, end); });
  });
}

}  // namespace jaxops

// Divides by given block scales and rounds to fp8.
#include "cpu/kernels.h"
#include "cpu/row_view.h"

namespace jaxops {

void EncodeBlocks(const Workers& workers, const EncodeCall& call) {
  constexpr int64_t kTaskColumns = 1 << 14;
  const BlockScales& scales = call.scales;
  const int batch_rank = call.codes.rank - 2;
  const int64_t height = call.codes.Size(-2), width = call.codes.Size(-1);
  const int64_t rows = call.codes.Count(batch_rank + 1), tiles = CeilDiv(width, kTaskColumns);
  workers.Run(rows * tiles, 4 * rows * width, [&](int64_t task) {
    const int64_t row = task / tiles, end = Min(width, (task % tiles + 1) * kTaskColumns);
    const RowView<kRuntimeFormat> x{call.x.Row(call.codes, row), call.x.format};
    const RowView<kRuntimeFormat> codes{call.codes.At(row * width), call.codes.format};
    const int64_t first_scale = scales.RowStart(
        scales.grid.BroadcastIndex(call.codes, batch_rank, row / height), row % height);
    int64_t begin = task % tiles * kTaskColumns;
    if (scales.block_columns == 1 && scales.grid.format == Format::kF32) {
      const FloatRowView each{scales.grid.At(first_scale)};
      return ForEachVector(begin, end, [&](int64_t at, auto lanes) {
        codes.Store(at, lanes, x.Load(at, lanes) / each.Load(at, lanes));
      });
    }
    for (int64_t block = begin / scales.block_columns; begin < end; ++block) {
      const int64_t stop = Min(end, (block + 1) * scales.block_columns);
      const float scale = LoadScale(scales.grid, first_scale + block);
      ForEachVector(begin, stop, [&](int64_t at, auto lanes) {
        codes.Store(at, lanes, x.Load(at, lanes) / scale);
      });
      begin = stop;
    }
  });
}

}  // namespace jaxops

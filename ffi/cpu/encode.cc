// Divides by given block scales and rounds to fp8.
#include "cpu/kernels.h"
#include "cpu/stream.h"

namespace jaxops {

void EncodeBlocks(const Workers& workers, const EncodeCall& call) {
  constexpr int64_t kTaskColumns = 1 << 14;
  const BlockScales& scales = call.scales;
  const int batch_rank = call.codes.rank - 2;
  const int64_t height = call.codes.Size(-2), width = call.codes.Size(-1);
  const int64_t rows = call.codes.Count(batch_rank + 1), strips = CeilDiv(width, kTaskColumns);
  workers.Run(rows * strips, 4 * rows * width, [&](int64_t task) {
    const int64_t row = task / strips, end = Min(width, (task % strips + 1) * kTaskColumns);
    const Stream<kAny> x{call.x.Row(call.codes, row), call.x.format};
    const Stream<kAny> codes{call.codes.At(row * width), call.codes.format};
    const int64_t first_scale =
        scales.RowStart(scales.grid.Follow(call.codes, batch_rank, row / height), row % height);
    int64_t begin = task % strips * kTaskColumns;
    if (scales.block_columns == 1 && scales.grid.format == Format::kF32) {
      const FloatStream each{scales.grid.At(first_scale)};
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

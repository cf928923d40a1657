// What the norm's two passes share: walking a row, and its root mean square.
#pragma once

#include <cmath>
#include <numeric>
#include <vector>

#include "common/calls.h"
#include "cpu/stream.h"
#include "cpu/workers.h"

namespace jaxops {

// A long row is cut into chunks for the workers. The cuts depend on its length alone.
struct RowWalk {
  static constexpr int64_t kChunk = 1 << 15;

  const Workers& workers;
  int64_t length;

  // The last pass over a row keeps the memory busy by fetching the next one, if the cache has room.
  int64_t Ahead() const { return length <= kChunk ? length : 256; }

  // Calls `visit(begin, end)`.
  template <typename Visit>
  JAXOPS_INLINE void ForEachChunk(Visit visit) const {
    if (length <= kChunk) return visit(0, length);
    workers.Run(CeilDiv(length, kChunk), 4 * length,
                [&](int64_t chunk) { visit(chunk * kChunk, Min(length, (chunk + 1) * kChunk)); });
  }

  // Combines `part(begin, end)` over the chunks, in order.
  template <typename Part, typename Combine = std::plus<>>
  JAXOPS_INLINE double Reduce(Part part, Combine combine = {}) const {
    if (length <= kChunk) return part(0, length);
    std::vector<double> parts(CeilDiv(length, kChunk));
    ForEachChunk([&](int64_t begin, int64_t end) { parts[begin / kChunk] = part(begin, end); });
    return std::accumulate(parts.begin(), parts.end(), 0.0, combine);
  }
};

// Sums the squares again, scaled by a power of two, if they left float32's range.
template <Format kFormat>
InverseRms FindInverseRms(const RowWalk& walk, Stream<kFormat> x, float eps) {
  const auto squares = [&](auto rescale) {
    return walk.Reduce([=](int64_t begin, int64_t end) {
      return SumOfVectors(begin, end, [=](int64_t at, auto lanes) {
        const Floats value = rescale(x.Load(at, lanes));
        return value * value;
      });
    });
  };
  double sum = squares([](Floats value) { return value; });
  if (std::isinf(sum) || sum / walk.length + eps < 0x1p-100) {
    const float scale = std::isinf(sum) ? 0x1p-70f : 0x1p96f;
    sum = squares([=](Floats value) { return value * scale; }) / scale / scale;
  }
  return InverseRms::Of(sum, walk.length, eps);
}

// Few long rows are shared chunk by chunk, and all others row by row.
inline bool SharesWithinRows(int64_t row_tasks, int64_t length) {
  return row_tasks < 32 && length > 4 * RowWalk::kChunk;
}

}  // namespace jaxops

// What the norm's two passes share: cutting a row into chunks, and its root mean square.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "common/calls.h"
#include "cpu/row_view.h"
#include "cpu/workers.h"

namespace jaxops {

// A long row is cut into chunks for the workers. The cuts depend on the shape alone.
struct RowChunks {
  static constexpr int64_t kChunkElements = 1 << 15;

  const Workers& workers;
  int64_t length;
  // In the strided norm, the number of rows that lie side by side and are read together.
  int64_t width = 1;
  int64_t chunk = std::max<int64_t>(kChunkElements / width, 128);

  // The last pass over a row keeps the memory busy by fetching the next one, if the cache has room.
  int64_t PrefetchDistance() const { return length <= chunk ? length : 256; }

  // Calls `visit(begin, end)`.
  template <typename Visit>
  JAXOPS_INLINE void ForEachChunk(Visit visit) const {
    if (length <= chunk) return visit(0, length);
    workers.Run(CeilDiv(length, chunk), 4 * length * width,
                [&](int64_t number) { visit(number * chunk, Min(length, (number + 1) * chunk)); });
  }

  // Combines `part(begin, end)` over the chunks, in order.
  template <typename Part, typename Combine = std::plus<>>
  JAXOPS_INLINE double Reduce(Part part, Combine combine = {}) const {
    if (length <= chunk) return part(0, length);
    std::vector<double> parts(CeilDiv(length, chunk));
    ForEachChunk([&](int64_t begin, int64_t end) { parts[begin / chunk] = part(begin, end); });
    return std::accumulate(parts.begin(), parts.end(), 0.0, combine);
  }
};

// Sums the squares again, scaled by a power of two, if they left float32's range.
template <Format kFormat>
InverseRms FindInverseRms(const RowChunks& chunks, RowView<kFormat> x, float eps) {
  const auto squares = [&](auto rescale) {
    return chunks.Reduce([=](int64_t begin, int64_t end) {
      return SumOfVectors(begin, end, [=](int64_t at, auto lanes) {
        const Floats value = rescale(x.Load(at, lanes));
        return value * value;
      });
    });
  };
  double sum = squares([](Floats value) { return value; });
  if (std::isinf(sum) || sum / chunks.length + eps < 0x1p-100) {
    const float scale = std::isinf(sum) ? 0x1p-70f : 0x1p96f;
    sum = squares([=](Floats value) { return value * scale; }) / scale / scale;
  }
  return InverseRms::Of(sum, chunks.length, eps);
}

// `InverseRms` for a row in each lane.
struct InverseRmsOfLanes {
  Floats prescale = Splat(1), factor = Splat(1);

  InverseRmsOfLanes() = default;

  JAXOPS_INLINE InverseRmsOfLanes(DoublePair squares, int64_t length, float eps) {
    const auto inverse_of = [&](Doubles sum) {
      return 1 / Sqrt(sum * (1.0 / length) + double{eps});
    };
    const DoublePair inverse{inverse_of(squares.low), inverse_of(squares.high)};
    const Floats rounded = ToFloats(inverse);
    prescale = rounded < 0x1p-48f ? Splat(0x1p-8f) : rounded > 0x1p48f ? Splat(0x1p42f) : Splat(1);
    factor = ToFloats(inverse * ToDoubles(1 / prescale));
  }

  // The backward pass's, from the sums of `x * g`.
  JAXOPS_INLINE Floats Projection(DoublePair products, int64_t length) const {
    const DoublePair sums = products * ToDoubles(prescale) * ToDoubles(factor);
    return ToFloats({sums.low * (1.0 / length), sums.high * (1.0 / length)});
  }
};

// Takes and gives the bits of absolute values. They order as the values do, and compare in a cycle.
JAXOPS_INLINE Mask LargerFiniteMagnitude(Mask so_far, Floats value) {
  const Mask magnitude = BitCast<Mask>(Abs(value));
  const Mask finite = magnitude & (magnitude < BitCast<int32_t>(INFINITY));
  return finite > so_far ? finite : so_far;
}

// Whether the threads split each row by chunks, because there are too few rows to keep them busy.
// Otherwise each thread takes whole rows.
inline bool SplitsRows(int64_t row_tasks, const RowChunks& chunks) {
  return row_tasks < 32 && chunks.length > std::max<int64_t>(4, row_tasks) * chunks.chunk;
}

}  // namespace jaxops

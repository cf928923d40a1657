// The norm's backward pass. Each task sums the parameter gradients of its own rows, and the tasks'
// sums are added in a fixed order.
#include <algorithm>

#include "cpu/kernels.h"
#include "cpu/norm_gradient.h"
#include "cpu/norm_short.h"
#include "cpu/norm_strided.h"
#include "cpu/row.h"

namespace jaxops {
namespace {

// Longer float32 chains would break the bound on the weight gradient.
constexpr int64_t kChainRows = 32;
constexpr int64_t kMaxTasks = 64;

template <Format kFormat>
void BackwardRow(const NormBackwardCall& call, const RowChunks& chunks, int64_t row,
                 ParameterSums sums) {
  const auto views = BackwardViews<kFormat>::Of(call, [&](const Array& array) {
    return RowView<kFormat>{array.Row(call.dy, row), array.format};
  });
  const auto x = views.x, dy = views.dy;
  const FloatRowView weight{call.weight.Row(call.dy, row)}, dweight{sums.dweight},
      dbias{sums.dbias};
  const InverseRms inverse = FindInverseRms(chunks, x, call.eps);
  const auto x_hat = [=](int64_t at, auto lanes) {
    return x.Load(at, lanes) * inverse.prescale * inverse.factor;
  };
  const auto weighted = [=](Floats value, int64_t at, auto lanes) {
    return weight ? value * weight.Load(at, lanes) : value;
  };

  const float projection = chunks.Reduce([=](int64_t begin, int64_t end) {
    return SumOfVectors(begin, end, [=](int64_t at, auto lanes) {
      return weighted(dy.Load(at, lanes), at, lanes) * x_hat(at, lanes);
    });
  }) / chunks.length;

  const int64_t ahead = chunks.PrefetchDistance();
  chunks.ForEachChunk([=](int64_t begin, int64_t end) {
    ForEachVector(begin, end, [=](int64_t at, auto lanes) {
      x.Prefetch(at + ahead), dy.Prefetch(at + ahead);
      const Floats x_hat_value = x_hat(at, lanes), dy_value = dy.Load(at, lanes);
      views.StoreDx(at, lanes, weighted(dy_value, at, lanes), x_hat_value, projection,
                    inverse.prescale, inverse.factor);
      if (dweight) dweight.Store(at, lanes, dweight.Load(at, lanes) + dy_value * x_hat_value);
      if (dbias) dbias.Store(at, lanes, dbias.Load(at, lanes) + dy_value);
    });
  });
}

// The row of `whole` that is the `member`-th of those summed into row `group` of `summed`.
int64_t RowOf(const Array& whole, const Array& summed, int64_t group, int64_t member) {
  if (whole.rank == 2) return group + member;
  int64_t row = 0, stride = 1;
  for (int axis = whole.rank - 2; axis >= 0; --axis) {
    int64_t& counter = summed && summed.sizes[axis] > 1 ? group : member;
    row += counter % whole.sizes[axis] * stride;
    counter /= whole.sizes[axis];
    stride *= whole.sizes[axis];
  }
  return row;
}

}  // namespace

void NormBackward(const Workers& workers, const NormBackwardCall& given) {
  const AsFloat32 weight(given.weight, given.weight_offset);
  NormBackwardCall call = given;
  call.weight = weight.array;
  const Array& summed = call.dweight ? call.dweight : call.dbias;
  const int64_t length = call.Length(), rows = call.dy.Count(call.dy.rank - 1);
  const int64_t tiles = ColumnTile::Count(call.stride), tile_width = ColumnTile::Width(call.stride);
  const int64_t groups = summed ? summed.Count(summed.rank - 1) : 1,
                members = rows / groups * tiles;
  // Fewer rows would not pay for a task's partial sums.
  const bool is_short = HasShortRows(length, call.stride);
  // Short rows have a chain in each lane, to which every row of the stride adds a term.
  const int64_t chain_rows = is_short ? kChainRows / call.stride * kWidth : kChainRows;
  const int64_t min_task_rows = is_short ? chain_rows
                                : summed ? CeilDiv(kChainRows, tile_width)
                                         : 1;
  const int64_t task_rows = std::max(min_task_rows, CeilDiv(members, CeilDiv(kMaxTasks, groups)));
  const int64_t parts = CeilDiv(members, task_rows),
                width = (!!call.dweight + !!call.dbias) * length;
  const std::unique_ptr<float[]> partials(new float[groups * parts * width]);

  const Workers serial;
  const bool splits_rows = SplitsRows(groups * parts, {serial, length, tile_width});
  const RowChunks chunks{splits_rows ? workers : serial, length, tile_width};
  WithSharedFormat({&call.x, &call.dy, &call.dsum, &call.dx[0], &call.dx[1]}, [&](auto tag) {
    (splits_rows ? serial : workers)
        .Run(groups * parts, 8 * rows * length * call.stride, [&](int64_t task) {
          float* const chain = partials.get() + task * width;
          const ParameterSums sums{call.dweight ? chain : nullptr,
                                   call.dbias ? chain + width - length : nullptr};
          std::vector<double> totals(task_rows > chain_rows ? width : 0);
          const int64_t begin = task % parts * task_rows, end = Min(members, begin + task_rows);
          for (int64_t first = begin; first < end; first += chain_rows) {
            std::fill_n(chain, width, 0);
            const int64_t count = Min(chain_rows, end - first);
            int64_t own_rows[kWidth * kChainRows];
            for (int64_t at = 0; at < count; ++at)
              own_rows[at] = RowOf(call.dy, summed, task / parts,
                                   tiles == 1 ? first + at : (first + at) / tiles);
            if (is_short) ShortNormBackward(call, own_rows, count, sums);
            for (int64_t at = 0; at < count && !is_short; ++at) {
              const int64_t row = own_rows[at];
              if (call.stride == 1)
                BackwardRow<tag.value>(call, chunks, row, sums);
              else
                StridedNormBackward(call, chunks,
                                    ColumnTile::Of(row, (first + at) % tiles, call.stride), sums);
            }
            std::transform(totals.begin(), totals.end(), chain, totals.begin(), std::plus<>());
          }
          std::copy(totals.begin(), totals.end(), chain);
        });
  });

  constexpr int64_t kColumns = 512;
  const int64_t pieces = CeilDiv(length, kColumns);
  for (const Array* gradient : {&call.dweight, &call.dbias}) {
    if (!*gradient) continue;
    const float* const own = partials.get() + (gradient == &call.dbias ? width - length : 0);
    workers.Run(groups * pieces, 4 * groups * parts * length, [&](int64_t task) {
      const int64_t group = task / pieces, first = task % pieces * kColumns,
                    count = Min(kColumns, length - first);
      double totals[kColumns] = {};
      for (int64_t part = group * parts; part < (group + 1) * parts; ++part) {
        std::transform(totals, totals + count, own + part * width + first, totals, std::plus<>());
      }
      for (int64_t at = 0; at < count; ++at)
        gradient->Store(group * length + first + at, totals[at]);
    });
  }
}

}  // namespace jaxops

// The forward norm. A row comes from memory once; the later passes find it in the cache.
#include <algorithm>

#include "cpu/kernels.h"
#include "cpu/norm_strided.h"
#include "cpu/row.h"

namespace jaxops {
namespace {

constexpr int64_t kTaskElements = 1 << 14;
// A short row would wait for its own square root. So rows are measured in batches, whose roots
// overlap, and are then scaled from the L1 cache.
constexpr int64_t kBatchRows = 16, kBatchElements = 1 << 11;

template <typename Value>
float FiniteAmax(int64_t begin, int64_t end, Value value) {
  // Absolute values order as their bits do, and integers compare in one cycle.
  const auto larger = [](auto a, auto b) { return a > b ? a : b; };
  Mask amax = {};
  ForEachVector(begin, end, [&](int64_t at, auto lanes) {
    const Mask magnitude = BitCast<Mask>(Abs(value(at, lanes)));
    amax = larger(magnitude & (magnitude < BitCast<int32_t>(INFINITY)), amax);
  });
  return BitCast<float>(Reduce<int32_t, kWidth>(amax, larger));
}

template <Format kCodes, typename Value>
void Quantize(const NormCall& call, const RowChunks& chunks, int64_t row, Value value) {
  const RowView<kCodes> codes{call.y.At(row * chunks.length)};
  const int64_t groups = call.scales.Size(-1), size = chunks.length / groups;
  const RowChunks group_chunks{chunks.workers, size};
  for (int64_t group = 0; group < groups; ++group) {
    const int64_t first = group * size;
    const float amax = group_chunks.Reduce(
        [=](int64_t begin, int64_t end) { return FiniteAmax(first + begin, first + end, value); },
        [](double a, double b) { return std::max(a, b); });
    const float scale = StoreScaleFor(amax, codes.format, call.scales, row * groups + group);
    const ScaleDivisor divisor(call, scale);
    group_chunks.ForEachChunk([=](int64_t begin, int64_t end) {
      ForEachVector(first + begin, first + end, [=](int64_t at, auto lanes) {
        codes.Store(at, lanes, divisor.Divide(value(at, lanes)));
      });
    });
  }
}

// What is normalised, which is the sum if there is a residual.
template <Format kFormat>
struct MeasuredRow {
  RowView<kFormat> x;
  InverseRms inverse;
};

template <Format kFormat>
JAXOPS_INLINE MeasuredRow<kFormat> Measure(const NormCall& call, const RowChunks& chunks,
                                           int64_t row) {
  using Row = RowView<kFormat>;
  Row x{call.x.Row(call.y, row), call.x.format};
  if (call.residual) {
    const Row residual{call.residual.Row(call.y, row), call.residual.format};
    const Row sum{call.sum.At(row * chunks.length), call.sum.format};
    chunks.ForEachChunk([=](int64_t begin, int64_t end) {
      ForEachVector(begin, end, [=](int64_t at, auto lanes) {
        sum.Store(at, lanes, x.Load(at, lanes) + residual.Load(at, lanes));
      });
    });
    x = sum;
  }
  return {x, call.normalise ? FindInverseRms(chunks, x, call.eps) : InverseRms()};
}

// It also fetches the elements that lie `ahead` of its own.
template <Format kFormat>
JAXOPS_INLINE void Scale(const NormCall& call, const RowChunks& chunks, int64_t row,
                         MeasuredRow<kFormat> measured, int64_t ahead) {
  const RowView<kFormat> x = measured.x;
  const InverseRms inverse = measured.inverse;
  const FloatRowView weight{call.weight.Row(call.y, row)}, bias{call.bias.Row(call.y, row)};
  const auto value = [=](int64_t at, auto lanes) {
    Floats result = x.Load(at, lanes) * inverse.prescale * inverse.factor;
    if (weight) result *= weight.Load(at, lanes);
    return bias ? result + bias.Load(at, lanes) : result;
  };
  if (call.scales) {
    return WithFloatFormat(call.y.format, [&](auto codes) {
      if constexpr (IsFp8(codes.value)) Quantize<codes.value>(call, chunks, row, value);
    });
  }
  const RowView<kFormat> y{call.y.At(row * chunks.length), call.y.format};
  chunks.ForEachChunk([=](int64_t begin, int64_t end) {
    ForEachVector(begin, end, [=](int64_t at, auto lanes) {
      x.Prefetch(at + ahead);
      y.Store(at, lanes, value(at, lanes));
    });
  });
}

template <Format kFormat>
void NormRows(const NormCall& call, const RowChunks& chunks, int64_t begin, int64_t end) {
  const int64_t batch = std::clamp<int64_t>(kBatchElements / chunks.length, 1, kBatchRows);
  for (int64_t first = begin; first < end; first += batch) {
    const int64_t count = Min(batch, end - first);
    MeasuredRow<kFormat> rows[kBatchRows];
    for (int64_t at = 0; at < count; ++at) rows[at] = Measure<kFormat>(call, chunks, first + at);
    for (int64_t at = 0; at < count; ++at)
      Scale(call, chunks, first + at, rows[at], batch * chunks.PrefetchDistance());
  }
}

}  // namespace

void Norm(const Workers& workers, const NormCall& given) {
  const AsFloat32 weight(given.weight, given.weight_offset), bias(given.bias);
  NormCall call = given;
  call.weight = weight.array, call.bias = bias.array;
  const int64_t length = call.Length(), tiles = ColumnTile::Count(call.stride),
                width = ColumnTile::Width(call.stride);
  const int64_t count = call.Rows() * tiles, in_task = CeilDiv(kTaskElements, length * width);
  const Workers serial;
  const bool splits_rows = SplitsRows(count, {serial, length, width});
  const RowChunks chunks{splits_rows ? workers : serial, length, width};
  const int64_t bytes = count * length * width * (SizeOf(call.x.format) + SizeOf(call.y.format));
  WithSharedFormat(
      {&call.x, &call.residual, &call.sum, call.scales ? &call.x : &call.y}, [&](auto tag) {
        (splits_rows ? serial : workers)
            .RunRanges(CeilDiv(count, in_task), bytes, [&](int64_t begin, int64_t end) {
              begin *= in_task, end = Min(count, end * in_task);
              if (call.stride == 1) return NormRows<tag.value>(call, chunks, begin, end);
              for (int64_t at = begin; at < end; ++at)
                StridedNorm(call, chunks, ColumnTile::Of(at / tiles, at % tiles, call.stride));
            });
      });
}

}  // namespace jaxops

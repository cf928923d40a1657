// The forward norm. A row comes from memory once; the later passes find it in the cache.
#include <algorithm>

#include "cpu/kernels.h"
#include "cpu/norm_short.h"
#include "cpu/norm_strided.h"
#include "cpu/row.h"

namespace jaxops {
namespace {

constexpr int64_t kTaskElements = 1 << 14;
// A row's own sum across lanes and square root cost as much as a hundred of its elements. So up to
// this length, `kWidth` rows are measured together, and are then scaled from the L1 cache.
constexpr int64_t kLongestInBatch = 256;

template <typename Value>
float FiniteAmax(int64_t begin, int64_t end, Value value) {
  Mask amax = {};
  ForEachVector(begin, end, [&](int64_t at, auto lanes) {
    amax = LargerFiniteMagnitude(amax, value(at, lanes));
  });
  return BitCast<float>(
      Reduce<int32_t, kWidth>(amax, [](auto a, auto b) { return a > b ? a : b; }));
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

// Gives what is normalised, which is the sum if there is a residual.
template <Format kFormat>
JAXOPS_INLINE RowView<kFormat> AddResidual(const NormCall& call, const RowChunks& chunks,
                                           int64_t row) {
  using Row = RowView<kFormat>;
  const Row x{call.x.Row(call.y, row), call.x.format};
  if (!call.residual) return x;
  const Row residual{call.residual.Row(call.y, row), call.residual.format};
  const Row sum{call.sum.At(row * chunks.length), call.sum.format};
  chunks.ForEachChunk([=](int64_t begin, int64_t end) {
    ForEachVector(begin, end, [=](int64_t at, auto lanes) {
      sum.Store(at, lanes, x.Load(at, lanes) + residual.Load(at, lanes));
    });
  });
  return sum;
}

// Each lane gets the inverse of one row.
template <Format kFormat>
JAXOPS_INLINE InverseRmsOfLanes MeasureBatch(const RowChunks& chunks,
                                             const RowView<kFormat> (&rows)[kWidth], float eps) {
  // As in `SumOfVectors`, float32 chains are 16 long.
  constexpr int64_t kChain = 16 * kWidth;
  DoublePair totals = {};
  for (int64_t begin = 0; begin < chunks.length; begin += kChain) {
    Floats sums[kWidth];
    Unroll<kWidth>([&](int r) JAXOPS_INLINE_LAMBDA { sums[r] = Floats(); });
    ForEachVector(begin, Min(chunks.length, begin + kChain),
                  [&](int64_t at, auto lanes) JAXOPS_INLINE_LAMBDA {
                    Unroll<kWidth>([&](int r) JAXOPS_INLINE_LAMBDA {
                      const Floats value = rows[r].Load(at, lanes);
                      sums[r] += value * value;
                    });
                  });
    totals = totals + ToDoubles(SumEach(sums));
  }
  InverseRmsOfLanes inverse(totals, chunks.length, eps);
  // Only a sum that may have left float32's range needs a prescale.
  for (int r = 0; r < kWidth && !All(inverse.prescale == 1); ++r) {
    if (inverse.prescale[r] == 1) continue;
    const InverseRms own = FindInverseRms(chunks, rows[r], eps);
    inverse.prescale[r] = own.prescale, inverse.factor[r] = own.factor;
  }
  return inverse;
}

template <Format kFormat>
struct NormalisedRow {
  RowView<kFormat> x;
  InverseRms inverse;
  FloatRowView weight, bias;

  JAXOPS_INLINE Floats operator()(int64_t at, auto lanes) const {
    Floats result = x.Load(at, lanes) * inverse.prescale * inverse.factor;
    if (weight) result *= weight.Load(at, lanes);
    return bias ? result + bias.Load(at, lanes) : result;
  }

  // It also fetches the elements that lie `ahead` of its own.
  JAXOPS_INLINE void Store(RowView<kFormat> y, int64_t begin, int64_t end, int64_t ahead) const {
    ForEachVector(begin, end, [=, row = *this](int64_t at, auto lanes) JAXOPS_INLINE_LAMBDA {
      row.x.Prefetch(at + ahead);
      y.Store(at, lanes, row(at, lanes));
    });
  }
};

template <Format kFormat>
JAXOPS_INLINE void Scale(const NormCall& call, const RowChunks& chunks, int64_t row,
                         RowView<kFormat> x, InverseRms inverse, bool is_in_batch) {
  const NormalisedRow<kFormat> value{
      x, inverse, {call.weight.Row(call.y, row)}, {call.bias.Row(call.y, row)}};
  if (call.scales) {
    return WithFloatFormat(call.y.format, [&](auto codes) {
      if constexpr (IsFp8(codes.value)) Quantize<codes.value>(call, chunks, row, value);
    });
  }
  const RowView<kFormat> y{call.y.At(row * chunks.length), call.y.format};
  if (is_in_batch) return value.Store(y, 0, chunks.length, kWidth * chunks.length);
  chunks.ForEachChunk([=, ahead = chunks.PrefetchDistance()](int64_t begin, int64_t end) {
    value.Store(y, begin, end, ahead);
  });
}

template <Format kFormat>
void NormRows(const NormCall& given, const RowChunks& chunks, int64_t begin, int64_t end) {
  // The compiler would load the original again after each store.
  const NormCall call = given;
  if (chunks.length > kLongestInBatch || !call.normalise) {
    for (int64_t row = begin; row < end; ++row) {
      const auto x = AddResidual<kFormat>(call, chunks, row);
      Scale(call, chunks, row, x,
            call.normalise ? FindInverseRms(chunks, x, call.eps) : InverseRms(), false);
    }
    return;
  }
  for (int64_t first = begin; first < end; first += kWidth) {
    const int count = Min(kWidth, end - first);
    RowView<kFormat> rows[kWidth];
    for (int r = 0; r < kWidth; ++r)
      rows[r] = r < count ? AddResidual<kFormat>(call, chunks, first + r) : rows[0];
    const InverseRmsOfLanes inverse = MeasureBatch(chunks, rows, call.eps);
    for (int r = 0; r < count; ++r)
      Scale(call, chunks, first + r, rows[r], {inverse.prescale[r], inverse.factor[r]}, true);
  }
}

}  // namespace

void Norm(const Workers& workers, const NormCall& given) {
  const AsFloat32 weight(given.weight, given.weight_offset), bias(given.bias);
  NormCall call = given;
  call.weight = weight.array, call.bias = bias.array;
  const int64_t length = call.Length(), tiles = ColumnTile::Count(call.stride),
                width = ColumnTile::Width(call.stride);
  // Without scales to find, a batch of rows is faster as soon as each fills a few vectors.
  const bool is_short =
      HasShortRows(length, call.stride) && (call.scales || call.stride > 1 || length < 4 * kWidth);
  const int64_t count = call.Rows() * tiles,
                in_task = RoundUp(
                    CeilDiv(kTaskElements, length * width),
                    is_short || (call.stride == 1 && length <= kLongestInBatch) ? kWidth : 1);
  const Workers serial;
  const bool splits_rows = SplitsRows(count, {serial, length, width});
  const RowChunks chunks{splits_rows ? workers : serial, length, width};
  const int64_t bytes = count * length * width * (SizeOf(call.x.format) + SizeOf(call.y.format));
  WithSharedFormat(
      {&call.x, &call.residual, &call.sum, call.scales ? &call.x : &call.y}, [&](auto tag) {
        (splits_rows ? serial : workers)
            .RunRanges(CeilDiv(count, in_task), bytes, [&](int64_t begin, int64_t end) {
              begin *= in_task, end = Min(count, end * in_task);
              if (is_short) return ShortNorm(call, begin, end);
              if (call.stride == 1) return NormRows<tag.value>(call, chunks, begin, end);
              for (int64_t at = begin; at < end; ++at)
                StridedNorm(call, chunks, ColumnTile::Of(at / tiles, at % tiles, call.stride));
            });
      });
}

}  // namespace jaxops

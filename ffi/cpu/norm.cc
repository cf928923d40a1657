// The forward norm. A row comes from memory once; the later passes find it in the cache.
#include <algorithm>

#include "cpu/kernels.h"
#include "cpu/row.h"
#include "cpu/strip.h"

namespace jaxops {
namespace {

constexpr int64_t kTaskElements = 1 << 14;

template <typename Value>
float LargestFiniteSize(int64_t begin, int64_t end, Value value) {
  // Sizes order as their bits do, and integers compare in one cycle.
  const auto larger = [](auto a, auto b) { return a > b ? a : b; };
  Mask largest = {};
  ForEachVector(begin, end, [&](int64_t at, auto lanes) {
    const Mask size = BitCast<Mask>(Abs(value(at, lanes)));
    largest = larger(size & (size < BitCast<int32_t>(INFINITY)), largest);
  });
  return BitCast<float>(Reduce<int32_t, kWidth>(largest, larger));
}

template <Format kCodes, typename Value>
void Quantize(const NormCall& call, const RowWalk& walk, int64_t row, Value value) {
  const Stream<kCodes> codes{call.y.At(row * walk.length)};
  const int64_t groups = call.scales.Size(-1), size = walk.length / groups;
  const RowWalk group_walk{walk.workers, size};
  for (int64_t group = 0; group < groups; ++group) {
    const int64_t first = group * size;
    const float largest = group_walk.Reduce(
        [=](int64_t begin, int64_t end) {
          return LargestFiniteSize(first + begin, first + end, value);
        },
        [](double a, double b) { return std::max(a, b); });
    const float scale = StoreScaleFor(largest, codes.format, call.scales, row * groups + group);
    const ScaleDivisor divisor(call, scale);
    group_walk.ForEachChunk([=](int64_t begin, int64_t end) {
      ForEachVector(first + begin, first + end, [=](int64_t at, auto lanes) {
        codes.Store(at, lanes, divisor.Divide(value(at, lanes)));
      });
    });
  }
}

template <Format kFormat>
void NormRow(const NormCall& call, const RowWalk& walk, int64_t row) {
  using Row = Stream<kFormat>;
  Row x{call.x.Row(call.y, row), call.x.format};
  if (call.residual) {
    const Row residual{call.residual.Row(call.y, row), call.residual.format};
    const Row sum{call.sum.At(row * walk.length), call.sum.format};
    walk.ForEachChunk([=](int64_t begin, int64_t end) {
      ForEachVector(begin, end, [=](int64_t at, auto lanes) {
        sum.Store(at, lanes, x.Load(at, lanes) + residual.Load(at, lanes));
      });
    });
    x = sum;
  }

  const InverseRms inverse = call.normalise ? FindInverseRms(walk, x, call.eps) : InverseRms();
  const FloatStream weight{call.weight.Row(call.y, row)}, bias{call.bias.Row(call.y, row)};
  const auto value = [=](int64_t at, auto lanes) {
    Floats result = x.Load(at, lanes) * inverse.prescale * inverse.factor;
    if (weight) result *= weight.Load(at, lanes);
    return bias ? result + bias.Load(at, lanes) : result;
  };
  if (call.scales) {
    return WithFloatFormat(call.y.format, [&](auto codes) {
      if constexpr (IsFp8(codes.value)) Quantize<codes.value>(call, walk, row, value);
    });
  }
  const int64_t ahead = walk.Ahead();
  const Row y{call.y.At(row * walk.length), call.y.format};
  walk.ForEachChunk([=](int64_t begin, int64_t end) {
    ForEachVector(begin, end, [=](int64_t at, auto lanes) {
      x.Prefetch(at + ahead);
      y.Store(at, lanes, value(at, lanes));
    });
  });
}

}  // namespace

void Norm(const Workers& workers, const NormCall& given) {
  const Widened weight(given.weight, given.weight_offset), bias(given.bias);
  NormCall call = given;
  call.weight = weight.array, call.bias = bias.array;
  const int64_t length = call.Length(), strips = Strip::Count(call.stride),
                width = Strip::Width(call.stride);
  const int64_t count = call.Rows() * strips, in_task = CeilDiv(kTaskElements, length * width);
  const Workers alone;
  const bool within_rows = SharesWithinRows(count, {alone, length, width});
  const RowWalk walk{within_rows ? workers : alone, length, width};
  const int64_t bytes = count * length * width * (SizeOf(call.x.format) + SizeOf(call.y.format));
  WithSharedFormat(
      {&call.x, &call.residual, &call.sum, call.scales ? &call.x : &call.y}, [&](auto tag) {
        (within_rows ? alone : workers)
            .RunRanges(CeilDiv(count, in_task), bytes, [&](int64_t begin, int64_t end) {
              for (int64_t at = begin * in_task; at < Min(count, end * in_task); ++at) {
                if (call.stride == 1)
                  NormRow<tag.value>(call, walk, at);
                else
                  NormStrip(call, walk, Strip::Of(at / strips, at % strips, call.stride));
              }
            });
      });
}

}  // namespace jaxops

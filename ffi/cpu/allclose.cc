// allclose. A cheap float32 test passes nearly everything, and float64 decides the rest.
#include <algorithm>
#include <atomic>
#include <cmath>

#include "cpu/kernels.h"
#include "cpu/row_view.h"

namespace jaxops {
namespace {

constexpr int64_t kTaskElements = 1 << 15;
// Few enough to stay in the cache for the exact test, and to stop soon after a mismatch.
constexpr int64_t kBatchElements = 1 << 10;

// A row, or a scalar that stands for one.
template <Format kFormat, bool kMayBeScalar>
struct Operand {
  RowView<kFormat> row;
  bool is_scalar;
  Floats scalar;

  Operand(const Array& array, const Array& verdicts, int64_t example)
      : row{array.Row(verdicts, example), array.format},
        is_scalar(array.Size(-1) == 1),
        scalar(Splat(LoadElement(array.format, row.data, 0))) {}

  template <typename Lanes>
  JAXOPS_INLINE Floats Load(int64_t at, Lanes lanes) const {
    return kMayBeScalar && is_scalar ? scalar : row.Load(at, lanes);
  }
};

bool IsClose(double a, double b, double rtol, double atol) {
  return (std::abs(a - b) <= atol + rtol * std::abs(b) && std::isfinite(b)) || a == b;
}

// `kPlain` says that `a` and `b` are rows, and the tolerances scalars.
template <Format kFormat, bool kPlain>
bool RangeIsClose(const AllcloseCall& call, int64_t example, int64_t begin, int64_t end) {
  const Operand<kFormat, !kPlain> a(call.a, call.verdicts, example),
      b(call.b, call.verdicts, example);
  const Operand<kRuntimeFormat, true> rtol(call.rtol, call.verdicts, example),
      atol(call.atol, call.verdicts, example);
  const Mask nans_match = Mask() - call.equal_nan;
  // It never passes wrongly. Ties and overflow fail it.
  const auto is_surely_close = [&](int64_t at, auto lanes) {
    const Floats own_a = a.Load(at, lanes), own_b = b.Load(at, lanes);
    const Floats threshold = kPlain ? atol.scalar + rtol.scalar * Abs(own_b)
                                    : atol.Load(at, lanes) + rtol.Load(at, lanes) * Abs(own_b);
    return (Abs(own_a - own_b) < threshold) | (own_a == own_b);
  };

  for (int64_t first = begin; first < end; first += kBatchElements) {
    const int64_t stop = Min(end, first + kBatchElements);
    Mask passed = Mask() - 1;
    ForEachVector(first, stop,
                  [&](int64_t at, auto lanes) { passed &= is_surely_close(at, lanes); });
    if (All(passed)) continue;

    bool close = true;
    ForEachVector(first, stop, [&](int64_t at, auto lanes) {
      const Floats own_a = a.Load(at, lanes), own_b = b.Load(at, lanes);
      const Mask settled =
          is_surely_close(at, lanes) | ((own_a != own_a) & (own_b != own_b) & nans_match);
      if (!close || All(settled)) return;
      const Floats own_rtol = rtol.Load(at, lanes), own_atol = atol.Load(at, lanes);
      for (int lane = 0; lane < lanes; ++lane) {
        // The tolerances were rounded to float32, which must not fail an exact tie.
        constexpr double kSlack = 1 + 0x1p-22;
        close &= settled[lane] || IsClose(own_a[lane], own_b[lane], own_rtol[lane] * kSlack,
                                          own_atol[lane] * kSlack);
      }
    });
    if (!close) return false;
  }
  return true;
}

}  // namespace

void Allclose(const Workers& workers, const AllcloseCall& call) {
  const int64_t examples = call.verdicts.Count(call.verdicts.rank);
  const int64_t length =
      std::max({call.a.Size(-1), call.b.Size(-1), call.rtol.Size(-1), call.atol.Size(-1)});
  const int64_t parts = CeilDiv(length, kTaskElements);
  const bool is_plain = call.a.Size(-1) == length && call.b.Size(-1) == length &&
                        call.rtol.Size(-1) == 1 && call.atol.Size(-1) == 1;
  bool* const verdicts = static_cast<bool*>(call.verdicts.data);
  std::fill_n(verdicts, examples, true);
  const int64_t bytes = examples * length * (SizeOf(call.a.format) + SizeOf(call.b.format));
  const Array* const streamed[] = {call.a.Size(-1) == length ? &call.a : &call.b,
                                   call.b.Size(-1) == length ? &call.b : &call.a};
  WithSharedFormat({streamed[0], streamed[1]}, [&](auto tag) {
    const auto check = is_plain ? RangeIsClose<tag.value, true> : RangeIsClose<tag.value, false>;
    workers.Run(examples * parts, bytes, [&](int64_t task) {
      const int64_t example = task / parts, begin = task % parts * kTaskElements;
      std::atomic_ref<bool> verdict(verdicts[example]);
      if (verdict && !check(call, example, begin, Min(length, begin + kTaskElements)))
        verdict = false;
    });
  });
}

}  // namespace jaxops

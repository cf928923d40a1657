// A view of a row in any format, which kernels read and write as SIMD vectors of float32.
#pragma once

#include <initializer_list>

#include "common/array.h"
#include "cpu/scratch.h"
#include "cpu/simd.h"

namespace jaxops {

// The template argument for a format that is known only at run time.
inline constexpr Format kRuntimeFormat = Format::kOther;

// Loops pass this as the number of lanes of a full vector, so that the fast overload is picked at
// compile time. They pass an int for a row's last, partial vector.
struct FullVector {
  constexpr operator int() const { return kWidth; }
};

template <Format kFormat>
struct RowView {
  void* data;
  Format format = kFormat;

  explicit operator bool() const { return data != nullptr; }

  JAXOPS_INLINE Floats Load(int64_t at, FullVector) const {
    if constexpr (kFormat != kRuntimeFormat)
      return LoadVector<kFormat>(Address(at));
    else
      return WithFloatFormat(format, [&](auto tag) { return LoadVector<tag.value>(Address(at)); });
  }

  JAXOPS_INLINE void Store(int64_t at, FullVector, Floats value) const {
    if constexpr (kFormat != kRuntimeFormat)
      StoreVector<kFormat>(Address(at), value);
    else
      WithFloatFormat(format, [&](auto tag) { StoreVector<tag.value>(Address(at), value); });
  }

  // The missing lanes are zero.
  JAXOPS_INLINE Floats Load(int64_t at, int count) const {
    Words padded =
        ReadFirst(Address(at), count * SizeOf(kFormat == kRuntimeFormat ? format : kFormat));
    return RowView{&padded, format}.Load(0, FullVector());
  }

  JAXOPS_INLINE void Store(int64_t at, int count, Floats value) const {
    Words padded = {};
    RowView{&padded, format}.Store(0, FullVector(), value);
    WriteFirst(Address(at), padded, count * SizeOf(kFormat == kRuntimeFormat ? format : kFormat));
  }

  JAXOPS_INLINE void Prefetch(int64_t at) const { __builtin_prefetch(Address(at)); }

  JAXOPS_INLINE char* Address(int64_t at) const {
    return static_cast<char*>(data) + at * SizeOf(kFormat == kRuntimeFormat ? format : kFormat);
  }
};

using FloatRowView = RowView<Format::kF32>;

// Calls `visit(at, lanes)` for each vector of a range.
template <typename Visit>
JAXOPS_INLINE void ForEachVector(int64_t begin, int64_t end, Visit visit) {
  int64_t at = begin;
  for (; at + kWidth <= end; at += kWidth) visit(at, FullVector());
  if (at < end) visit(at, static_cast<int>(end - at));
}

// The sum of `term(at, lanes)` over a range. Float32 chains are 16 long, under a float64 sum.
template <typename Term>
JAXOPS_INLINE double SumOfVectors(int64_t begin, int64_t end, Term term) {
  constexpr int kChains = 4, kBatch = 16 * kChains * kWidth;
  double total = 0;
  for (int64_t at = begin; at < end;) {
    const int64_t stop = Min(end, at + kBatch);
    Floats sums[kChains] = {};
    for (; at + kChains * kWidth <= stop; at += kChains * kWidth) {
#pragma GCC unroll 4
      for (int chain = 0; chain < kChains; ++chain)
        sums[chain] += term(at + chain * kWidth, FullVector());
    }
    ForEachVector(at, stop, [&](int64_t rest, auto lanes) { sums[0] += term(rest, lanes); });
    total += Sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
    at = stop;
  }
  return total;
}

// Calls `use(Tag<format>())` with the format that all present arrays share, if it is 16 or 32 bits
// wide, and otherwise with `kRuntimeFormat`. That bounds the number of instances of a kernel.
template <typename Use>
void WithSharedFormat(std::initializer_list<const Array*> arrays, Use use) {
  Format shared = (*arrays.begin())->format;
  for (const Array* array : arrays)
    shared = *array && array->format != shared ? kRuntimeFormat : shared;
  switch (shared) {
    case Format::kF32: return use(Tag<Format::kF32>());
    case Format::kBF16: return use(Tag<Format::kBF16>());
    case Format::kF16: return use(Tag<Format::kF16>());
    default: return use(Tag<kRuntimeFormat>());
  }
}

// A small operand as float32, plus an offset. It is converted only if it must be.
class AsFloat32 {
 public:
  explicit AsFloat32(const Array& source, float offset = 0)
      : array(source),
        count_(!source || (source.format == Format::kF32 && offset == 0)
                   ? 0
                   : source.Count(source.rank)),
        storage_(count_) {
    if (count_ == 0) return;
    const FloatRowView to{storage_.Data()};
    WithSharedFormat({&source}, [&](auto tag) {
      const RowView<tag.value> from{source.data, source.format};
      ForEachVector(0, count_, [=](int64_t at, auto lanes) {
        to.Store(at, lanes, offset == 0 ? from.Load(at, lanes) : from.Load(at, lanes) + offset);
      });
    });
    array.data = to.data, array.format = Format::kF32;
  }

  Array array;

 private:
  const int64_t count_;
  Scratch<float, 2048> storage_;
};

}  // namespace jaxops

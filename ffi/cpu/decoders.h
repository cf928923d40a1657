// The ways in which gemv turns a step's elements of a matrix into vectors of floats.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/simd.h"

namespace jaxops {

template <Format format>
struct Decoder {
  static constexpr Format kFormat = format;
  static constexpr int kParts = 2, kStep = kParts * kWidth;
  // `Load` gives a step of `kStep` elements as `kParts` vectors. If it interleaves, element i is in
  // vector `i % kParts`, and otherwise in vector `i / kWidth`.
  static constexpr bool kInterleaves = false;
  // Sums of what `Load` gives, times the vectors, must be multiplied by this.
  static constexpr float kSumScale = IsFp8(format) ? FloatTraits<format>::kHalfScale : 1;

  // Fp8 decodes in 16-bit lanes, so two vectors cost little more than one.
  JAXOPS_INLINE std::array<Floats, kParts> Load(const char* from) const {
    if constexpr (IsFp8(format)) {
      struct Both {
        Halves low, high;
      } both = BitCast<Both>(Fp8ToHalfBits<format>(ReadTwiceTheCodes(from)));
      return {FromHalfBits(both.low), FromHalfBits(both.high)};
    } else {
      return {LoadVector<format>(from), LoadVector<format>(from + kWidth * SizeOf(format))};
    }
  }

  JAXOPS_INLINE bool MissedNan() const { return false; }
};

#if defined(__AVX2__) && !defined(__AVX512F__)
// Shifts e4m3fn's bits straight into float32's, which is 1.6 times as fast as going through
// float16. The values come out 2^112 times smaller than `Decoder`'s, so the vectors must grow by as
// much.
class ShiftingDecoder {
 public:
  static constexpr Format kFormat = Format::kE4M3FN;
  static constexpr int kParts = 4, kStep = kParts * kWidth;
  static constexpr bool kInterleaves = true;
  static constexpr float kSumScale = Decoder<kFormat>::kSumScale;

  JAXOPS_INLINE std::array<Floats, kParts> Load(const char* from) {
    const __m256i codes = Read<__m256i>(from);
    largest_ = _mm256_max_epu8(largest_, codes | _mm256_set1_epi8(-128));
    // In 16-bit lanes, the sign spreads over the exponent bits that fp8 lacks.
    const Words even = (Words)_mm256_maddubs_epi16(_mm256_set1_epi16(16), codes);
    const Words odd = (Words)_mm256_srai_epi16(codes, 4);
    const auto top = [](Words words) { return (Floats)(words & 0x87f00000u); };
    return {top(even << 16), top(odd << 16), top(even), top(odd)};
  }

  // This decoder reads NaN as a number, so a caller that loaded one must set its sums to NaN.
  JAXOPS_INLINE bool MissedNan() const {
    return _mm256_movemask_epi8(_mm256_cmpeq_epi8(largest_, _mm256_set1_epi8(-1)));
  }

 private:
  __m256i largest_ = {};
};

// The smallest codes become subnormal factors, on which Intel's cores stall.
inline bool ShiftingPays() { return __builtin_cpu_is("amd"); }
#else
using ShiftingDecoder = Decoder<Format::kE4M3FN>;
inline bool ShiftingPays() { return false; }
#endif

inline constexpr float kShiftingFactor = 0x1p112f;

// Transposes each run of `kRows` by `kColumns` floats. That interleaves a step, or undoes it.
template <int kRows, int kColumns>
void TransposeEach(float* runs, int64_t count) {
  for (float* run = runs; run < runs + count; run += kRows * kColumns) {
    const auto given = Read<std::array<float, kRows * kColumns>>(run);
    for (int r = 0; r < kRows; ++r) {
      for (int c = 0; c < kColumns; ++c) run[c * kRows + r] = given[r * kColumns + c];
    }
  }
}

// The missing elements are zero.
template <typename Decode>
JAXOPS_INLINE auto LoadPartOfStep(Decode& decoder, const char* from, int count) {
  constexpr int kBytes = sizeof(Words);
  const int bytes = count * SizeOf(Decode::kFormat);
  const Words padded[2] = {ReadFirst(from, std::min(bytes, kBytes)),
                           bytes > kBytes ? ReadFirst(from + kBytes, bytes - kBytes) : Words()};
  return decoder.Load(reinterpret_cast<const char*>(padded));
}

// Calls `use(decoder)`.
template <typename Use>
void WithDecoder(Format format, bool shifts, Use use) {
  if (shifts) return use(ShiftingDecoder());
  WithFloatFormat(format, [&](auto tag) { use(Decoder<tag.value>()); });
}

}  // namespace jaxops

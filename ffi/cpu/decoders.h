// The ways in which gemv turns a step's elements of a matrix into vectors of floats.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/simd.h"

namespace jaxops {

// A decoder's `Load` gives a step of `kStep` elements, of `kBits` each, as `kParts` vectors. If it
// interleaves, element i is in vector `i % kParts`, and otherwise in vector `i / kWidth`.
template <int bits, int parts, bool interleaves>
struct StepLayout {
  static constexpr int kBits = bits, kParts = parts, kStep = parts * kWidth;
  static constexpr bool kInterleaves = interleaves;
  // Sums of what `Load` gives, times the vectors, must be multiplied by this.
  static constexpr float kSumScale = 1;

  // The bytes of an even number of elements.
  JAXOPS_INLINE static constexpr int64_t Bytes(int64_t count) {
    return bits < 8 ? count >> 1 : count * (bits / 8);
  }

  // Whether `Load` has read a NaN as a number, so that the caller must set its sums to NaN.
  JAXOPS_INLINE bool MissedNan() const { return false; }
};

// For formats that the processor converts directly.
template <Format format>
struct PlainDecoder : StepLayout<8 * SizeOf(format), 2, false> {
  static constexpr float kSumScale = IsFp8(format) ? FloatTraits<format>::kHalfScale : 1;

  // Fp8 decodes in 16-bit lanes, so two vectors cost little more than one.
  JAXOPS_INLINE std::array<Floats, 2> Load(const char* from) const {
    if constexpr (IsFp8(format)) {
      struct Both {
        Halves low, high;
      } both = BitCast<Both>(Fp8ToHalfBits<format>(ReadTwiceTheCodes(from)));
      return {FromHalfBits(both.low), FromHalfBits(both.high)};
    } else {
      return {LoadVector<format>(from), LoadVector<format>(from + kWidth * SizeOf(format))};
    }
  }
};

#if defined(__AVX2__) && !defined(__AVX512F__)
// Shifts e4m3fn's bits straight into float32's, which is 1.6 times as fast as going through
// float16. The values come out 2^112 times smaller than `PlainDecoder`'s, so the vectors must grow
// by as much.
class ShiftingDecoder : public StepLayout<8, 4, true> {
 public:
  static constexpr float kSumScale = FloatTraits<Format::kE4M3FN>::kHalfScale;

  JAXOPS_INLINE std::array<Floats, kParts> Load(const char* from) {
    const __m256i codes = Read<__m256i>(from);
    largest_ = _mm256_max_epu8(largest_, codes | _mm256_set1_epi8(-128));
    // In 16-bit lanes, the sign spreads over the exponent bits that fp8 lacks.
    const Words even = (Words)_mm256_maddubs_epi16(_mm256_set1_epi16(16), codes);
    const Words odd = (Words)_mm256_srai_epi16(codes, 4);
    const auto top = [](Words words) { return (Floats)(words & 0x87f00000u); };
    return {top(even << 16), top(odd << 16), top(even), top(odd)};
  }

  JAXOPS_INLINE bool MissedNan() const {
    return _mm256_movemask_epi8(_mm256_cmpeq_epi8(largest_, _mm256_set1_epi8(-1)));
  }

 private:
  __m256i largest_ = {};
};

// The smallest codes become subnormal factors, on which Intel's cores stall.
inline bool ShiftingPays() { return __builtin_cpu_is("amd"); }
#else
using ShiftingDecoder = PlainDecoder<Format::kE4M3FN>;
inline bool ShiftingPays() { return false; }
#endif

inline constexpr float kShiftingFactor = 0x1p112f;

// Each lane takes a word of integers. A field, left where it is in the mantissa of a float with
// the right exponent, adds its value to a power of two. So a mask and one subtraction give an
// element less its zero point, exactly.
template <int kFieldBits>
class IntegerDecoder : public StepLayout<kFieldBits, 32 / kFieldBits, true> {
 public:
  // Flipping its top bit turns a signed field into an unsigned one that is larger by `offset_`.
  explicit IntegerDecoder(Format format)
      : offset_(IsSigned(format) << (kFieldBits - 1)),
        flips_(Words() + static_cast<uint32_t>(offset_) * (~0u / kField)) {}

  struct Step {
    // The two 16-bit halves of the words, under exponent bits that are all set.
    Words halves[2];
    Floats offset;

    JAXOPS_INLINE Floats operator[](int part) const {
      const int bit = kFieldBits * (kFieldBits == 4 ? NibbleOf(part) : part);
      const uint32_t power = (150 - bit % 16) << 23;
      return (Floats)(halves[bit / 16] & (power | kField << bit % 16)) -
             (offset + BitCast<float>(power));
    }
  };

  // A zero point is a float, or a vector with one for each lane.
  template <typename... ZeroPoint>
  JAXOPS_INLINE Step Decode(Words words, ZeroPoint... zero_point) const {
    words ^= flips_;
    Words low = words | 0xffff0000u, high = words >> 16 | 0xffff0000u;
    ComputeHere(low), ComputeHere(high);
    return {{low, high}, (Splat(offset_) + ... + zero_point)};
  }

  JAXOPS_INLINE Step Load(const char* from, auto... zero_point) const {
    return Decode(Read<Words>(from), zero_point...);
  }

 private:
  static constexpr uint32_t kField = (1 << kFieldBits) - 1;
  float offset_;
  Words flips_;
};

#if defined(__AVX512F__)
// Each lane takes a word of any four-bit format. A register holds the values of all 16 codes.
class TableDecoder : public StepLayout<4, 8, true> {
 public:
  explicit TableDecoder(Format format) {
    for (int code = 0; code < 16; ++code) table_[code] = NibbleValue(format, code);
  }

  struct Step {
    Words words;
    Floats table;

    JAXOPS_INLINE Floats operator[](int part) const {
      return _mm512_permutexvar_ps((__m512i)(words >> 4 * NibbleOf(part)), table);
    }
  };

  struct StepLessZeroPoints {
    Step step;
    Floats zero_points;

    JAXOPS_INLINE Floats operator[](int part) const { return step[part] - zero_points; }
  };

  // A zero point that all lanes share goes into the table.
  JAXOPS_INLINE Step Decode(Words words, float zero_point = 0) const {
    return {words, table_ - zero_point};
  }

  JAXOPS_INLINE StepLessZeroPoints Decode(Words words, Floats zero_points) const {
    return {{words, table_}, zero_points};
  }

  JAXOPS_INLINE auto Load(const char* from, auto... zero_point) const {
    return Decode(Read<Words>(from), zero_point...);
  }

 private:
  Floats table_ = {};
};

using Int4Decoder = TableDecoder;
using Fp4Decoder = TableDecoder;
#else
using Int4Decoder = IntegerDecoder<4>;

// Turns e2m1 codes into bytes that hold twice their values, and decodes those as int8.
class Fp4Decoder : public StepLayout<4, 8, true> {
 public:
  static constexpr float kSumScale = 0.5;

  explicit Fp4Decoder(Format) {}

  struct Step {
    // From the bytes' low nibbles, and from their high ones.
    IntegerDecoder<8>::Step bytes[2];

    JAXOPS_INLINE Floats operator[](int part) const {
      return bytes[NibbleOf(part) % 2][NibbleOf(part) / 2];
    }
  };

  JAXOPS_INLINE Step Decode(Words words) const {
    const IntegerDecoder<8> int8(Format::kS8);
    return {int8.Decode(Twice(words)), int8.Decode(Twice(words >> 4))};
  }

  JAXOPS_INLINE Step Load(const char* from) const { return Decode(Read<Words>(from)); }

 private:
  using Codes = Vector<int8_t, sizeof(Words)>;

  JAXOPS_INLINE static Words Twice(Words words) {
    const Codes codes = (Codes)words & 15;
#if defined(__AVX2__)
    const Codes table = TwiceE2M1((Codes)((Words)(LaneNumbers() & 3) * 0x04040404u + 0x03020100u));
    return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)codes);
#else
    return (Words)TwiceE2M1(codes);
#endif
  }
};
#endif

// Makes a decoder that interleaves give its elements in order, by handing each lane one code.
template <typename Base>
class InOrder : public StepLayout<Base::kBits, 2, false> {
 public:
  static constexpr float kSumScale = Base::kSumScale;

  explicit InOrder(Format format) : base_(format) {}

  JAXOPS_INLINE std::array<Floats, 2> Load(const char* from) const {
    return {base_.Decode(Codes(from, 0))[0], base_.Decode(Codes(from, kWidth))[0]};
  }

 private:
  // The codes from the `first` on, each in the lowest bits of its lane.
  JAXOPS_INLINE static Words Codes(const char* from, int first) {
    if constexpr (Base::kBits == 8) return ReadBytes(from + first);
    const Mask column = LaneNumbers() + first;
    const auto word = [&](int lane) {
      return Words() + Read<uint32_t>(from + (first + lane) / 8 * 4);
    };
    return (LaneNumbers() < 8 ? word(0) : word(kWidth - 1)) >> (Words)(4 * NibbleOf(column & 7));
  }

  Base base_;
};

// Transposes each run of `kRows` by `kColumns` numbers. That interleaves a step, or undoes it.
template <int kRows, int kColumns, typename Number>
void TransposeEach(Number* runs, int64_t count) {
  for (Number* run = runs; run < runs + count; run += kRows * kColumns) {
    const auto given = Read<std::array<Number, kRows * kColumns>>(run);
    for (int r = 0; r < kRows; ++r) {
      for (int c = 0; c < kColumns; ++c) run[c * kRows + r] = given[r * kColumns + c];
    }
  }
}

// For decoders that do not interleave. The missing codes are zero.
template <typename Decode>
JAXOPS_INLINE auto LoadPartOfStep(Decode& decoder, const char* from, int count) {
  constexpr int kBytes = sizeof(Words);
  const int bytes = Decode::Bytes(count);
  const bool is_long = Decode::Bytes(Decode::kStep) > kBytes && bytes > kBytes;
  const Words padded[2] = {ReadFirst(from, std::min(bytes, kBytes)),
                           is_long ? ReadFirst(from + kBytes, bytes - kBytes) : Words()};
  return decoder.Load(reinterpret_cast<const char*>(padded));
}

}  // namespace jaxops

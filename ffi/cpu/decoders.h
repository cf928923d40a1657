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
  static constexpr bool kInterleaves = interleaves, kGivesPairs = false;
  // Sums of what `Load` gives, times the vectors, must be multiplied by this.
  static constexpr float kSumScale = 1;

  // The bytes of an even number of elements.
  JAXOPS_INLINE static constexpr int64_t Bytes(int64_t count) {
    return bits < 8 ? count >> 1 : count * (bits / 8);
  }

  // What a sum of products starts from. Adding minus zero changes nothing, so it compiles away.
  JAXOPS_INLINE static Floats EmptySum() { return -Floats(); }

  // Whether `Load` has met what it cannot decode, so that the caller must set its sums to NaN.
  JAXOPS_INLINE bool Failed() const { return false; }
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

  struct Step {
    Words even, odd;

    JAXOPS_INLINE Floats operator[](int part) const {
      const Words words = part % 2 ? odd : even;
      return (Floats)((part < 2 ? words << 16 : words) & 0x87f00000u);
    }
  };

  JAXOPS_INLINE Step Load(const char* from) {
    const __m256i codes = Read<__m256i>(from);
    largest_ = _mm256_max_epu8(largest_, codes | _mm256_set1_epi8(-128));
    // In 16-bit lanes, the sign spreads over the exponent bits that fp8 lacks.
    return {(Words)_mm256_maddubs_epi16(_mm256_set1_epi16(16), codes),
            (Words)_mm256_srai_epi16(codes, 4)};
  }

  // A Zen 3 core stalls on a subnormal factor in a product, but not in a multiply-add.
  JAXOPS_INLINE static Floats EmptySum() {
    Floats zero = {};
    ComputeHere(zero);
    return zero;
  }

  // It reads a NaN as a number.
  JAXOPS_INLINE bool Failed() const {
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

// The float whose mantissa counts whole numbers from this bit on.
JAXOPS_INLINE constexpr uint32_t PowerWithOnesAt(int bit) { return (150 - bit) << 23; }

// Each lane takes a word of integers. A field, left where it is in the mantissa of a float with
// the right exponent, adds its value to a constant. So setting the other bits, and one
// subtraction, give an element less its zero point, exactly.
template <int kFieldBits>
class IntegerDecoder : public StepLayout<kFieldBits, 32 / kFieldBits, true> {
 public:
  // Flipping its top bit turns a signed field into an unsigned one that is larger by that bit.
  explicit IntegerDecoder(Format format) {
    const uint32_t flip = IsSigned(format) << (kFieldBits - 1);
    flips_ = Words() + flip * (~0u / kField);
    for (int bit = 0; bit < 16; bit += kFieldBits)
      zeros_[bit / kFieldBits] = Splat(BitCast<float>(OtherBits(bit) | flip << bit));
  }

  struct Step {
    // The two 16-bit halves of the words.
    Words halves[2];
    // For each field of a half, the float that stands for zero.
    Floats zeros[16 / kFieldBits];

    JAXOPS_INLINE Floats operator[](int part) const {
      const int bit = kFieldBits * (kFieldBits == 4 ? NibbleOf(part) : part);
      return (Floats)(halves[bit / 16] | OtherBits(bit % 16)) - zeros[bit % 16 / kFieldBits];
    }
  };

  // A zero point is a float, or a vector with one for each lane.
  template <typename... ZeroPoint>
  JAXOPS_INLINE Step Decode(Words words, ZeroPoint... zero_point) const {
    words ^= flips_;
    Step step{{words & 0xffffu, words >> 16}};
    ComputeHere(step.halves[0]), ComputeHere(step.halves[1]);
#pragma GCC unroll 4
    for (int at = 0; at < 16 / kFieldBits; ++at) step.zeros[at] = (zeros_[at] + ... + zero_point);
    return step;
  }

  JAXOPS_INLINE Step Load(const char* from, auto... zero_point) const {
    return Decode(Read<Words>(from), zero_point...);
  }

 private:
  static constexpr uint32_t kField = (1 << kFieldBits) - 1;

  JAXOPS_INLINE static constexpr uint32_t OtherBits(int bit) {
    return PowerWithOnesAt(bit) | (0xffff & ~(kField << bit));
  }

  Words flips_;
  Floats zeros_[16 / kFieldBits];
};

#if defined(__AVX512F__)
// Each lane takes a word of any four-bit format. A register holds the values of all 16 codes.
class TableDecoder : public StepLayout<4, 8, true> {
 public:
  explicit TableDecoder(Format format) {
    for (int code = 0; code < 16; ++code) table_[code] = NibbleValue(format, code);
    for (int at = 0; at < 2; ++at) {
      const int bit = 4 + 8 * at;
      zeros_[at] = Words() + (PowerWithOnesAt(bit) | IsSigned(format) << (bit + 3));
    }
  }

  struct Step {
    Words words;
    Floats table;

    JAXOPS_INLINE Floats operator[](int part) const {
      return _mm512_permutexvar_ps((__m512i)(words >> 4 * NibbleOf(part)), table);
    }
  };

  // Shifts and look-ups queue for two of a core's four pipes. So the high nibble of each byte is
  // decoded where it is, as in `IntegerDecoder`, which takes a tenth off the time.
  struct StepLessZeroPoints {
    Step step;
    Floats zero_points;
    Words zeros[2];

    JAXOPS_INLINE Floats operator[](int part) const {
      const int nibble = NibbleOf(part);
      if (nibble % 2 == 0) return step[part] - zero_points;
      const Words zero = zeros[nibble % 4 / 2], half = step.words >> nibble / 4 * 16;
      return (Floats)((half & 15u << nibble % 4 * 4) ^ zero) - ((Floats)zero + zero_points);
    }
  };

  // A zero point that all lanes share goes into the table.
  JAXOPS_INLINE Step Decode(Words words, float zero_point = 0) const {
    return {words, table_ - zero_point};
  }

  JAXOPS_INLINE StepLessZeroPoints Decode(Words words, Floats zero_points) const {
    return {{words, table_}, zero_points, {zeros_[0], zeros_[1]}};
  }

  JAXOPS_INLINE auto Load(const char* from, auto... zero_point) const {
    return Decode(Read<Words>(from), zero_point...);
  }

 private:
  Floats table_ = {};
  Words zeros_[2];
};

using Int4Decoder = TableDecoder;
using Fp4Decoder = TableDecoder;
#else
using Int4Decoder = IntegerDecoder<4>;

#if defined(__AVX2__)
// Looks up the two bytes of each code's value as bfloat16.
class Fp4Decoder : public StepLayout<4, 8, true> {
 public:
  explicit Fp4Decoder(Format format) {
    for (int at = 0; at < 32; ++at) {
      const uint32_t bits = BitCast<uint32_t>(NibbleValue(format, at % 16));
      low_bytes_[at] = bits >> 16, high_bytes_[at] = bits >> 24;
    }
  }

  struct Step {
    // For the low and the high nibbles, and for each half of a word, the values of its two bytes.
    Words pairs[2][2];

    JAXOPS_INLINE Floats operator[](int part) const {
      const int nibble = NibbleOf(part);
      const Words pair = pairs[nibble % 2][nibble / 4];
      return (Floats)(nibble / 2 % 2 ? pair & 0xffff0000u : pair << 16);
    }
  };

  JAXOPS_INLINE Step Decode(Words words) const {
    // With the words' first halves before their second ones, unpacking puts each back in its lane.
    const auto halves = (Vector<uint16_t, 16>)words;
    words = (Words)__builtin_shufflevector(halves, halves, 0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9,
                                           11, 13, 15);
    Step step;
#pragma GCC unroll 2
    for (int high = 0; high < 2; ++high) {
      const __m256i codes = (__m256i)(words >> 4 * high & 0x0f0f0f0fu);
      const __m256i first = _mm256_shuffle_epi8((__m256i)low_bytes_, codes),
                    second = _mm256_shuffle_epi8((__m256i)high_bytes_, codes);
      step.pairs[high][0] = (Words)_mm256_unpacklo_epi8(first, second);
      step.pairs[high][1] = (Words)_mm256_unpackhi_epi8(first, second);
    }
    return step;
  }

  JAXOPS_INLINE Step Load(const char* from) const { return Decode(Read<Words>(from)); }

 private:
  Vector<uint8_t, 32> low_bytes_ = {}, high_bytes_ = {};
};
#else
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
  JAXOPS_INLINE static Words Twice(Words words) {
    return (Words)TwiceE2M1((Vector<int8_t, sizeof(Words)>)words & 15);
  }
};
#endif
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

template <typename Decode>
Decode MakeDecoder(Format format) {
  if constexpr (std::is_constructible_v<Decode, Format>)
    return Decode(format);
  else
    return Decode();
}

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

// Four numbers from each of `kWidth / 4` places, which lie `stride` apart.
JAXOPS_INLINE Floats ReadFours(const float* from, int stride) {
  const auto four = [=](int at) { return Read<Vector<float, 4>>(from + at * stride); };
#if defined(__AVX512F__)
  const auto eight = [=](int at) {
    return __builtin_shufflevector(four(at), four(at + 1), 0, 1, 2, 3, 4, 5, 6, 7);
  };
  return __builtin_shufflevector(eight(0), eight(2), 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13,
                                 14, 15);
#elif defined(__AVX2__)
  return _mm256_set_m128(four(1), four(0));
#else
  return four(0);
#endif
}

// Puts whole steps of numbers in the order of a decoder that interleaves. The loads do the moves
// between groups of four lanes, which are slow in registers.
template <int kParts>
void Interleave(float* numbers, int64_t count) {
  if constexpr (kParts % 4 == 0) {
    for (float* step = numbers; step < numbers + count; step += kParts * kWidth) {
      Floats fours[kParts / 4][4];
      Unroll<kParts>([&](int at) JAXOPS_INLINE_LAMBDA {
        fours[at / 4][at % 4] = ReadFours(step + at % 4 * kParts + at / 4 * 4, 4 * kParts);
      });
      Unroll<kParts / 4>([&](int at) JAXOPS_INLINE_LAMBDA { Transpose<2>(fours[at]); });
      Unroll<kParts>(
          [&](int at) JAXOPS_INLINE_LAMBDA { Write(step + at * kWidth, fours[at / 4][at % 4]); });
    }
  } else {
    TransposeEach<kWidth, kParts>(numbers, count);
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

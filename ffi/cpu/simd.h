// Vectors of the widest kind that this build has, and loads and stores of every format.
#pragma once

#include <array>
#include <utility>

#include "common/element.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

// For the lambdas of inner loops, which are too large for the compiler to inline by itself.
#define JAXOPS_INLINE_LAMBDA __attribute__((always_inline))

namespace jaxops {

#if defined(__AVX512F__)
inline constexpr int kWidth = 16;
#elif defined(__AVX2__)
inline constexpr int kWidth = 8;
#else
inline constexpr int kWidth = 4;
#endif

template <typename Element, int kCount>
struct VectorType {
  typedef Element Type __attribute__((vector_size(sizeof(Element) * kCount)));
};
template <typename Element, int kCount = kWidth>
using Vector = typename VectorType<Element, kCount>::Type;
using Floats = Vector<float>;
using Words = Vector<uint32_t>;
using Mask = Vector<int32_t>;
using Halves = Vector<uint16_t>;

template <typename Value>
JAXOPS_INLINE Value Read(const void* from) {
  Value value;
  memcpy(&value, from, sizeof(value));
  return value;
}

template <typename Value>
JAXOPS_INLINE void Write(void* to, Value value) {
  memcpy(to, &value, sizeof(value));
}

JAXOPS_INLINE Mask LaneNumbers() {
  constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return Read<Mask>(kNumbers);
}

JAXOPS_INLINE Floats Splat(float value) { return value - Floats(); }
JAXOPS_INLINE Floats Abs(Floats value) {
  return BitCast<Floats>(BitCast<Words>(value) & 0x7fffffffu);
}

// Compilers spend dozens of instructions on the generic forms of these conversions.
#if defined(__AVX512F__)
JAXOPS_INLINE Words Widen(Halves halves) { return (Words)_mm512_cvtepu16_epi32((__m256i)halves); }
JAXOPS_INLINE Halves Truncate(Words words) { return (Halves)_mm512_cvtepi32_epi16((__m512i)words); }
JAXOPS_INLINE Floats FromHalfBits(Halves halves) { return _mm512_cvtph_ps((__m256i)halves); }
JAXOPS_INLINE Halves ToHalfBits(Floats value) {
  return (Halves)_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
}
JAXOPS_INLINE Halves ReadCodes(const void* from) {
  return (Halves)_mm256_cvtepi8_epi16(Read<__m128i>(from));
}
JAXOPS_INLINE Vector<uint16_t, 2 * kWidth> ReadTwiceTheCodes(const void* from) {
  return (Vector<uint16_t, 2 * kWidth>)_mm512_cvtepi8_epi16(Read<__m256i>(from));
}
JAXOPS_INLINE void WriteCodes(void* to, Words codes) {
  Write(to, _mm512_cvtepi32_epi8((__m512i)codes));
}
JAXOPS_INLINE Words ReadBytes(const void* from) {
  return (Words)_mm512_cvtepu8_epi32(Read<__m128i>(from));
}
JAXOPS_INLINE Mask ReadSignedBytes(const void* from) {
  return (Mask)_mm512_cvtepi8_epi32(Read<__m128i>(from));
}
JAXOPS_INLINE bool All(Mask mask) { return _mm512_movepi32_mask((__m512i)mask) == 0xffff; }
#elif defined(__AVX2__)
JAXOPS_INLINE Words Widen(Halves halves) { return (Words)_mm256_cvtepu16_epi32((__m128i)halves); }
JAXOPS_INLINE Halves Truncate(Words words) {
  return (Halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)words),
                                  _mm256_extracti128_si256((__m256i)words, 1));
}
JAXOPS_INLINE Floats FromHalfBits(Halves halves) { return _mm256_cvtph_ps((__m128i)halves); }
JAXOPS_INLINE Halves ToHalfBits(Floats value) {
  return (Halves)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
}
JAXOPS_INLINE Halves ReadCodes(const void* from) {
  return (Halves)_mm_cvtepi8_epi16(_mm_loadu_si64(from));
}
JAXOPS_INLINE Vector<uint16_t, 2 * kWidth> ReadTwiceTheCodes(const void* from) {
  return (Vector<uint16_t, 2 * kWidth>)_mm256_cvtepi8_epi16(Read<__m128i>(from));
}
JAXOPS_INLINE void WriteCodes(void* to, Words codes) {
  _mm_storeu_si64(to, _mm_packus_epi16((__m128i)Truncate(codes), _mm_setzero_si128()));
}
JAXOPS_INLINE Words ReadBytes(const void* from) {
  return (Words)_mm256_cvtepu8_epi32(_mm_loadu_si64(from));
}
JAXOPS_INLINE Mask ReadSignedBytes(const void* from) {
  return (Mask)_mm256_cvtepi8_epi32(_mm_loadu_si64(from));
}
JAXOPS_INLINE bool All(Mask mask) { return _mm256_movemask_ps((__m256)mask) == 0xff; }
#else
JAXOPS_INLINE Words Widen(Halves halves) { return __builtin_convertvector(halves, Words); }
JAXOPS_INLINE Halves Truncate(Words words) { return __builtin_convertvector(words, Halves); }
JAXOPS_INLINE Floats FromHalfBits(Halves halves) { return HalfBitsToFloat<Floats>(Widen(halves)); }
JAXOPS_INLINE Halves ToHalfBits(Floats value) {
  return Truncate(Encode<Format::kF16, Words>(value));
}
JAXOPS_INLINE Halves ReadCodes(const void* from) {
  return __builtin_convertvector(Read<Vector<int8_t>>(from), Halves);
}
JAXOPS_INLINE Vector<uint16_t, 2 * kWidth> ReadTwiceTheCodes(const void* from) {
  return __builtin_convertvector(Read<Vector<int8_t, 2 * kWidth>>(from),
                                 Vector<uint16_t, 2 * kWidth>);
}
JAXOPS_INLINE void WriteCodes(void* to, Words codes) {
  Write(to, __builtin_convertvector(codes, Vector<uint8_t>));
}
JAXOPS_INLINE Words ReadBytes(const void* from) { return Widen(ReadCodes(from)) & 0xffu; }
JAXOPS_INLINE Mask ReadSignedBytes(const void* from) { return (Mask)(ReadBytes(from) << 24) >> 24; }
JAXOPS_INLINE bool All(Mask mask) { return mask[0] & mask[1] & mask[2] & mask[3]; }
#endif

// Up to a vector's bytes, and zeros after them. It reads nothing past them.
JAXOPS_INLINE Words ReadFirst(const void* from, int bytes) {
#if defined(__AVX512F__)
  return (Words)_mm512_maskz_loadu_epi8(bytes < 64 ? (uint64_t{1} << bytes) - 1 : ~uint64_t{0},
                                        from);
#elif defined(__AVX2__)
  const Mask lane = LaneNumbers();
  const Words whole =
      (Words)_mm256_maskload_epi32(static_cast<const int*>(from), (__m256i)(lane < bytes / 4));
  uint32_t rest = 0;
  for (int at = bytes; at % 4;) rest = rest << 8 | static_cast<const uint8_t*>(from)[--at];
  return whole | ((Words)(lane == bytes / 4) & rest);
#else
  Words padded = {};
  memcpy(&padded, from, bytes);
  return padded;
#endif
}

// The first bytes of a vector, fewer than all. It writes nothing past them.
JAXOPS_INLINE void WriteFirst(void* to, Words words, int bytes) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_epi8(to, (uint64_t{1} << bytes) - 1, (__m512i)words);
#else
  // Two copies of one fixed size, which overlap as much as they must.
  const auto copy = [&](int size) JAXOPS_INLINE_LAMBDA {
    if (bytes < size || size >= int{sizeof(words)}) return false;
    const int last = bytes - size;
    memcpy(to, &words, size);
    memcpy(static_cast<char*>(to) + last, reinterpret_cast<char*>(&words) + last, size);
    return true;
  };
  copy(16) || copy(8) || copy(4) || copy(2) || copy(1);
#endif
}

// Makes the compiler compute a value at this point, and not fold it into the expression that uses
// it.
template <typename Value>
JAXOPS_INLINE void ComputeHere([[maybe_unused]] Value& value) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(value));
#endif
}

// Calls `visit(0)` to `visit(kCount - 1)`. GCC unrolls a loop too late to keep the arrays that it
// indexes out of memory.
template <int kCount>
JAXOPS_INLINE void Unroll(auto&& visit) {
  if constexpr (kCount > 1) Unroll<kCount - 1>(visit);
  visit(kCount - 1);
}

// `from[places[lane]]` in each lane, for places below `kWidth`. It may read a whole vector.
JAXOPS_INLINE Floats Pick(const float* from, const Mask& places) {
#if defined(__AVX512F__)
  return _mm512_permutexvar_ps((__m512i)places, Read<Floats>(from));
#elif defined(__AVX2__)
  return _mm256_permutevar8x32_ps(Read<Floats>(from), (__m256i)places);
#else
  return Floats{from[places[0]], from[places[1]], from[places[2]], from[places[3]]};
#endif
}

template <typename Element, int kCount, typename Combine>
JAXOPS_INLINE Element Reduce(Vector<Element, kCount> lanes, Combine combine) {
  if constexpr (kCount == 2) {
    return combine(lanes[0], lanes[1]);
  } else {
    struct Parts {
      Vector<Element, kCount / 2> low, high;
    } parts = BitCast<Parts>(lanes);
    return Reduce<Element, kCount / 2>(combine(parts.low, parts.high), combine);
  }
}

JAXOPS_INLINE float Sum(Floats lanes) {
  return Reduce<float, kWidth>(lanes, [](auto a, auto b) { return a + b; });
}

// Adds each even lane to the odd one beside it. In each group of four lanes, the first two then
// hold the sums of `a`, and the last two those of `b`.
JAXOPS_INLINE Floats AddNeighbours(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_shuffle_ps(a, b, 0x88) + _mm512_shuffle_ps(a, b, 0xdd);
#elif defined(__AVX2__)
  return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd);
#else
  return __builtin_shufflevector(a, b, 0, 2, 4, 6) + __builtin_shufflevector(a, b, 1, 3, 5, 7);
#endif
}

// The sums of four vectors, in a third of the instructions that four calls of `Sum` take.
JAXOPS_INLINE Vector<float, 4> SumEachOfFour(const Floats* four) {
  const Floats groups =
      AddNeighbours(AddNeighbours(four[0], four[1]), AddNeighbours(four[2], four[3]));
  const auto parts = BitCast<std::array<Vector<float, 4>, kWidth / 4>>(groups);
  if constexpr (kWidth == 4)
    return parts[0];
  else if constexpr (kWidth == 8)
    return parts[0] + parts[1];
  else
    return (parts[0] + parts[2]) + (parts[1] + parts[3]);
}

using Doubles = Vector<double, kWidth / 2>;

struct DoublePair {
  Doubles low, high;

  JAXOPS_INLINE void AddProduct(DoublePair a, DoublePair b) {
    low += a.low * b.low, high += a.high * b.high;
  }
  JAXOPS_INLINE DoublePair operator+(DoublePair b) const { return {low + b.low, high + b.high}; }
  JAXOPS_INLINE DoublePair operator*(DoublePair b) const { return {low * b.low, high * b.high}; }
};

JAXOPS_INLINE Doubles Sqrt(Doubles value) {
#if defined(__AVX512F__)
  return _mm512_sqrt_pd(value);
#elif defined(__AVX2__)
  return _mm256_sqrt_pd(value);
#else
  return Doubles{__builtin_sqrt(value[0]), __builtin_sqrt(value[1])};
#endif
}

JAXOPS_INLINE DoublePair ReadDoubles(const double* from) {
  return {Read<Doubles>(from), Read<Doubles>(from + kWidth / 2)};
}

JAXOPS_INLINE void WriteDoubles(double* to, DoublePair value) {
  Write(to, value.low), Write(to + kWidth / 2, value.high);
}

JAXOPS_INLINE Floats ToFloats(DoublePair value) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return _mm256_set_m128(_mm256_cvtpd_ps(value.high), _mm256_cvtpd_ps(value.low));
#else
  return __builtin_convertvector(BitCast<Vector<double>>(value), Floats);
#endif
}

JAXOPS_INLINE DoublePair ToDoubles(Floats value) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // The generic form goes through memory.
  return {_mm256_cvtps_pd(_mm256_castps256_ps128(value)),
          _mm256_cvtps_pd(_mm256_extractf128_ps(value, 1))};
#else
  return BitCast<DoublePair>(__builtin_convertvector(value, Vector<double>));
#endif
}

// In each group of `2 * kSize` lanes, the first or the second half of `a`, and then that of `b`.
template <int kSize, int kHalf, int... kLanes>
JAXOPS_INLINE Floats JoinHalves(Floats a, Floats b, std::integer_sequence<int, kLanes...>) {
  return __builtin_shufflevector(
      a, b, (kLanes & ~kSize) + kHalf * kSize + (kLanes & kSize ? kWidth : 0)...);
}

// Swaps the two off-diagonal blocks of each square, from the whole down to squares of two by two.
// With fewer rows than lanes, several squares lie side by side.
template <int kSize = kWidth / 2, int kRows>
JAXOPS_INLINE void Transpose(Floats (&square)[kRows]) {
  constexpr auto kLanes = std::make_integer_sequence<int, kWidth>();
#pragma GCC unroll 16
  for (int row = 0; row < kRows; ++row) {
    if (row & kSize) continue;
    const Floats upper = square[row], lower = square[row + kSize];
    square[row] = JoinHalves<kSize, 0>(upper, lower, kLanes);
    square[row + kSize] = JoinHalves<kSize, 1>(upper, lower, kLanes);
  }
  if constexpr (kSize > 1) Transpose<kSize / 2>(square);
}

// The sum of each of `kWidth` vectors, in a lane of its own. It overwrites them.
template <int kSize = kWidth / 2>
JAXOPS_INLINE Floats SumEach(Floats (&rows)[kWidth]) {
  constexpr auto kLanes = std::make_integer_sequence<int, kWidth>();
  Unroll<kSize>([&](int row) JAXOPS_INLINE_LAMBDA {
    const Floats upper = rows[row], lower = rows[row + kSize];
    rows[row] =
        JoinHalves<kSize, 0>(upper, lower, kLanes) + JoinHalves<kSize, 1>(upper, lower, kLanes);
  });
  if constexpr (kSize > 1) return SumEach<kSize / 2>(rows);
  return rows[0];
}

template <Format format>
JAXOPS_INLINE Floats LoadVector(const void* from) {
  if constexpr (format == Format::kF32)
    return Read<Floats>(from);
  else if constexpr (format == Format::kBF16)
    return BitCast<Floats>(Widen(Read<Halves>(from)) << 16);
  else if constexpr (format == Format::kF16)
    return FromHalfBits(Read<Halves>(from));
  else if constexpr (format == Format::kE8M0)
    return BitCast<Floats>(E8M0ToFloatBits(ReadBytes(from)));
  else if constexpr (format == Format::kU8)
    return __builtin_convertvector((Mask)ReadBytes(from), Floats);
  else if constexpr (format == Format::kS8)
    return __builtin_convertvector(ReadSignedBytes(from), Floats);
  else
    return FromHalfBits(Fp8ToHalfBits<format>(ReadCodes(from))) * FloatTraits<format>::kHalfScale;
}

template <Format format>
JAXOPS_INLINE void StoreVector(void* to, Floats value) {
  if constexpr (format == Format::kF32)
    Write(to, value);
  else if constexpr (format == Format::kBF16)
    Write(to, Truncate(Encode<format, Words>(value)));
  else if constexpr (format == Format::kF16)
    Write(to, ToHalfBits(value));
  else
    WriteCodes(to, Encode<format, Words>(value));
}

}  // namespace jaxops

// The one codec of the element formats, for scalars and SIMD vectors, on the CPU and the GPU.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "common/formats.h"

namespace jaxops {

template <Format format>
struct Tag {
  static constexpr Format value = format;
};

// Calls `use(Tag<format>())`.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <typename Use>
JAXOPS_INLINE auto WithFloatFormat(Format format, Use use) {
  switch (format) {
    case Format::kF32: return use(Tag<Format::kF32>());
    case Format::kBF16: return use(Tag<Format::kBF16>());
    case Format::kF16: return use(Tag<Format::kF16>());
    case Format::kE4M3FN: return use(Tag<Format::kE4M3FN>());
    case Format::kE5M2: return use(Tag<Format::kE5M2>());
    case Format::kE4M3FNUZ: return use(Tag<Format::kE4M3FNUZ>());
    default: return use(Tag<Format::kE5M2FNUZ>());
  }
}

template <typename To, typename From>
JAXOPS_INLINE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

// The formats with fewer exponent bits than float32.
template <Format format>
struct FloatTraits {
  static constexpr bool kUnsignedZero = format == Format::kE4M3FNUZ || format == Format::kE5M2FNUZ;
  static constexpr bool kFourBitExponent = format == Format::kE4M3FN || format == Format::kE4M3FNUZ;
  static constexpr int kMantissaBits = format == Format::kF16 ? 10 : kFourBitExponent ? 3 : 2;
  static constexpr int kBias = (kFourBitExponent ? 7 : 15) + kUnsignedZero;
  static constexpr uint32_t kSignBit = format == Format::kF16 ? 0x8000 : 0x80;
  static constexpr uint32_t kNan = kUnsignedZero ? 0x80 : kSignBit - 1;
  // The float32 bits of the magnitude at which `Encode` clamps. For fp8 that is the largest finite
  // value, so it saturates. For float16 it is 65536, which encodes as infinity.
  static constexpr uint32_t kMaxMagnitudeBits = format == Format::kF16        ? 0x47800000
                                                : format == Format::kE4M3FN   ? 0x43e00000
                                                : format == Format::kE4M3FNUZ ? 0x43700000
                                                                              : 0x47600000;
  // A value is what `Fp8ToHalfBits` gives, times this.
  static constexpr float kHalfScale = kFourBitExponent ? 1 << (15 - kBias) : 1;
};

JAXOPS_INLINE float LargestFinite(Format fp8) {
  return WithFloatFormat(
      fp8, [](auto tag) { return BitCast<float>(FloatTraits<tag.value>::kMaxMagnitudeBits); });
}

// `bits` in every 16-bit lane of a word. `kLanes` is 1, or 0x10001 if two lanes share a word.
template <uint32_t kLanes>
JAXOPS_INLINE constexpr auto InEachLane(uint32_t bits) {
  return static_cast<std::conditional_t<kLanes == 1, uint16_t, uint32_t>>(bits * kLanes);
}

// Turns fp8 codes, sign-extended to 16-bit lanes, into float16 bits, except for those that
// `Fp8NanFlags` marks.
template <Format format, uint32_t kLanes = 1, typename Word>
JAXOPS_INLINE Word Fp8NumberToHalfBits(Word code) {
  if constexpr (format == Format::kE5M2) return (code << 8) & InEachLane<kLanes>(0xff00);
  const Word half = (code << 7) & InEachLane<kLanes>(0xbf80);
  if constexpr (format != Format::kE5M2FNUZ) return half;
  // From the third exponent on, the bits of a value grow twice as fast as its code.
  const Word excess = half + InEachLane<kLanes>(0x3c00);
  const Word is_past = excess & InEachLane<kLanes>(0x4000);
  return half + (excess & (is_past - (is_past >> 7)));
}

// Sets bit 7 of each byte that holds a NaN which float16's bits do not carry over. Other bits are
// arbitrary. `ones` has a 1 in each byte that holds a code.
template <Format format, typename Word, typename Ones>
JAXOPS_INLINE Word Fp8NanFlags(Word codes, Ones ones) {
  const Ones sevens = ones * 0x7f;
  if constexpr (format == Format::kE5M2)
    return Word();
  else if constexpr (format == Format::kE4M3FN)
    return (codes & sevens) + ones;
  else
    return codes & ~((codes & sevens) + sevens);
}

// Turns fp8 codes, sign-extended to 16-bit lanes, into float16 bits. NaN stays NaN.
template <Format format, typename Word>
JAXOPS_INLINE Word Fp8ToHalfBits(Word code) {
  if constexpr (format == Format::kE4M3FN) {
    // The sign is in bits 15 and 14. Only NaN's magnitude carries into bit 14, which is then set.
    const Word moved = code << 7;
    return moved ^ ((moved + 0x80) & 0x4000);
  } else {
    const Word is_nan = Fp8NanFlags<format>(code, uint16_t{1}) & 0x80;
    return Fp8NumberToHalfBits<format>(code) | ((is_nan << 8) - (is_nan << 2));
  }
}

// `Float` and `Bits` are float and uint32_t, or vectors of them.
template <typename Float, typename Bits>
JAXOPS_INLINE Float HalfBitsToFloat(Bits half) {
  const Bits magnitude = half & 0x7fffu;
  const Bits normal = (magnitude << 13) + (112u << 23);
  const Bits subnormal = BitCast<Bits>(BitCast<Float>(normal + (1u << 23)) - 0x1p-14f);
  const Bits bits = magnitude < 0x400u    ? subnormal
                    : magnitude < 0x7c00u ? normal
                                          : normal + (112u << 23);
  return BitCast<Float>(bits | ((half & 0x8000u) << 16));
}

// The bits of the nearest value, with ties to even.
template <Format format, typename Bits, typename Float>
JAXOPS_INLINE Bits Encode(Float value) {
  const Bits bits = BitCast<Bits>(value);
  const Bits magnitude = bits & 0x7fffffffu;
  if constexpr (format == Format::kF32) {
    return bits;
  } else if constexpr (format == Format::kBF16) {
    return (value != value ? bits | 0x400000u : bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
  } else {
    using Traits = FloatTraits<format>;
    constexpr int kDropped = 23 - Traits::kMantissaBits;
    constexpr uint32_t kSmallestNormal = (128u - Traits::kBias) << 23;
    const Bits bounded =
        magnitude < Traits::kMaxMagnitudeBits ? magnitude : Bits() + Traits::kMaxMagnitudeBits;
    const Bits power =
        (bounded < kSmallestNormal ? Bits() + kSmallestNormal : bounded) & 0x7f800000u;
    // `rounder`'s float32 ULP equals the format's ULP at this magnitude. So the addition rounds as
    // the format does, and leaves the value, counted in ULPs, in the low bits.
    const Bits rounder = power + (kDropped << 23);
    const Bits ulps = BitCast<Bits>(BitCast<Float>(bounded) + BitCast<Float>(rounder)) - rounder;
    const Bits code = ulps + ((power - kSmallestNormal) >> kDropped);
    const Bits sign = (bits >> (32 - 8 * SizeOf(format))) & Traits::kSignBit;
    const Bits with_sign = Traits::kUnsignedZero ? (code == 0u ? code : code | sign) : code | sign;
    return value != value ? Bits() + Traits::kNan : with_sign;
  }
}

template <Format format>
JAXOPS_INLINE float LoadElement(const void* data, int64_t at) {
  if constexpr (format == Format::kF32) {
    return static_cast<const float*>(data)[at];
  } else if constexpr (format == Format::kBF16) {
    return BitCast<float>(uint32_t{static_cast<const uint16_t*>(data)[at]} << 16);
  } else if constexpr (format == Format::kF16) {
    return HalfBitsToFloat<float>(uint32_t{static_cast<const uint16_t*>(data)[at]});
  } else {
    const uint32_t code = static_cast<uint16_t>(static_cast<const int8_t*>(data)[at]);
    return HalfBitsToFloat<float>(Fp8ToHalfBits<format>(code)) * FloatTraits<format>::kHalfScale;
  }
}

JAXOPS_INLINE float LoadElement(Format format, const void* data, int64_t at) {
  return WithFloatFormat(format, [=](auto tag) { return LoadElement<tag.value>(data, at); });
}

// `Bits` is uint32_t, or a vector of them.
template <typename Bits>
JAXOPS_INLINE Bits E8M0ToFloatBits(Bits code) {
  // With this mantissa bit, the lowest code is the subnormal 2^-127 and the highest is NaN.
  return code << 23 | (code == 0u || code == 255u ? Bits() + (1u << 22) : Bits());
}

// Twice the value of an e2m1 code, which is a whole number. The magnitudes are 0, 0.5, 1, 1.5, 2,
// 3, 4 and 6. `Code` is a signed integer, or a vector of them.
template <typename Code>
JAXOPS_INLINE constexpr Code TwiceE2M1(Code code) {
  const Code low = code & 7;
  const Code magnitude = (low > 4 ? low + low - 4 : low) + (low == 7 ? Code() + 2 : Code());
  return code > 7 ? -magnitude : magnitude;
}

JAXOPS_INLINE constexpr float NibbleValue(Format format, int code) {
  if (format == Format::kE2M1) return 0.5f * TwiceE2M1(code);
  return IsSigned(format) ? (code ^ 8) - 8 : code;
}

// An element of any format that weights, scales or zero points have.
JAXOPS_INLINE float LoadNumber(Format format, const void* data, int64_t at) {
  if (IsFloat(format)) return LoadElement(format, data, at);
  if (IsPacked(format)) {
    const uint32_t word = static_cast<const uint32_t*>(data)[at / 8];
    return NibbleValue(format, word >> 4 * NibbleOf(at % 8) & 15);
  }
  const uint32_t byte = static_cast<const uint8_t*>(data)[at];
  if (format == Format::kE8M0) return BitCast<float>(E8M0ToFloatBits(byte));
  return IsSigned(format) ? static_cast<int8_t>(byte) : static_cast<int>(byte);
}

JAXOPS_INLINE void StoreElement(Format format, void* data, int64_t at, float value) {
  const uint32_t bits =
      WithFloatFormat(format, [=](auto tag) { return Encode<tag.value, uint32_t>(value); });
  switch (SizeOf(format)) {
    case 4: static_cast<float*>(data)[at] = value; break;
    case 2: static_cast<uint16_t*>(data)[at] = bits; break;
    default: static_cast<uint8_t*>(data)[at] = bits;
  }
}

}  // namespace jaxops

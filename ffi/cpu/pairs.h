// Products of bfloat16 pairs, which are exact and summed in float32, at twice the rate of floats.
// A lane of `Words` holds a pair, with the first number in its low half.
#pragma once

#include "cpu/decoders.h"

namespace jaxops {

#if defined(__AVX512F__)
// Only AMD's cores are known to multiply pairs faster than floats.
inline bool HasFastPairs() {
  return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
}

// In assembly, so that the compiler may not use this feature anywhere else.
JAXOPS_INLINE void AddPairProducts(Floats& sums, Words a, Words b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
}

// Pairs each even element of two vectors with its neighbour. Bfloat16 must hold them exactly.
JAXOPS_INLINE Words PairNeighbours(Floats first, Floats second) {
  const Mask high_halves = LaneNumbers() * 0x40004 + 0x30001;
  return (Words)_mm512_permutex2var_epi16((__m512i)first, (__m512i)high_halves, (__m512i)second);
}
#else
inline bool HasFastPairs() { return false; }
inline void AddPairProducts(Floats&, Words, Words) { __builtin_unreachable(); }
inline Words PairNeighbours(Floats, Floats) { __builtin_unreachable(); }
#endif

// The instruction for pairs takes subnormal factors and sums for zero. There are none if each
// factor is zero or at least 2^-56, as every product is then a multiple of 2^-126.
class TinyFactors {
 public:
  JAXOPS_INLINE void Look(Words pairs) {
    const Lanes less_one = ((Lanes)pairs & 0x7fff) - 1;
    smallest_ = less_one < smallest_ ? less_one : smallest_;
  }

  bool Found() const { return !All((Mask)(smallest_ < kSmallest - 1) == 0); }

 private:
  using Lanes = Vector<uint16_t, 2 * kWidth>;
  static constexpr uint16_t kSmallest = (127 - 56) << 7;

  Lanes smallest_ = Lanes() + kSmallest;
};

#if defined(__AVX512F__)
// Each lane takes a word of any four-bit format, and gives its values as four pairs. The vectors
// must hold each pair in the place of its first element.
class PairDecoder : public StepLayout<4, 8, true> {
 public:
  static constexpr bool kGivesPairs = true;

  explicit PairDecoder(Format format) : flip_(IsSigned(format) << 3) {
    const auto bits = [](float value) { return BitCast<uint32_t>(value) >> 16; };
    for (int at = 0; at < 32; ++at)
      values_[at] = bits(NibbleValue(format, at % 16)), differences_[at] = bits((at ^ 16) - 16);
  }

  using Step = std::array<Words, 4>;

  // A look-up takes the lowest five bits of each half, which are a code and one bit of the next.
  JAXOPS_INLINE Step Load(const char* from) const {
    Words words = Read<Words>(from);
    ComputeHere(words);
    return LookUp(values_, {words, words >> 4, words >> 8, words >> 12});
  }

  // Here the five bits hold a code less its zero point.
  JAXOPS_INLINE Step Load(const char* from, Floats zero_points) {
    using Bytes = Vector<uint8_t, sizeof(Words)>;
    const Words words = Read<Words>(from) ^ flip_ * 0x11111111u;
    const Words zeros = (Words) __builtin_convertvector(zero_points, Mask) + flip_;
    largest_ = zeros > largest_ ? zeros : largest_;
    const Mask first_bytes = (LaneNumbers() & 3) * 0x04040404;
    const Bytes in_each_byte = (Bytes)_mm512_shuffle_epi8((__m512i)zeros, (__m512i)first_bytes);
    const Words low = (Words)((Bytes)(words & 0x0f0f0f0fu) - in_each_byte),
                high = (Words)((Bytes)(words >> 4 & 0x0f0f0f0fu) - in_each_byte);
    return LookUp(differences_, {low, high, low >> 8, high >> 8});
  }

  // Whether a zero point lay so far outside the codes' range that five bits were too few.
  JAXOPS_INLINE bool Failed() const { return !All(largest_ <= 16); }

 private:
  using Table = Vector<uint16_t, 32>;

  JAXOPS_INLINE static Step LookUp(Table table, Step places) {
#pragma GCC unroll 4
    for (Words& each : places)
      each = (Words)_mm512_permutexvar_epi16((__m512i)each, (__m512i)table);
    return places;
  }

  Table values_ = {}, differences_ = {};
  Words largest_ = {};
  uint32_t flip_;
};
#endif

}  // namespace jaxops

// Picks the decoder for a matrix, and the way in which its scales reach the products.
#pragma once

#include "cpu/block_scales.h"
#include "cpu/decoders.h"
#include "cpu/pairs.h"

namespace jaxops {

// Fp8 decodes to numbers as small as 2^-17, which times a small scale would lose bits. So scales
// that go on the weights are multiplied by this first. An overflow is redone anyway.
inline constexpr float kWeightScaleBoost = 0x1p17f;

// What shares a scale, from the cheapest to the most general. Where a decoder interleaves, a
// "vector" is a whole step, and a lane is its elements in all parts.
// With `kByColumn`, the loops only subtract the zero points that `ColumnScales` gives.
enum class Scaling { kByRunOfSteps, kByVector, kByLane, kByColumn };

template <typename Step>
struct LessZeroPoints {
  Step step;
  const float* zero_points;

  JAXOPS_INLINE Floats operator[](int part) const {
    return step[part] - Read<Floats>(zero_points + part * kWidth);
  }
};

template <typename Decoder, Scaling kScaling, bool kHasZeroPoints = false>
class Method {
 public:
  using Decode = Decoder;
  // The kernel's outer loop applies the scales, if there are any.
  static constexpr bool kScalesRuns = kScaling == Scaling::kByRunOfSteps;
  static constexpr bool kByColumn = kScaling == Scaling::kByColumn;
  // The kernel applies `StepScales`. If none of the three holds, `Step` has applied the scales.
  static constexpr bool kScalesSteps = !kScalesRuns && !kByColumn && Decode::kInterleaves;
  // What the scales must be multiplied by first.
  static constexpr float kScaleBoost = kScalesRuns || Decode::kInterleaves ? 1 : kWeightScaleBoost;
  // What the finished sums must be multiplied by.
  static constexpr float kSumScale = Decode::kSumScale / kScaleBoost;
  static_assert(!(kScalesRuns && kHasZeroPoints));

  explicit Method(const GemvCall& call) : decoder(MakeDecoder<Decode>(call.a.format)) {
    if (!kScalesRuns && !kByColumn) map_ = MapLanes(call, kLaneColumns, Decode::kStep);
  }

  // The step of a row that starts at column `at`, less its zero points. `load` gives the step, and
  // takes the zero points if the decoder is to subtract them. `row` starts with `first_block`.
  JAXOPS_INLINE auto Step(auto load, RowScales row, int64_t at, int64_t first_block = 0) const {
    if constexpr (kByColumn) {
      return LessZeroPoints<decltype(load())>{load(), row.zero_points + at - first_block};
    } else if constexpr (kScalesSteps && kHasZeroPoints) {
      return load(LookUp(row.zero_points, first_block, at));
    } else if constexpr (kScalesSteps || kScalesRuns) {
      return load();
    } else {
      auto values = load();
#pragma GCC unroll 2
      for (int part = 0; part < Decode::kParts; ++part) {
        if (kHasZeroPoints) values[part] -= LookUp(row.zero_points, first_block, at, part);
        values[part] *= LookUp(row.scales, first_block, at, part);
      }
      return values;
    }
  }

  JAXOPS_INLINE Floats StepScales(RowScales row, int64_t at, int64_t first_block = 0) const {
    if constexpr (kScalesSteps)
      return LookUp(row.scales, first_block, at) - Floats();
    else
      return Splat(1);
  }

  const Decode decoder;

 private:
  static constexpr int kLaneColumns = Decode::kInterleaves ? Decode::kParts : 1;

  // A float if the lanes share it, and otherwise a vector.
  JAXOPS_INLINE auto LookUp(const float* numbers, int64_t first_block, uint64_t at,
                            int part = 0) const {
    const LaneBlocks& blocks = map_[at / (kLaneColumns * kWidth) + part];
    if constexpr (kScaling == Scaling::kByVector)
      return numbers[blocks.first - first_block];
    else
      return blocks.Of(numbers, first_block);
  }

  std::vector<LaneBlocks> map_;
};

// In what follows, `block` is the width of the blocks whose edges a kernel meets along a row, or 0.

// Ending a run costs about as much as scaling this many steps one by one.
inline constexpr int kStepsInShortRun = 2;

template <typename Decode>
bool MakesLongRuns(int64_t block) {
  return block == 0 || (block % Decode::kStep == 0 && block > kStepsInShortRun * Decode::kStep);
}

template <Format kFormat>
void WithFloatMethod(const GemvCall& call, int64_t block, auto use) {
  using Decode = PlainDecoder<kFormat>;
  if constexpr (IsFp8(kFormat)) {
    // A run may also end in part of a step, which is cheap enough if the run is longer still.
    if (!MakesLongRuns<Decode>(block) && block < 8 * Decode::kStep) {
      if (block % kWidth == 0) return use(Method<Decode, Scaling::kByVector>(call));
      return use(Method<Decode, Scaling::kByLane>(call));
    }
  }
  use(Method<Decode, Scaling::kByRunOfSteps>(call));
}

template <typename Decode, bool kHasZeroPoints = false>
void WithInterleavingMethod(const GemvCall& call, int64_t block, auto use) {
  if constexpr (kHasZeroPoints) {
    if (block % Decode::kStep == 0) return use(Method<Decode, Scaling::kByVector, true>(call));
  } else {
    if (MakesLongRuns<Decode>(block)) return use(Method<Decode, Scaling::kByRunOfSteps>(call));
  }
  if (block % Decode::kParts == 0)
    return use(Method<Decode, Scaling::kByLane, kHasZeroPoints>(call));
  use(Method<InOrder<Decode>, Scaling::kByLane, kHasZeroPoints>(call));
}

template <typename Decode>
void WithIntegerMethod(const GemvCall& call, bool scaled, int64_t block, auto use) {
  if (call.zero_points.grid && !scaled) return use(Method<Decode, Scaling::kByColumn, true>(call));
  if (call.zero_points.grid) return WithInterleavingMethod<Decode, true>(call, block, use);
  WithInterleavingMethod<Decode>(call, block, use);
}

// Calls `use(method)`. `scaled` says whether the kernel's loops are to apply the block scales.
void WithMethod(const GemvCall& call, bool is_prepared, bool scaled, auto use) {
  const Format format = call.a.format;
  const int64_t block = scaled && call.scales.grid.Size(-1) > 1 ? call.scales.block_columns : 0;
  if constexpr (ShiftingDecoder::kInterleaves) {
    if (is_prepared && call.Vectors() == 1 && !MakesLongRuns<ShiftingDecoder>(block)) {
      if (block % ShiftingDecoder::kStep == 0)
        return use(Method<ShiftingDecoder, Scaling::kByVector>(call));
      return use(Method<ShiftingDecoder, Scaling::kByLane>(call));
    }
    if (is_prepared) return use(Method<ShiftingDecoder, Scaling::kByRunOfSteps>(call));
  }
  if (IsFloat(format)) {
    return WithFloatFormat(format, [&](auto tag) { WithFloatMethod<tag.value>(call, block, use); });
  }
  if (format == Format::kE2M1) return WithInterleavingMethod<Fp4Decoder>(call, block, use);
  if (IsPacked(format)) return WithIntegerMethod<Int4Decoder>(call, scaled, block, use);
  // From AVX2 on, one instruction widens signed bytes, which beats masking them out of words.
  if constexpr (kWidth > 4) {
    using Decode = PlainDecoder<Format::kS8>;
    if (format == Format::kS8 && !call.zero_points.grid && MakesLongRuns<Decode>(block))
      return use(Method<Decode, Scaling::kByRunOfSteps>(call));
  }
  WithIntegerMethod<IntegerDecoder<8>>(call, scaled, block, use);
}

// Only dot products can take pairs.
void WithDotMethod(const GemvCall& call, bool is_prepared, bool scaled, auto use) {
#if defined(__AVX512F__)
  if (is_prepared && call.zero_points.grid)
    return use(Method<PairDecoder, Scaling::kByLane, true>(call));
  if (is_prepared) return use(Method<PairDecoder, Scaling::kByLane>(call));
#endif
  WithMethod(call, is_prepared, scaled, use);
}

}  // namespace jaxops

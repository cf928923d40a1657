// Dot products of four-bit weights with one bfloat16 vector, in integers, for AVX2.
//
// The eight elements of the vector that meet a word of weights become 24-bit integers with one
// exponent. No bit is lost: an element that is too small beside the others waits for another step
// over the same words. So the word's sum is exact, and takes half the instructions that floats do.
#include <atomic>
#include <span>

#include "cpu/gemv_rows.h"

namespace jaxops {

#if defined(__AVX2__) && !defined(__AVX512F__)
namespace {

constexpr int kRows = 4, kWordColumns = 8, kStepColumns = kWordColumns * kWidth;
// Float32 chains of 32 words' sums, and then of 16 such sums, under a float64 sum, meet the bound.
constexpr int kStepsInSegment = 32, kSegmentsInChain = 16;
// The most that a step meets, as they are two words wide, or at least three.
constexpr int kStepBlocks = 4;
// With fewer rows, converting the vector costs more than it saves.
constexpr int64_t kFewestRows = 96;

// Within each half of the vector. A place with its top bit set gives zero.
JAXOPS_INLINE Words ShuffleBytes(Words bytes, Words places) {
  return (Words)_mm256_shuffle_epi8((__m256i)bytes, (__m256i)places);
}

JAXOPS_INLINE void ForEachRow(auto visit) { Unroll<kRows>(visit); }

// A vector's elements for one SIMD vector of words.
//
// A 16-bit multiplier holds a bfloat16 mantissa in any of eight places. A code can be put in either
// byte of its own 16 bits, which doubles that. So an element may be 2^15 times below the largest.
struct Step {
  // For each pair of a word's columns: the shuffle that places their codes, and the multipliers.
  Words shuffles[4], multipliers[4];
  // Minus the sum of each word's integers, and what an integer of 1 stands for.
  Words minus_sums;
  Floats units;
  LaneBlocks blocks;
  int64_t first_byte;
};

// Moves the elements that fit from `columns`, which has a SIMD vector for each column of the words.
// Returns whether they all did.
JAXOPS_INLINE bool TakeStep(Floats (&columns)[kWordColumns], Step& step) {
  // Smaller units would not be normal numbers.
  Mask largest = Mask() + (23 << 23);
  Unroll<kWordColumns>([&](int column) JAXOPS_INLINE_LAMBDA {
    const Mask magnitude = (Mask)Abs(columns[column]);
    largest = magnitude > largest ? magnitude : largest;
  });
  const Mask unit_bits = (largest & 0x7f800000) - (22 << 23);
  const Floats units = (Floats)unit_bits, per_unit = (Floats)((254 << 23) - unit_bits);
  Words minus_sums = {};
  Mask all_fit = ~Mask();
  Unroll<kWordColumns / 2>([&](int pair) JAXOPS_INLINE_LAMBDA {
    Words shuffles = {}, multipliers = {};
    Unroll<2>([&](int half) JAXOPS_INLINE_LAMBDA {
      Floats& column = columns[2 * pair + half];
      const Mask whole = (Mask)_mm256_cvttps_epi32(column * per_unit);
      const Mask is_large = (whole & 0xff) == 0, is_small = (Words)whole + 0x7fff < 0xffff;
      const Mask is_whole = __builtin_convertvector(whole, Floats) * units == column;
      const Mask fits = is_whole & (is_large | is_small), taken = whole & fits;
      column = (Floats)((Mask)column & ~fits), all_fit &= fits, minus_sums -= (Words)taken;
      const Words byte = (Words)(LaneNumbers() & 3) * 4 + NibbleOf(2 * pair + half) / 2;
      shuffles |= (is_large ? byte << 8 | 0x80 : byte | 0x8000) << 16 * half;
      multipliers |= ((Words)(is_large ? taken >> 8 : taken) & 0xffff) << 16 * half;
    });
    step.shuffles[pair] = shuffles, step.multipliers[pair] = multipliers;
  });
  step.units = units, step.minus_sums = minus_sums;
  return All(all_fit);
}

// The columns of one SIMD vector of words that have the same scales. Where a word lies in two
// blocks, the second gets a part of its own.
struct Part {
  LaneBlocks blocks;
  // For each word, its columns in this part.
  Mask begin, end;
  int64_t first_column;
};

std::vector<Part> CutIntoParts(const GemvCall& call) {
  const int64_t width = call.scales.block_columns;
  std::vector<Part> parts;
  int64_t first = 0;
  for (LaneBlocks blocks : MapLanes(call, kWordColumns, kStepColumns)) {
    const Mask whole = Mask() + kWordColumns;
    Mask edges = whole;
    for (int64_t edge = (blocks.first + 1) * width;
         width % kWordColumns && edge < Min(call.Terms(), first + kStepColumns); edge += width) {
      if (edge % kWordColumns) edges[(edge - first) / kWordColumns] = edge % kWordColumns;
    }
    parts.push_back({blocks, Mask(), edges, first});
    blocks.places += (edges < whole) & 1;
    if (!All(edges == whole)) parts.push_back({blocks, edges, whole, first});
    first += kStepColumns;
  }
  return parts;
}

// One thread's copy of a vector, as steps. Making its own costs a thread less than waiting for one
// and fetching it from another core.
class FixedPointVector {
 public:
  FixedPointVector(int64_t terms, const std::vector<Part>& parts)
      : terms_(terms), parts_(parts), most_(parts.size() * 3 / 2 + 1), steps_(most_) {}

  // Gives nothing if floats would be faster, as they are where many elements need another step.
  std::span<const Step> Of(void* x) {
    if (x != source_) count_ = Convert({source_ = x});
    return {steps_.Data(), count_};
  }

 private:
  size_t Convert(RowView<Format::kBF16> x) {
    size_t count = 0;
    for (const Part& part : parts_) {
      Floats columns[kWordColumns];
      Unroll<kWidth>([&](int word) JAXOPS_INLINE_LAMBDA {
        const int64_t at = part.first_column + word * kWordColumns;
        columns[word] = at < terms_ ? x.Load(at, FullVector()) : Floats();
      });
      Transpose(columns);
      Unroll<kWordColumns>([&](int at) JAXOPS_INLINE_LAMBDA {
        columns[at] = (Floats)((Mask)columns[at] & (part.begin <= at) & (at < part.end));
      });
      for (bool is_done = false; !is_done;) {
        if (count == most_) return 0;
        Step& step = steps_.Data()[count++];
        is_done = TakeStep(columns, step);
        step.blocks = part.blocks, step.first_byte = part.first_column / 2;
      }
    }
    return count;
  }

  const int64_t terms_;
  const std::vector<Part>& parts_;
  const size_t most_;
  size_t count_ = 0;
  void* source_ = nullptr;
  Scratch<Step, 48> steps_;
};

// Gives unsigned codes, which exceed the values by `kOffset`, in units of `kSumScale`.
template <Format kFormat>
class Codes {
 public:
  static constexpr int kOffset = kFormat == Format::kE2M1 ? 12 : IsSigned(kFormat) ? 8 : 0;
  static constexpr float kSumScale = kFormat == Format::kE2M1 ? 0.5 : 1;

  Codes() {
    for (int at = 0; at < 32; ++at) table_[at] = TwiceE2M1(at % 16) + kOffset;
  }

  // A byte for each of the low nibbles, and for each of the high ones.
  JAXOPS_INLINE std::array<Words, 2> Load(const char* from) const {
    const Words words = Read<Words>(from) ^ (IsSigned(kFormat) ? 0x88888888u : 0);
    const Words low = words & 0x0f0f0f0fu, high = words >> 4 & 0x0f0f0f0fu;
    if (kFormat != Format::kE2M1) return {low, high};
    return {ShuffleBytes((Words)table_, low), ShuffleBytes((Words)table_, high)};
  }

 private:
  Vector<uint8_t, 32> table_ = {};
};

// The scales and zero points of a tile's rows, in any format, by way of float32.
class ConvertedScales {
 public:
  static constexpr bool kUsesCursors = true;

  explicit ConvertedScales(const Matrix&) {}

  static void Adapt(const GemvCall&, LaneBlocks&) {}

  JAXOPS_INLINE void MoveTo(int r, int64_t row, ScaleCursor& cursor) { rows_[r] = cursor.At(row); }

  JAXOPS_INLINE Floats Scales(int r, const LaneBlocks& blocks) const {
    return Of(blocks, rows_[r].scales);
  }

  template <int kOffset>
  JAXOPS_INLINE Words ZeroPointsPlus(int r, const LaneBlocks& blocks) const {
    return (Words)_mm256_cvttps_epi32(Of(blocks, rows_[r].zero_points)) + kOffset;
  }

 private:
  // Unlike `LaneBlocks::Of`, it needs no slow move between a register's halves.
  JAXOPS_INLINE static Floats Of(const LaneBlocks& blocks, const float* numbers) {
    const Floats four =
        _mm256_broadcast_ps(reinterpret_cast<const __m128*>(numbers + blocks.first));
    return _mm256_permutevar_ps(four, (__m256i)blocks.places);
  }

  RowScales rows_[kRows];
};

// The same for bfloat16 scales, which one shuffle widens from where they are stored.
class StoredScales {
 public:
  static constexpr bool kUsesCursors = false;

  static bool Serves(const BlockScales& scales) {
    return scales.grid.format == Format::kBF16 && scales.block_rows == 1 &&
           scales.grid.Size(-1) >= kStepBlocks;
  }

  explicit StoredScales(const Matrix& matrix) : blocks_(matrix.call.scales.grid.Size(-1)) {
    const GemvCall& call = matrix.call;
    const Array& zero_points = call.zero_points.grid;
    scales_ = static_cast<const uint16_t*>(call.scales.grid.data) +
              call.scales.RowStart(matrix.scale_matrix, 0);
    if (!zero_points) return;
    zero_points_ = static_cast<const uint8_t*>(zero_points.data) +
                   call.zero_points.RowStart(call.MatrixIndex(zero_points, matrix.entry), 0);
  }

  // Steps back at the end of a row, and makes each place a shuffle for the scale's two bytes.
  static void Adapt(const GemvCall& call, LaneBlocks& blocks) {
    const int excess = std::max<int64_t>(0, blocks.first + kStepBlocks - call.scales.grid.Size(-1));
    blocks = {(blocks.places + excess) * 0x02020000 + 0x01008080, blocks.first - excess};
  }

  JAXOPS_INLINE void MoveTo(int r, int64_t row, ScaleCursor&) { starts_[r] = row * blocks_; }

  JAXOPS_INLINE Floats Scales(int r, const LaneBlocks& blocks) const {
    const auto four = Read<int64_t>(scales_ + starts_[r] + blocks.first);
    return (Floats)ShuffleBytes((Words)_mm256_set1_epi64x(four), (Words)blocks.places);
  }

  template <int kOffset>
  JAXOPS_INLINE Words ZeroPointsPlus(int r, const LaneBlocks& blocks) const {
    const Words four = Words() + Read<uint32_t>(zero_points_ + starts_[r] + blocks.first);
    return ShuffleBytes((Words)((Vector<uint8_t, 32>)four + uint8_t{kOffset}),
                        (Words)blocks.places >> 25 | 0x80808000u);
  }

 private:
  const int64_t blocks_;
  const uint16_t* scales_;
  const uint8_t* zero_points_ = nullptr;
  int64_t starts_[kRows];
};

// The rows take turns, since a core stalls on a long chain of dependent instructions.
template <bool kHasZeroPoints, typename Decoder>
JAXOPS_INLINE void AddStep(const Decoder& decoder, const Step& step, const char* (&rows)[kRows],
                           const auto& scales, Floats (&sums)[kRows], Words& zero_point_bits) {
  std::array<Words, 2> codes[kRows];
  Words word_sums[kRows];
  ForEachRow([&](int r) JAXOPS_INLINE_LAMBDA {
    __builtin_prefetch(rows[r] + step.first_byte + kPrefetchBytes);
    codes[r] = decoder.Load(rows[r] + step.first_byte);
    Words zeros = Words() + Decoder::kOffset;
    if constexpr (kHasZeroPoints) {
      zeros = scales.template ZeroPointsPlus<Decoder::kOffset>(r, step.blocks);
      zero_point_bits |= zeros;
    }
    word_sums[r] = zeros * step.minus_sums;
  });
  Unroll<4>([&](int turn) JAXOPS_INLINE_LAMBDA {
    // The low nibbles go first, which frees their registers.
    const int pair = turn % 2 * 2 + turn / 2;
    Words shuffle = step.shuffles[pair], multipliers = step.multipliers[pair];
    ComputeHere(shuffle), ComputeHere(multipliers);
    ForEachRow([&](int r) JAXOPS_INLINE_LAMBDA {
      const Words placed = ShuffleBytes(codes[r][pair % 2], shuffle);
      word_sums[r] += (Words)_mm256_madd_epi16((__m256i)placed, (__m256i)multipliers);
      ComputeHere(word_sums[r]);
    });
  });
  ForEachRow([&](int r) JAXOPS_INLINE_LAMBDA {
    const Floats unscaled = __builtin_convertvector((Mask)word_sums[r], Floats) * step.units;
    sums[r] += unscaled * scales.Scales(r, step.blocks);
  });
}

// Gives a NaN if a zero point lies so far outside the codes' range that a sum could overflow.
template <Format kFormat, bool kHasZeroPoints, typename Scales>
void DotRows(const Matrix& matrix, std::span<const Step> x, Range range, float* products) {
  const Codes<kFormat> decoder;
  RowStreams<kRows> streams(matrix, range, Scales::kUsesCursors, 1);
  Scales scales(matrix);
  const Step* const end = x.data() + x.size();
  Words zero_point_bits = {};
  for (int64_t tile = 0; tile < streams.tiles; ++tile) {
    const char* rows[kRows];
    ForEachRow([&](int r) JAXOPS_INLINE_LAMBDA {
      rows[r] = matrix.Row(streams.Row(tile, r));
      scales.MoveTo(r, streams.Row(tile, r), streams.cursors[r]);
    });
    const auto chain = [&](const Step*& step) JAXOPS_INLINE_LAMBDA {
      Floats chains[kRows] = {};
      for (int segment = 0; segment < kSegmentsInChain && step < end; ++segment) {
        Floats sums[kRows] = {};
        for (int left = kStepsInSegment; left > 0 && step < end; --left)
          AddStep<kHasZeroPoints>(decoder, *step++, rows, scales, sums, zero_point_bits);
        ForEachRow([&](int r) JAXOPS_INLINE_LAMBDA { chains[r] += sums[r]; });
      }
      return SumEachOfFour(chains) * decoder.kSumScale;
    };
    Vector<float, 4> four = {};
    Vector<double, 4> totals = {};
    for (const Step* step = x.data(); step < end;) {
      four = chain(step);
      if (x.size() <= kSegmentsInChain * kStepsInSegment) break;
      totals += __builtin_convertvector(four, Vector<double, 4>);
      four = __builtin_convertvector(totals, Vector<float, 4>);
    }
    ForEachRow([&](int r) JAXOPS_INLINE_LAMBDA {
      products[streams.Row(tile, r) - range.begin] = four[r];
    });
  }
  if (!All(zero_point_bits < 32)) products[0] = NAN;
}

template <typename Scales>
auto KernelFor(const GemvCall& call) {
  if (call.a.format == Format::kE2M1) return DotRows<Format::kE2M1, false, Scales>;
  if (call.a.format == Format::kS4)
    return call.zero_points.grid ? DotRows<Format::kS4, true, Scales>
                                 : DotRows<Format::kS4, false, Scales>;
  return call.zero_points.grid ? DotRows<Format::kU4, true, Scales>
                               : DotRows<Format::kU4, false, Scales>;
}

bool Suits(const GemvCall& call) {
  const BlockScales& scales = call.scales;
  const bool has_few_blocks_in_step =
      scales.grid &&
      scales.block_columns >= (scales.block_columns % kWordColumns ? 3 : 2) * kWordColumns;
  return IsPacked(call.a.format) && !call.transpose && call.x.format == Format::kBF16 &&
         call.Vectors() == 1 && call.Outputs() >= kFewestRows && has_few_blocks_in_step;
}

template <typename Scales>
bool Multiply(const Workers& workers, const GemvCall& call) {
  std::vector<Part> parts = CutIntoParts(call);
  for (Part& part : parts) Scales::Adapt(call, part.blocks);
  const auto dot = KernelFor<Scales>(call);
  const PaddedRows padded(call, kStepColumns);
  std::atomic<bool> failed = false;
  ForRangesOfRows(workers, call, [&] {
    return [&, vector = FixedPointVector(call.Terms(), parts)](int64_t entry, Range rows) mutable {
      if (failed) return;
      const Matrix matrix(call, padded, entry, true);
      const std::span<const Step> x = vector.Of(call.x.Row(call.result, entry));
      if (x.empty() ||
          !StoreDotProducts(matrix, rows, [&](float* to) { dot(matrix, x, rows, to); }))
        failed = true;
    };
  });
  return !failed;
}

}  // namespace

bool GemvInFixedPoint(const Workers& workers, const GemvCall& call) {
  if (!Suits(call)) return false;
  return StoredScales::Serves(call.scales) ? Multiply<StoredScales>(workers, call)
                                           : Multiply<ConvertedScales>(workers, call);
}
#else
bool GemvInFixedPoint(const Workers&, const GemvCall&) { return false; }
#endif

}  // namespace jaxops

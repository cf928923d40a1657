// gemv with many vectors: each panel of decoded weights meets all of them, a few at a time.
#include <atomic>

#include "cpu/gemm_panel.h"

namespace jaxops {
namespace {

// A tile's sums stay in registers, and are enough to hide the latency of a multiply-add.
constexpr int kTileVectors = kWidth == 16 ? 8 : 6;
// More vectors would push their totals out of the second-level cache. With fewer, decoding the
// weights again would take much of the time.
constexpr int kMostTaskVectors = 512, kFewestTaskVectors = 48;

// A panel's terms of one vector, as float32 or as pairs of bfloat16. The padding puts the vectors
// into different sets of the cache.
using PanelVector = float[kPanelTerms + kWidth];
using Products = float[kMostPanelOutputs];

// Fetches pieces of rows into the second-level cache, a few at a time between products. The
// hardware would not, because they are short and far apart.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(Pieces pieces, int64_t steps)
      : left_(pieces), each_step_(CeilDiv(pieces.count, steps)) {}

  JAXOPS_INLINE void Step() {
    for (int64_t n = Min(each_step_, left_.count); n > 0;
         --n, --left_.count, left_.first += left_.stride) {
      for (int64_t at = 0; at < left_.bytes; at += 64) __builtin_prefetch(left_.first + at, 0, 2);
    }
  }

 private:
  Pieces left_ = {};
  int64_t each_step_ = 0;
};

// A few vectors, which meet all strips of a panel.
struct Tile {
  const PanelVector* x;
  // `totals[vector * packing.outputs + output]`. The first panel of a sum does not read them, and
  // the last gives `products` instead.
  double* totals;
  Products* products;
  bool is_first, is_last;
  int64_t depth, strips;
  Prefetcher next_vectors, next_weights;
};

template <bool kPairs, bool kScalesChunks, int kVectors>
void MultiplyTile(const Packing& packing, const WeightPanel& panel, Tile& tile) {
  const int64_t stride = packing.strip_stride, chunk_depth = packing.Depth(packing.chunk_terms);
  const int64_t depth = tile.depth;
  const PanelVector* const x = tile.x;
  const auto for_each_sum = [](auto visit) JAXOPS_INLINE_LAMBDA {
#pragma GCC unroll 16
    for (int at = 0; at < kVectors * kTileStrips; ++at) visit(at / kTileStrips, at % kTileStrips);
  };
  for (int first = 0; first < tile.strips; first += kTileStrips) {
    const Floats* const weights = panel.Strip(first);
    // With an initialiser, the compiler would use a string instruction, which is slow to start.
    Floats chains[kVectors][kTileStrips], zero = {};
    ComputeHere(zero);
    for_each_sum([&](int v, int strip) JAXOPS_INLINE_LAMBDA { chains[v][strip] = zero; });
    for (int64_t at = 0, chunk = 0; at < depth; ++chunk) {
      tile.next_vectors.Step(), tile.next_weights.Step();
      Floats sums[kVectors][kTileStrips] = {};
      const int64_t end = Min(depth, at + chunk_depth);
      do {
        for_each_sum([&](int v, int strip) JAXOPS_INLINE_LAMBDA {
          const Floats factors = weights[strip * stride + at];
          if constexpr (kPairs)
            AddPairProducts(sums[v][strip], (Words)factors, Words() + Read<uint32_t>(&x[v][at]));
          else
            sums[v][strip] += factors * x[v][at];
        });
      } while (++at < end);
      for_each_sum([&](int v, int strip) JAXOPS_INLINE_LAMBDA {
        const Floats sum = sums[v][strip];
        chains[v][strip] += kScalesChunks ? sum * panel.scales[chunk][first + strip] : sum;
      });
      // Otherwise the compiler gives registers to chains, and keeps some sums in memory.
      asm volatile("" : "+m"(chains));
    }
    const bool is_first = tile.is_first, is_last = tile.is_last;
    double* const totals = tile.totals + first * kWidth;
    Products* const products = tile.products;
    const int64_t outputs = packing.outputs;
    // Beside a short sum, the way through float64 would take much of the time. Where float32 holds
    // the scales, a product with them rounds alike in both, whatever else shares the strips.
    Floats narrow[kTileStrips] = {};
    bool is_short = is_first && is_last;
    for (int strip = 0; strip < kTileStrips && is_short; ++strip) {
      const DoublePair wide = ReadDoubles(panel.output_scales + (first + strip) * kWidth);
      const DoublePair back = ToDoubles(narrow[strip] = ToFloats(wide));
      is_short = All((Mask)((back.low == wide.low) & (back.high == wide.high)));
    }
    if (is_short) {
      for_each_sum([&](int v, int strip) JAXOPS_INLINE_LAMBDA {
        Write(products[v] + (first + strip) * kWidth, chains[v][strip] * narrow[strip]);
      });
      continue;
    }
    for_each_sum([&](int v, int strip) JAXOPS_INLINE_LAMBDA {
      const int output = (first + strip) * kWidth;
      double* const total = totals + v * outputs + strip * kWidth;
      DoublePair sum = ToDoubles(chains[v][strip]);
      if (!is_first) sum = sum + ReadDoubles(total);
      if (is_last)
        Write(products[v] + output, ToFloats(sum * ReadDoubles(panel.output_scales + output)));
      else
        WriteDoubles(total, sum);
    });
  }
}

template <int kVectors = kTileVectors>
auto TileKernel(const Packing& packing, int vectors) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return TileKernel<kVectors - 1>(packing, vectors);
  }
  if constexpr (kWidth == 16) {
    if (packing.scales_go_on == ScalesGoOn::kChunks) return &MultiplyTile<true, true, kVectors>;
    if (packing.pairs) return &MultiplyTile<true, false, kVectors>;
  }
  return &MultiplyTile<false, false, kVectors>;
}

// One thread's buffers, and its loops over a range of outputs and vectors.
class Multiplier {
 public:
  Multiplier(const GemvCall& call, const Packing& packing, int most_vectors)
      : call_(call),
        packing_(packing),
        panel_(packing),
        totals_(new double[most_vectors * packing.outputs]) {}

  // Returns false if it gave up on factors that are too small for pairs.
  bool Run(const Matrix& matrix, Range outputs, Range vectors) {
    for (int64_t term = 0; term < call_.Terms(); term += kPanelTerms) {
      panel_.Fill(matrix, outputs, TermsFrom(term), tiny_);
      MultiplyPanel(matrix, outputs, TermsFrom(term), vectors);
      if (packing_.pairs && tiny_.Found()) return false;
    }
    return true;
  }

 private:
  Range TermsFrom(int64_t first) const { return {first, Min(call_.Terms(), first + kPanelTerms)}; }

  void MultiplyPanel(const Matrix& matrix, Range outputs, Range terms, Range vectors) {
    const bool is_last = terms.end == call_.Terms();
    const Range next_terms = TermsFrom(is_last ? 0 : terms.end);
    const Range later_outputs{outputs.end, Min(call_.Outputs(), outputs.end + packing_.outputs)};
    const Pieces next_codes = CodesOfPanel(matrix, is_last ? later_outputs : outputs, next_terms);
    const int64_t strips = CeilDiv(outputs.Size(), kWidth),
                  tiles = CeilDiv(vectors.Size(), kTileVectors);
    const int64_t chunks =
        CeilDiv(strips, kTileStrips) * CeilDiv(terms.Size(), packing_.chunk_terms);
    Tile tile{.x = x_,
              .products = products_,
              .is_first = terms.begin == 0,
              .is_last = is_last,
              .depth = packing_.Depth(terms.Size()),
              .strips = strips,
              .next_weights = {next_codes, tiles * chunks}};
    for (int64_t left = tiles, first = vectors.begin, count; left > 0; --left, first += count) {
      // Tiles are about equal, because one of few vectors waits for its own sums.
      count = CeilDiv(vectors.end - first, left);
      CopyVectors(matrix, PiecesOfVectors(matrix, first, terms), count, terms);
      const Pieces next = left > 1 ? PiecesOfVectors(matrix, first + count, terms)
                                   : PiecesOfVectors(matrix, vectors.begin, next_terms);
      tile.next_vectors = {next, chunks};
      tile.totals = &totals_[(first - vectors.begin) * packing_.outputs];
      TileKernel(packing_, count)(packing_, panel_, tile);
      if (is_last)
        matrix.StoreResults({first, first + count}, outputs, products_[0], kMostPanelOutputs);
    }
  }

  // For a full tile of vectors, from the `first` on.
  Pieces PiecesOfVectors(const Matrix& matrix, int64_t first, Range terms) const {
    const int64_t size = SizeOf(call_.x.format), stride = call_.Terms() * size;
    return {reinterpret_cast<const char*>(matrix.x) + first * stride + terms.begin * size,
            terms.Size() * size, stride, kTileVectors};
  }

  void CopyVectors(const Matrix& matrix, Pieces pieces, int vectors, Range terms) {
    const int64_t count = terms.Size();
    for (int v = 0; v < vectors && packing_.pairs; ++v) {
      const char* const from = pieces.first + v * pieces.stride;
      TinyFactors tiny = tiny_;
      const auto copy = [&](int64_t at, Words pairs) {
        tiny.Look(pairs), Write(x_[v] + at / 2, pairs);
      };
      int64_t at = 0;
      for (; at + 2 * kWidth <= count; at += 2 * kWidth) copy(at, Read<Words>(from + 2 * at));
      if (at < count) copy(at, ReadFirst(from + 2 * at, 2 * (count - at)));
      tiny_ = tiny;
    }
    if (packing_.pairs) return;
    WithSharedFormat({&call_.x}, [&](auto tag) {
      for (int v = 0; v < vectors; ++v) {
        const RowView<tag.value> row{const_cast<char*>(pieces.first) + v * pieces.stride,
                                     call_.x.format};
        ForEachVector(0, count, [=, to = x_[v]](int64_t at, auto lanes) {
          Write(to + at, row.Load(at, lanes));
        });
      }
    });
    for (int v = 0; v < vectors && HasTensorScaleForEachTerm(call_); ++v) {
      for (int64_t at = 0; at < count; ++at) x_[v][at] *= matrix.TensorScale(terms.begin + at);
    }
  }

  const GemvCall& call_;
  const Packing& packing_;
  WeightPanel panel_;
  std::unique_ptr<double[]> totals_;
  TinyFactors tiny_;
  alignas(64) PanelVector x_[kTileVectors];
  alignas(64) Products products_[kTileVectors];
};

// Each sum has the same order in any task, so the tasks may depend on the number of threads.
bool Multiply(const Workers& workers, const GemvCall& call, const Packing& packing) {
  const int64_t vectors = call.Vectors(), wanted_tasks = 2 * workers.Threads();
  // Each task copies its vectors. So where there are enough of them, a lone panel is not cut.
  const bool splits_only_vectors = call.Outputs() <= packing.outputs &&
                                   call.Matrices() * (vectors / kFewestTaskVectors) >= wanted_tasks;
  const int64_t tile_outputs = splits_only_vectors ? packing.outputs : kTileStrips * kWidth;
  const int64_t tiles = CeilDiv(call.Outputs(), tile_outputs);
  const int64_t to_fill_threads = CeilDiv(wanted_tasks, call.Matrices() * tiles);
  const int64_t fewest_groups = std::max(CeilDiv(vectors, kMostTaskVectors),
                                         Min(to_fill_threads, vectors / kFewestTaskVectors));
  const int64_t groups = splits_only_vectors && call.Matrices() == 1
                             ? RoundUp(fewest_groups, workers.Threads())
                             : fewest_groups;
  const PaddedRows padded(call, 2 * kWidth);
  std::atomic<bool> gave_up = false;
  const auto run_tasks = [&](Multiplier& multiplier, int64_t task, int64_t end) {
    while (task < end && !gave_up) {
      const int64_t tile = task % tiles, group = task / tiles % groups;
      const int64_t count = std::min({end - task, tiles - tile, packing.outputs / tile_outputs});
      const Range outputs{tile * tile_outputs, Min(call.Outputs(), (tile + count) * tile_outputs)};
      const Matrix matrix(call, padded, task / tiles / groups, false);
      if (!multiplier.Run(matrix, outputs,
                          {group * vectors / groups, (group + 1) * vectors / groups}))
        gave_up = true;
      task += count;
    }
  };
  workers.RunRangesWithState(call.Matrices() * groups * tiles, MatrixBytes(call), [&] {
    return [&, own = Multiplier(call, packing, CeilDiv(vectors, groups))](
               int64_t task, int64_t end) mutable { run_tasks(own, task, end); };
  });
  return !gave_up;
}

}  // namespace

void Gemm(const Workers& workers, const GemvCall& call) {
  if (MultipliesPairs(call) && Multiply(workers, call, Packing(call, true))) return;
  Multiply(workers, call, Packing(call, false));
}

}  // namespace jaxops

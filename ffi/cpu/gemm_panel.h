// Decodes a part of a matrix, of any format and in either order, into a panel for `Gemm`.
#pragma once

#include "cpu/gemv.h"
#include "cpu/pairs.h"

namespace jaxops {

// Float32 chains of 32 products and then of 16 such sums, under a float64 sum, meet the bound.
// So do chains of 16 and then of 32.
inline constexpr int kChunkTerms = 32, kShortChunkTerms = 16;
inline constexpr int kPanelTerms = 512;
// In a transposed four-bit matrix, the fewest are a cache line of each row. With few terms a panel
// takes more, so that the results are written in longer runs.
inline constexpr int kFewestPanelOutputs = 128, kMostPanelOutputs = kPanelTerms;
// The strips that the kernel takes at once.
inline constexpr int kTileStrips = 2;

// Whether `Gemm` can multiply pairs of bfloat16, which is twice as fast as float32.
bool MultipliesPairs(const GemvCall& call);

// What the block scales multiply: the finished sums, each chunk's sums, or the weights.
enum class ScalesGoOn { kTotals, kChunks, kWeights };

// How a call's weights go into panels. A panel has a strip for each `kWidth` outputs, and a strip
// has a SIMD vector for each term, or for each pair of terms.
struct Packing {
  Packing(const GemvCall& call, bool pairs);

  // The SIMD vectors that hold so many terms of a strip.
  int64_t Depth(int64_t terms) const { return pairs ? CeilDiv(terms, 2) : terms; }

  // Whether the panels hold pairs of bfloat16, and not float32.
  bool pairs;
  ScalesGoOn scales_go_on;
  int chunk_terms;
  // The most that a panel takes, which are whole tiles.
  int64_t outputs;
  // The SIMD vectors from one strip to the next.
  int64_t strip_stride;
  // What the finished sums must be multiplied by, besides scales.
  double sum_scale;
  std::vector<LaneBlocks> map;
  // Gives the values of up to `kWidth` rows.
  void (*decode_rows)(const Packing&, const Matrix&, ScaleCursor&, Range rows, Range columns,
                      Floats* to);
};

// `count` runs of `bytes` each, which lie `stride` bytes apart.
struct Pieces {
  const char* first;
  int64_t bytes, stride, count;
};

Pieces CodesOfPanel(const Matrix& matrix, Range outputs, Range terms);

// The weights of some outputs for up to `kPanelTerms` terms, less their zero points.
class WeightPanel {
 public:
  explicit WeightPanel(const Packing& packing);

  void Fill(const Matrix& matrix, Range outputs, Range terms, TinyFactors& tiny);

  const Floats* Strip(int strip) const { return weights_.get() + strip * packing_.strip_stride; }

  // `scales[chunk][strip]`, if they go on the chunks.
  Floats scales[kPanelTerms / kShortChunkTerms][kMostPanelOutputs / kWidth];
  // What the finished sums must be multiplied by. The first panel of a sum sets them.
  alignas(64) double output_scales[kMostPanelOutputs];

 private:
  void FillScales(const Matrix& matrix, Range outputs, Range terms);
  void FillOutputScales(const Matrix& matrix, Range outputs);

  const Packing& packing_;
  std::unique_ptr<Floats[]> weights_;
};

}  // namespace jaxops

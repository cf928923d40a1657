#include "cpu/gemm_panel.h"

namespace jaxops {
namespace {

// One more than a row needs, so that the rows fall into different sets of the cache.
constexpr int kRowStride = kPanelTerms / kWidth + 1;

// Whether each run of so many terms has one scale for an output.
bool SharesScales(const GemvCall& call, int64_t terms) {
  return (call.transpose ? call.scales.block_rows : call.scales.block_columns) % terms == 0;
}

// Whether bfloat16 holds each weight times its scale, as it does those of MXFP4 and NVFP4.
bool ScalesExactly(const GemvCall& call) {
  const Format format = call.scales.grid.format;
  return format == Format::kE8M0 || (format == Format::kE4M3FN && call.a.format == Format::kE2M1);
}

ScalesGoOn PlaceScales(const GemvCall& call, bool pairs) {
  if (!call.scales.grid || SharesScales(call, call.Terms())) return ScalesGoOn::kTotals;
  return pairs && !ScalesExactly(call) ? ScalesGoOn::kChunks : ScalesGoOn::kWeights;
}

int64_t PanelOutputs(const GemvCall& call) {
  const int64_t wanted = std::clamp<int64_t>(kPanelTerms / call.Terms() * kFewestPanelOutputs,
                                             kFewestPanelOutputs, kMostPanelOutputs);
  return RoundUp(Min(call.Outputs(), wanted), kTileStrips * kWidth);
}

// The rows and the columns that hold these outputs and terms.
std::pair<Range, Range> AsStored(const GemvCall& call, Range outputs, Range terms) {
  return call.transpose ? std::pair(terms, outputs) : std::pair(outputs, terms);
}

// It decodes whole steps, and so may give some numbers past the end of a row.
template <typename Decode>
void DecodeRows(const Packing& packing, const Matrix& matrix, ScaleCursor& cursor, Range rows,
                Range columns, Floats* to) {
  const GemvCall& call = matrix.call;
  const Decode decoder = MakeDecoder<Decode>(call.a.format);
  const int64_t first_block = columns.begin / call.scales.block_columns, width = columns.Size();
  const LaneBlocks* const map =
      packing.map.data() + Min(packing.map.size(), columns.begin / kWidth);
  const auto decode = [&](bool subtracts, bool scales) JAXOPS_INLINE_LAMBDA {
    for (int64_t row = rows.begin; row < rows.end; ++row, to += kRowStride) {
      const char* const codes = matrix.Row(row) + Decode::Bytes(columns.begin);
      const RowScales own = subtracts || scales ? cursor.At(row) : RowScales();
      for (int64_t at = 0; at * kWidth < width; at += Decode::kParts) {
        auto values = decoder.Load(codes + Decode::Bytes(at * kWidth));
#pragma GCC unroll 2
        for (int part = 0; part < Decode::kParts; ++part) {
          if (subtracts) values[part] -= map[at + part].Of(own.zero_points, first_block);
          if (scales) values[part] *= map[at + part].Of(own.scales, first_block);
          to[at + part] = values[part];
        }
      }
    }
  };
  const bool scales = packing.scales_go_on == ScalesGoOn::kWeights;
  if (call.zero_points.grid || scales) return decode(!!call.zero_points.grid, scales);
  decode(false, false);
}

// Calls `use(decoder)` with one that gives the elements in order.
void WithDecoderInOrder(Format format, auto use) {
  if (IsFloat(format))
    return WithFloatFormat(format, [&](auto tag) { use(PlainDecoder<tag.value>()); });
  if (format == Format::kS8) return use(PlainDecoder<Format::kS8>());
  if (format == Format::kU8) return use(PlainDecoder<Format::kU8>());
  if (format == Format::kE2M1) return use(InOrder<Fp4Decoder>(format));
  use(InOrder<Int4Decoder>(format));
}

// Turns `kWidth` decoded rows, which are outputs, into one strip.
template <bool kPairs>
void TransposeRows(const Floats* rows, int64_t depth, Floats* strip, TinyFactors& tiny) {
  TinyFactors own = tiny;
  for (int64_t at = 0; at < depth; at += kWidth, rows += kPairs ? 2 : 1) {
    Floats square[kWidth];
#pragma GCC unroll 16
    for (int r = 0; r < kWidth; ++r) {
      const Floats* const from = rows + r * kRowStride;
      square[r] = kPairs ? (Floats)PairNeighbours(from[0], from[1]) : from[0];
      if (kPairs) own.Look((Words)square[r]);
    }
    Transpose(square);
#pragma GCC unroll 16
    for (int term = 0; term < kWidth; ++term) strip[at + term] = square[term];
  }
  tiny = own;
}

// Copies one SIMD vector of `kWidth` decoded rows, which are terms, to a strip.
template <bool kPairs>
void CopyRows(const Floats* rows, Floats* strip, TinyFactors& tiny) {
  TinyFactors own = tiny;
#pragma GCC unroll 16
  for (int r = 0; r < kWidth; r += kPairs ? 2 : 1) {
    Words words = (Words)rows[r * kRowStride];
    if (kPairs) own.Look(words = words >> 16 | (Words)rows[(r + 1) * kRowStride]);
    *strip++ = (Floats)words;
  }
  tiny = own;
}

}  // namespace

bool MultipliesPairs(const GemvCall& call) {
  // Bfloat16 holds the values of every narrow format, also less their zero points.
  const bool is_exact = RecordOf(call.a.format).bits <= 8 || call.a.format == Format::kBF16;
  const bool has_scales_that_fit =
      PlaceScales(call, true) != ScalesGoOn::kChunks || SharesScales(call, kShortChunkTerms);
  return HasFastPairs() && is_exact && call.x.format == Format::kBF16 && has_scales_that_fit &&
         !HasTensorScaleForEachTerm(call);
}

Packing::Packing(const GemvCall& call, bool pairs)
    : pairs(pairs),
      scales_go_on(PlaceScales(call, pairs)),
      chunk_terms(scales_go_on == ScalesGoOn::kChunks && !SharesScales(call, kChunkTerms)
                      ? kShortChunkTerms
                      : kChunkTerms),
      outputs(PanelOutputs(call)),
      strip_stride(RoundUp(Depth(Min(call.Terms(), kPanelTerms)), kWidth) + 1) {
  WithDecoderInOrder(call.a.format, [&]<typename Decode>(const Decode&) {
    decode_rows = DecodeRows<Decode>;
    sum_scale = Decode::kSumScale / (scales_go_on == ScalesGoOn::kWeights ? kWeightScaleBoost : 1);
    if (call.scales.grid) map = MapLanes(call, 1, Decode::kStep);
  });
}

Pieces CodesOfPanel(const Matrix& matrix, Range outputs, Range terms) {
  const auto [rows, columns] = AsStored(matrix.call, outputs, terms);
  const int bits = RecordOf(matrix.call.a.format).bits;
  Pieces pieces{matrix.a + rows.begin * matrix.row_bytes + columns.begin * bits / 8,
                columns.Size() * bits / 8, matrix.row_bytes, rows.Size()};
  // Whole rows are one stream, which the hardware prefetches.
  if (pieces.bytes == pieces.stride) pieces.count = 0;
  return pieces;
}

WeightPanel::WeightPanel(const Packing& packing)
    : packing_(packing), weights_(new Floats[packing.outputs / kWidth * packing.strip_stride]) {}

void WeightPanel::Fill(const Matrix& matrix, Range outputs, Range terms, TinyFactors& tiny) {
  const GemvCall& call = matrix.call;
  if (terms.begin == 0) FillOutputScales(matrix, outputs);
  if (packing_.scales_go_on == ScalesGoOn::kChunks) FillScales(matrix, outputs, terms);
  const bool pairs = packing_.pairs;
  const auto [rows, columns] = AsStored(call, outputs, terms);
  const int64_t strips = CeilDiv(outputs.Size(), kWidth), stride = packing_.strip_stride;
  ScaleCursor cursor;
  if (call.scales.grid) cursor.Start(call, matrix.entry, rows, columns, kWeightScaleBoost);
  Floats decoded[kWidth * kRowStride];
  for (int64_t done = 0; done < rows.Size(); done += kWidth) {
    const Range group{rows.begin + done, Min(rows.end, rows.begin + done + kWidth)};
    packing_.decode_rows(packing_, matrix, cursor, group, columns, decoded);
    for (int r = group.Size(); r < kWidth; ++r)
      std::fill_n(decoded + r * kRowStride, 2 * CeilDiv(columns.Size(), 2 * kWidth), Floats());
    if (call.transpose) {
      Floats* const to = weights_.get() + packing_.Depth(done);
      for (int strip = 0; strip < strips; ++strip)
        (pairs ? CopyRows<true> : CopyRows<false>)(decoded + strip, to + strip * stride, tiny);
    } else {
      // The last of an odd number of terms pairs with zero.
      for (int r = 0; r < kWidth && pairs && terms.Size() % 2; ++r)
        reinterpret_cast<float*>(decoded + r * kRowStride)[terms.Size()] = 0;
      Floats* const to = weights_.get() + done / kWidth * stride;
      (pairs ? TransposeRows<true> : TransposeRows<false>)(decoded, packing_.Depth(terms.Size()),
                                                           to, tiny);
    }
  }
  // The sums of a spare strip are dropped, but subnormals in it could be slow.
  std::fill(weights_.get() + strips * stride,
            weights_.get() + RoundUp(strips, kTileStrips) * stride, Floats());
}

void WeightPanel::FillScales(const Matrix& matrix, Range outputs, Range terms) {
  const GemvCall& call = matrix.call;
  const auto [rows, columns] = AsStored(call, outputs, terms);
  const int64_t first_block = columns.begin / call.scales.block_columns;
  const LaneBlocks* const map = &packing_.map[columns.begin / kWidth];
  const int chunk_terms = packing_.chunk_terms, chunks = CeilDiv(terms.Size(), chunk_terms);
  ScaleCursor cursor;
  cursor.Start(call, matrix.entry, rows, columns);
  for (int chunk = 0; chunk < chunks; ++chunk)
    std::fill_n(scales[chunk], packing_.outputs / kWidth, Floats());
  if (call.transpose) {
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const float* const own = cursor.At(rows.begin + chunk * chunk_terms).scales;
      for (int strip = 0; strip * kWidth < columns.Size(); ++strip)
        scales[chunk][strip] = map[strip].Of(own, first_block);
    }
    return;
  }
  int blocks[std::extent_v<decltype(scales)>];
  for (int chunk = 0; chunk < chunks; ++chunk)
    blocks[chunk] = map[chunk * chunk_terms / kWidth].first - first_block;
  for (int64_t row = 0; row < rows.Size(); ++row) {
    const float* const own = cursor.At(rows.begin + row).scales;
    for (int chunk = 0; chunk < chunks; ++chunk)
      reinterpret_cast<float*>(scales[chunk])[row] = own[blocks[chunk]];
  }
}

void WeightPanel::FillOutputScales(const Matrix& matrix, Range outputs) {
  const GemvCall& call = matrix.call;
  const bool varies = ScalesEachRow(call.tensor_scales);
  std::fill_n(output_scales, packing_.outputs,
              packing_.sum_scale * (varies ? 1 : matrix.TensorScale(0)));
  for (int at = 0; at < outputs.Size() && varies && !call.transpose; ++at)
    output_scales[at] *= matrix.TensorScale(outputs.begin + at);
  if (!call.scales.grid || packing_.scales_go_on != ScalesGoOn::kTotals) return;
  FillScales(matrix, outputs, {0, 1});
  std::transform(output_scales, output_scales + outputs.Size(), reinterpret_cast<float*>(scales[0]),
                 output_scales, std::multiplies<>());
}

}  // namespace jaxops

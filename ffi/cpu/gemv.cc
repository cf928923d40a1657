// What comes before and after gemv's products: the vectors, the choice of a kernel, the results.
#include "cpu/gemv.h"

#include <vector>

namespace jaxops {
namespace {

bool IsMatrixProduct(const GemvCall& call) {
  const int vectors = call.Vectors();
  if (vectors > kMaxVectors) return true;
  // Adding rows has a fixed cost for each of them and for each call, times the vectors.
  if (call.transpose)
    return vectors >= 4 && (call.Outputs() <= 2 * kWidth || call.Terms() <= 2 * vectors);
  // A dot product ends in a sum across lanes. On short rows, transposing costs less.
  return call.Terms() <= 8 * (vectors + 1) && call.Outputs() >= 4 * kWidth;
}

bool CanShift(const GemvCall& call) {
  const Array& grid = call.scales.grid;
  // With several vectors, scales by lane would go on the decoded values, which are too small.
  const int unit = call.Vectors() == 1 ? ShiftingDecoder::kParts : ShiftingDecoder::kStep;
  const bool is_scaled = grid && !HasTallBlocks(call);
  const bool splits_units = is_scaled && grid.Size(-1) > 1 && call.scales.block_columns % unit;
  const bool is_worth_a_copy = Min(call.Outputs(), call.Terms()) >= ShiftingDecoder::kStep;
  return call.a.format == Format::kE4M3FN && ShiftingPays() && is_worth_a_copy && !splits_units;
}

// Fails if a vector overflowed, or if a NaN may have spoiled the sums beside its own.
bool MultiplyShifted(const Workers& workers, GemvCall call) {
  const float* const x = static_cast<const float*>(call.x.data);
  std::vector<float> scaled_x(call.x.Count(call.x.rank));
  std::transform(x, x + scaled_x.size(), scaled_x.begin(),
                 [](float f) { return f * kShiftingFactor; });
  call.x.data = scaled_x.data();
  return (call.transpose ? GemvDownColumns : GemvAlongRows)(workers, call, true);
}

bool CanPair(const GemvCall& call) {
  const bool has_scales_by_word = call.scales.grid && call.scales.block_columns % 8 == 0;
  return IsPacked(call.a.format) && !call.transpose && call.x.format == Format::kBF16 &&
         has_scales_by_word && !HasTallBlocks(call) && HasFastPairs();
}

// Fails if an element of a vector is tiny, if the decoder failed, or if a sum is not finite.
bool MultiplyPairs(const Workers& workers, GemvCall call) {
  const int64_t count = call.x.Count(call.x.rank) / 2;
  const FloatRowView pairs{call.x.data};
  TinyFactors tiny;
  ForEachVector(0, count, [&](int64_t at, auto lanes) { tiny.Look((Words)pairs.Load(at, lanes)); });
  if (tiny.Found()) return false;
  // Each pair takes the place of two floats.
  const uint32_t* const first = static_cast<const uint32_t*>(call.x.data);
  std::vector<uint64_t> spread(first, first + count);
  call.x.data = spread.data(), call.x.format = Format::kF32;
  return GemvAlongRows(workers, call, true);
}

}  // namespace

PaddedRows::PaddedRows(const GemvCall& call, int step) {
  const int64_t columns = call.a.Size(-1), rows = call.a.Count(call.a.rank - 1);
  const int64_t row_bytes = RowBytes(call);
  const int64_t excess = (RoundUp(columns, step) - columns) * RecordOf(call.a.format).bits / 8;
  const int64_t copied = Min(rows, CeilDiv(excess, row_bytes));
  first_ = static_cast<const char*>(call.a.data) + (rows - copied) * row_bytes;
  copy_.resize(copied * row_bytes + excess);
  std::copy_n(first_, copied * row_bytes, copy_.begin());
}

bool Matrix::StoreResults(Range vectors, Range outputs, float* products, int64_t stride) const {
  Words differences = {};
  WithSharedFormat({&call.result, &call.y}, [&](auto tag) {
    const auto store = [&](void* to, float* own, auto finish) JAXOPS_INLINE_LAMBDA {
      const RowView<tag.value> result{to, call.result.format};
      Words found = {};
      ForEachVector(outputs.begin, outputs.end,
                    [=, &found](int64_t at, auto lanes) JAXOPS_INLINE_LAMBDA {
                      const Floats product = FloatRowView{own}.Load(at - outputs.begin, lanes);
                      result.Store(at, lanes, finish(product, at, lanes));
                      found |= (Words)(product - product);
                    });
      differences |= found;
    };
    float* own = products;
    if (!call.y && !call.alpha) {
      const int64_t row_bytes = call.Outputs() * SizeOf(call.result.format);
      char* to = static_cast<char*>(call.result.data) +
                 (entry * call.Vectors() + vectors.begin) * row_bytes;
      for (int64_t left = vectors.Size(); left > 0; --left, own += stride, to += row_bytes)
        store(to, own, [](Floats product, int64_t, auto) { return product; });
      return;
    }
    for (int64_t vector = vectors.begin; vector < vectors.end; ++vector, own += stride) {
      const Epilogue epilogue = call.EpilogueOf(entry, vector);
      const RowView<tag.value> y{epilogue.y, epilogue.y_format};
      store(epilogue.result, own, [&](Floats product, int64_t at, auto lanes) JAXOPS_INLINE_LAMBDA {
        return epilogue.Apply(product, [&] { return y.Load(at, lanes); });
      });
    }
  });
  const bool is_finite = All((Mask)differences == 0);
  // If a faster decoder fails, the whole call runs again with the general one.
  for (int64_t at = 0; at < vectors.Size() && !is_finite && !is_prepared; ++at)
    RedoOverflows(vectors.begin + at, outputs, products + at * stride);
  return is_finite;
}

void Matrix::RedoOverflows(int vector, Range outputs, const float* products) const {
  const int64_t terms = call.Terms();
  // A NaN in the vector rightly spoils every output, so the slow sums would change nothing.
  const void* const factors = call.x.Row(call.result, entry * call.Vectors() + vector);
  for (int64_t term = 0; term < terms; ++term) {
    if (std::isnan(LoadElement(call.x.format, factors, term))) return;
  }
  const Epilogue epilogue = call.EpilogueOf(entry, vector);
  for (int64_t output = outputs.begin; output < outputs.end; ++output) {
    if (call.MayHaveOverflowed(products[output - outputs.begin]))
      epilogue(output, call.ProductInFloat64(entry, vector, output, 0, terms));
  }
}

void Gemv(const Workers& workers, const GemvCall& given) {
  if (GemvInGroups(workers, given)) return;
  if (IsMatrixProduct(given)) return Gemm(workers, given);
  if (CanPair(given) && MultiplyPairs(workers, given)) return;
  if (GemvInFixedPoint(workers, given)) return;
  const AsFloat32 x(given.x);
  GemvCall call = given;
  call.x = x.array;
  if (CanShift(call) && MultiplyShifted(workers, call)) return;
  (call.transpose ? GemvDownColumns : GemvAlongRows)(workers, call, false);
}

}  // namespace jaxops

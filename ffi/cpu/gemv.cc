// What comes before and after gemv's products: the vectors, the choice of a kernel, the results.
#include "cpu/gemv.h"

#include <vector>

namespace jaxops {
namespace {

bool IsMatrixProduct(const GemvCall& call) {
  // A dot product ends in a sum across lanes. On short rows, transposing costs less.
  const bool has_short_rows =
      !call.transpose && call.Terms() <= 8 * (call.Vectors() + 1) && call.Outputs() >= 4 * kWidth;
  return call.Vectors() > kMaxVectors || has_short_rows;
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

bool Matrix::StoreResults(int vector, Range outputs, float* products) const {
  const Epilogue epilogue = call.EpilogueOf(entry, vector);
  Words differences = {};
  WithSharedFormat({&call.result, &call.y}, [&](auto tag) {
    const RowView<tag.value> y{epilogue.y, epilogue.y_format},
        result{epilogue.result, epilogue.result_format};
    ForEachVector(outputs.begin, outputs.end, [&](int64_t at, auto lanes) {
      const Floats product = FloatRowView{products}.Load(at - outputs.begin, lanes);
      result.Store(at, lanes, epilogue.Apply(product, [&] { return y.Load(at, lanes); }));
      differences |= (Words)(product - product);
    });
  });
  const bool is_finite = All((Mask)differences == 0);
  // If a faster decoder fails, the whole call runs again with the general one.
  if (!is_finite && !is_prepared) RedoOverflows(vector, outputs, products);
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

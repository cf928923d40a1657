#include "common/checks.h"

#include <algorithm>
#include <initializer_list>
#include <stdexcept>

namespace jaxops {

void Require(bool holds, std::string_view name, std::string_view demand) {
  if (!holds) throw std::invalid_argument(std::string(name) + " must " + std::string(demand));
}

namespace {

Format FormatOf(ffi::DataType type) {
  switch (type) {
    case ffi::DataType::F32: return Format::kF32;
    case ffi::DataType::BF16: return Format::kBF16;
    case ffi::DataType::F16: return Format::kF16;
    case ffi::DataType::F8E4M3FN: return Format::kE4M3FN;
    case ffi::DataType::F8E5M2: return Format::kE5M2;
    case ffi::DataType::F8E4M3FNUZ: return Format::kE4M3FNUZ;
    case ffi::DataType::F8E5M2FNUZ: return Format::kE5M2FNUZ;
    case ffi::DataType::S8: return Format::kS8;
    case ffi::DataType::U8: return Format::kU8;
    case ffi::DataType::U32: return Format::kU32;
    case ffi::DataType::S32: return Format::kS32;
    case ffi::DataType::PRED: return Format::kBool;
    default: return Format::kOther;
  }
}

// One buffer under inspection. The demands hold trivially for an absent one.
class Checked {
 public:
  Checked(std::string_view name, In buffer)
      : name_(name), is_complex_(buffer.element_type() == ffi::DataType::C64) {
    const auto sizes = buffer.dimensions();
    Require(sizes.size() <= kMaxRank, name, "have at most 10 axes");
    if (buffer.element_count() == 0) return;
    array_.data = buffer.untyped_data();
    array_.format = FormatOf(buffer.element_type());
    array_.rank = sizes.size();
    std::copy(sizes.begin(), sizes.end(), array_.sizes);
  }

  operator Array() const { return array_; }

  Checked& Present(int min_rank = 0) {
    Require(array_ && array_.rank >= min_rank, name_, "have elements, and all of its axes");
    return *this;
  }

  Checked& Float() { return That(IsFloat(array_.format), "hold floats of at most 32 bits"); }

  Checked& OneOf(std::initializer_list<Format> formats) {
    return That(std::count(formats.begin(), formats.end(), array_.format), "have another dtype");
  }

  // Floats, or bytes that hold the named fp8 dtype.
  Checked& FloatOrCodes(std::string_view code_type) {
    if (code_type.empty()) return Float();
    Require(IsFp8(FormatNamed(code_type)), "code_type", "name an fp8 dtype");
    return Weights(code_type);
  }

  // Floats, or codes of the named format. From here on the sizes count elements, not words.
  Checked& Weights(std::string_view code_type) {
    if (code_type.empty()) return Float();
    const FormatRecord& record = RecordOf(FormatNamed(code_type));
    Require(record.storage != Format::kOther, "code_type", "name a format of weights");
    OneOf({record.storage});
    array_.format = record.format;
    if (array_.rank > 0)
      array_.sizes[array_.rank - 1] *= RecordOf(record.storage).bits / record.bits;
    return *this;
  }

  // Takes complex64 for pairs of float32 along the last axis.
  Checked& ComplexAsFloats() {
    if (is_complex_ && array_.rank > 0)
      array_.format = Format::kF32, array_.sizes[array_.rank - 1] *= 2;
    return *this;
  }

  // If the buffer holds bytes, they are codes of this format.
  Checked& BytesAre(Format format) {
    if (array_.format == Format::kU8) array_.format = format;
    return *this;
  }

  Checked& Float32OrE8M0() { return BytesAre(Format::kE8M0).OneOf({Format::kF32, Format::kE8M0}); }

  // The shape is the first `axes` sizes of `whole`, any of which may be 1, and then `last`.
  Checked& Broadcasts(const Array& whole, int axes, std::initializer_list<int64_t> last) {
    That(array_.rank == axes + static_cast<int>(last.size()), "have another rank");
    for (int axis = 0; axis < axes; ++axis) {
      That(array_.sizes[axis] == 1 || array_.sizes[axis] == whole.sizes[axis],
           "broadcast to the result");
    }
    return That(std::equal(last.begin(), last.end(), array_.sizes + axes), "have other last sizes");
  }

  Checked& RowsOf(const Array& whole, int64_t length) {
    return Broadcasts(whole, whole.rank - 1, {length});
  }

  Checked& EveryRowOf(const Array& whole, int64_t length) {
    RowsOf(whole, length);
    return That(array_.Count(whole.rank - 1) == whole.Count(whole.rank - 1), "have all rows");
  }

  int64_t Size(int axis) const { return array_.rank + axis >= 0 ? array_.Size(axis) : 0; }

 private:
  Checked& That(bool holds, std::string_view demand) {
    Require(holds || !array_, name_, demand);
    return *this;
  }

  std::string_view name_;
  bool is_complex_;
  Array array_;
};

// The grid's axes are the batch axes of `whole`, those of the stack if any, and the blocks.
BlockScales CheckGrid(Checked grid, const Array& whole, int batch_rank, const Array& matrices,
                      int64_t block_rows, int64_t block_columns) {
  const int64_t rows = matrices.Size(-2), columns = matrices.Size(-1);
  Require(0 < block_rows && block_rows <= rows && 0 < block_columns && block_columns <= columns,
          "a block", "lie within the matrix");
  const int64_t down = CeilDiv(rows, block_rows), across = CeilDiv(columns, block_columns);
  if (matrices.rank == batch_rank + 2) {
    grid.Broadcasts(whole, batch_rank, {down, across});
  } else {
    grid.Broadcasts(whole, batch_rank, {grid.Size(-3) == 1 ? 1 : matrices.Size(-3), down, across});
  }
  return {grid, block_rows, block_columns};
}

int64_t CheckStride(int64_t stride, const Array& whole) {
  Require(stride > 0 && whole.Size(-1) % stride == 0, "stride", "divide the last axis");
  return stride;
}

template <int kMostVectors>
GemvCall CheckGemvUpTo(In a, In x, In y, In alpha, In beta, In scale, In index, In zero_point,
                       In tensor_scale, Out result, Out partials, bool transpose,
                       std::string_view scale_type, std::string_view code_type, int64_t block_rows,
                       int64_t block_columns) {
  GemvCall call;
  call.transpose = transpose;
  const Array& whole = call.result = Checked("the result", *result).Present(2).Float();
  Require(whole.Size(-2) <= kMostVectors, "the result", "have fewer vectors");
  const int batch_rank = call.BatchRank();
  const int64_t outputs = call.Outputs();

  Checked vectors("x", x), stack("a", a);
  const int64_t terms = vectors.Present(2).Size(-1);
  call.x = vectors.Float().Broadcasts(whole, batch_rank, {call.Vectors(), terms});
  call.a = stack.Present(3).ComplexAsFloats().Weights(code_type).Broadcasts(
      whole, batch_rank,
      {stack.Size(-3), transpose ? terms : outputs, transpose ? outputs : terms});
  call.y = Checked("y", y).Float().RowsOf(whole, outputs);
  call.alpha = Checked("alpha", alpha).Float().RowsOf(whole, 1);
  call.beta = Checked("beta", beta).Float().RowsOf(whole, 1);
  call.index = Checked("index", index).OneOf({Format::kS32}).Broadcasts(whole, batch_rank, {1, 1});

  Checked scales("scale", scale), zero_points("zero_point", zero_point),
      tensor_scales("tensor_scale", tensor_scale);
  scales.BytesAre(FormatNamed(scale_type))
      .OneOf({Format::kF32, Format::kBF16, Format::kF16, Format::kE8M0, Format::kE4M3FN});
  Require(scale.element_type() != ffi::DataType::U8 || RecordOf(FormatNamed(scale_type)).bits == 8,
          "scale_type", "name a format of one byte");
  call.scales = CheckGrid(scales, whole, batch_rank, call.a, block_rows, block_columns);
  const Format zero_format = RecordOf(call.a.format).zero_point;
  call.zero_points = CheckGrid(zero_points.OneOf({zero_format}), whole, batch_rank, call.a,
                               block_rows, block_columns);
  Require(!call.zero_points.grid || (zero_format != Format::kOther && call.scales.grid),
          "zero_point", "come with integer weights and a scale");
  call.tensor_scales = CheckGrid(tensor_scales.OneOf({Format::kF32}), whole, batch_rank, call.a,
                                 tensor_scales.Size(-2) > 1 ? 1 : call.a.Size(-2), call.a.Size(-1));
  Require(RecordOf(call.a.format).bits <= 8 || !(call.scales.grid || call.tensor_scales.grid),
          "scales", "come with quantised weights");

  const Array& sums = call.partials = Checked("the partial sums", *partials).OneOf({Format::kF32});
  Require(!sums || (sums.rank == whole.rank + 1 &&
                    std::equal(whole.sizes, whole.sizes + whole.rank, sums.sizes + 1)),
          "the partial sums", "be a stack of results");
  return call;
}

}  // namespace

GemvCheck* const CheckGemv = CheckGemvUpTo<kMaxVectors>;
GemvCheck* const CheckGemm = CheckGemvUpTo<kMaxGemmVectors>;

NormCall CheckNorm(In x, In residual, In weight, In bias, Out y, Out scales, Out sum,
                   bool normalise, float eps, float weight_offset, int64_t stride,
                   std::string_view code_type) {
  NormCall call;
  call.normalise = normalise, call.eps = eps, call.weight_offset = weight_offset;
  const Array& whole = call.y = Checked("y", *y).Present(1).FloatOrCodes(code_type);
  const int64_t length = whole.Size(-1);
  call.stride = CheckStride(stride, whole);
  Require(stride == 1 || (normalise && code_type.empty()), "stride", "be 1 to quantise");
  call.x = Checked("x", x).Present().Float().RowsOf(whole, length);
  call.residual = Checked("residual", residual).Float().RowsOf(whole, length);
  call.weight = Checked("weight", weight).Float().RowsOf(whole, call.Length());
  call.bias = Checked("bias", bias).Float().RowsOf(whole, call.Length());
  call.sum = Checked("the sum", *sum).Float().EveryRowOf(whole, length);
  Require(!call.sum == !call.residual, "the sum", "be there exactly if a residual is");
  Checked groups("the scales", *scales);
  call.scales = groups.Float32OrE8M0().EveryRowOf(whole, groups.Size(-1));
  Require(call.scales ? !code_type.empty() && length % groups.Size(-1) == 0 : code_type.empty(),
          "the scales", "come with a code_type, and divide the row");
  return call;
}

NormBackwardCall CheckNormBackward(In x, In weight, In dy, In dsum, Out dx, Out other_dx,
                                   Out dweight, Out dbias, float eps, float weight_offset,
                                   int64_t stride) {
  NormBackwardCall call;
  call.eps = eps, call.weight_offset = weight_offset;
  const Array& whole = call.dy = Checked("dy", dy).Present(1).Float();
  const int64_t length = whole.Size(-1);
  call.stride = CheckStride(stride, whole);
  call.x = Checked("x", x).Present().Float().RowsOf(whole, length);
  call.weight = Checked("weight", weight).Float().RowsOf(whole, call.Length());
  call.dsum = Checked("dsum", dsum).Float().RowsOf(whole, length);
  call.dx[0] = Checked("dx", *dx).Float().EveryRowOf(whole, length);
  call.dx[1] = Checked("the other dx", *other_dx).Float().EveryRowOf(whole, length);
  call.dweight = Checked("dweight", *dweight).Float().RowsOf(whole, call.Length());
  Checked bias_gradient("dbias", *dbias);
  call.dbias = bias_gradient.Float().RowsOf(whole, call.Length());
  if (call.dweight) bias_gradient.EveryRowOf(call.dweight, call.Length());
  return call;
}

EncodeCall CheckEncode(In x, In scale, Out codes, std::string_view code_type, int64_t block_rows,
                       int64_t block_columns) {
  EncodeCall call;
  const Array& whole = call.codes = Checked("the codes", *codes).Present(2).FloatOrCodes(code_type);
  Require(IsFp8(whole.format), "the codes", "be fp8");
  call.x = Checked("x", x).Present().Float().Broadcasts(whole, whole.rank - 2,
                                                        {whole.Size(-2), whole.Size(-1)});
  call.scales = CheckGrid(Checked("scale", scale).Float32OrE8M0(), whole, whole.rank - 2, whole,
                          block_rows, block_columns);
  Require(!!call.scales.grid, "scale", "have elements");
  return call;
}

AllcloseCall CheckAllclose(In a, In b, In rtol, In atol, Out verdicts, bool equal_nan) {
  AllcloseCall call;
  call.equal_nan = equal_nan;
  const Array& whole = call.verdicts =
      Checked("the verdicts", *verdicts).Present(1).OneOf({Format::kBool});
  Require(whole.Size(-1) == 1, "the verdicts", "end in an axis of size 1");
  Checked operands[] = {{"a", a}, {"b", b}, {"rtol", rtol}, {"atol", atol}};
  int64_t length = 1;
  for (Checked& each : operands) length = std::max(length, each.Present(1).Float().Size(-1));
  for (Checked& each : operands) each.RowsOf(whole, each.Size(-1) == 1 ? 1 : length);
  call.a = operands[0], call.b = operands[1], call.rtol = operands[2], call.atol = operands[3];
  return call;
}

}  // namespace jaxops

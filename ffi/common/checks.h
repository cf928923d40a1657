// Turns XLA's buffers into calls, and refuses any that would make a kernel leave its buffers.
#pragma once

#include <string>
#include <string_view>

#include "common/calls.h"
#include "xla/ffi/api/ffi.h"

namespace jaxops {

namespace ffi = xla::ffi;
using In = ffi::AnyBuffer;
using Out = ffi::Result<ffi::AnyBuffer>;

// An empty buffer stands for an absent operand. Each throws std::invalid_argument.
using GemvCheck = GemvCall(In a, In x, In y, In alpha, In beta, In scale, In index, In zero_point,
                           In tensor_scale, Out result, Out partials, bool transpose,
                           std::string_view scale_type, std::string_view code_type,
                           int64_t block_rows, int64_t block_columns);
// They take up to `kMaxVectors` and `kMaxGemmVectors` vectors.
extern GemvCheck* const CheckGemv;
extern GemvCheck* const CheckGemm;
NormCall CheckNorm(In x, In residual, In weight, In bias, Out y, Out scales, Out sum,
                   bool normalise, float eps, float weight_offset, int64_t stride,
                   std::string_view code_type);
NormBackwardCall CheckNormBackward(In x, In weight, In dy, In dsum, Out dx, Out other_dx,
                                   Out dweight, Out dbias, float eps, float weight_offset,
                                   int64_t stride);
EncodeCall CheckEncode(In x, In scale, Out codes, std::string_view code_type, int64_t block_rows,
                       int64_t block_columns);
AllcloseCall CheckAllclose(In a, In b, In rtol, In atol, Out verdicts, bool equal_nan);

void Require(bool holds, std::string_view name, std::string_view demand);

}  // namespace jaxops

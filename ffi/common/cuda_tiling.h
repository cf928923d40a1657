// How the CUDA gemv divides its work. Python must allocate the partial sums, so it picks the number
// of splits, and reads these constants through `exports.cc` to do so.
#pragma once

#include <cstdint>

namespace jaxops {

// The most terms that one thread block sums within the error bound.
inline constexpr int64_t kMaxTermsAlongRow = 16384;
inline constexpr int64_t kMaxTermsDownColumn = 512;

// The vectors that one thread block takes, if there are several.
inline constexpr int kBlockVectors = 4;
// The outputs that one thread block takes, if the matrix is transposed.
inline constexpr int kBlockColumns = 256;

}  // namespace jaxops

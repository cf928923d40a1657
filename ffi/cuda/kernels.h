// The CUDA kernels. They allocate nothing, so CUDA graphs can capture them.
#pragma once

#include <cuda_runtime_api.h>

#include "common/calls.h"

namespace jaxops {

// The most terms that one block sums within the error bound.
inline constexpr int64_t kMaxTermsAlongRow = 16384;
inline constexpr int64_t kMaxTermsDownColumn = 512;

void LaunchGemv(cudaStream_t stream, const GemvCall& call);
void LaunchNorm(cudaStream_t stream, const NormCall& call);
void LaunchEncode(cudaStream_t stream, const EncodeCall& call);

}  // namespace jaxops

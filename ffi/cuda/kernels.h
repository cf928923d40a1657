// The CUDA kernels. They allocate nothing, so CUDA graphs can capture them.
#pragma once

#include <cuda_runtime_api.h>

#include "common/calls.h"
#include "common/cuda_tiling.h"

namespace jaxops {

void LaunchGemv(cudaStream_t stream, const GemvCall& call);
void LaunchNorm(cudaStream_t stream, const NormCall& call);
void LaunchEncode(cudaStream_t stream, const EncodeCall& call);

}  // namespace jaxops

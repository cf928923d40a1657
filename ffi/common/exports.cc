// The constants that Python reads from a library, with `ffi_library.constant`.
#include "common/calls.h"
#include "common/cuda_tiling.h"
#include "xla/ffi/api/c_api.h"

#define JAXOPS_EXPORT(name, value) \
  extern "C" __attribute__((visibility("default"))) const int64_t jaxops_##name = value

JAXOPS_EXPORT(ffi_major, XLA_FFI_API_MAJOR);
JAXOPS_EXPORT(ffi_minor, XLA_FFI_API_MINOR);
JAXOPS_EXPORT(max_gemm_vectors, jaxops::kMaxGemmVectors);
JAXOPS_EXPORT(cuda_max_terms_along_row, jaxops::kMaxTermsAlongRow);
JAXOPS_EXPORT(cuda_max_terms_down_column, jaxops::kMaxTermsDownColumn);
JAXOPS_EXPORT(cuda_block_vectors, jaxops::kBlockVectors);
JAXOPS_EXPORT(cuda_block_columns, jaxops::kBlockColumns);

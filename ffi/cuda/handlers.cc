#include "common/handlers.h"

#include "cuda/kernels.h"

namespace jaxops {
namespace {

template <typename Call, void (*kLaunch)(cudaStream_t, const Call&)>
void OnStream(cudaStream_t stream, const Call& call) {
  kLaunch(stream, call);
  if (const cudaError_t error = cudaGetLastError())
    throw std::runtime_error(cudaGetErrorString(error));
}

void Fp8Gemv(cudaStream_t stream, const GemvCall& call) {
  Require(IsFp8(call.a.format), "a", "be fp8 on the GPU");
  Require(!call.tensor_scales.grid, "tensor_scale", "be absent on the GPU");
  const Array& scales = call.scales.grid;
  Require(!scales || scales.format == Format::kF32 || scales.format == Format::kE8M0, "scale",
          "be float32 or e8m0 on the GPU");
  Require(!IsFp8(call.x.format), "x", "be wider than fp8 on the GPU");
  const int64_t splits = call.partials ? call.partials.sizes[0] : 1;
  Require(
      CeilDiv(call.Terms(), splits) <= (call.transpose ? kMaxTermsDownColumn : kMaxTermsAlongRow),
      "the partial sums", "be enough for the terms");
  OnStream<GemvCall, LaunchGemv>(stream, call);
}

void NormOfLastAxes(cudaStream_t stream, const NormCall& call) {
  Require(call.stride == 1, "stride", "be 1 on the GPU");
  OnStream<NormCall, LaunchNorm>(stream, call);
}

using Stream = ffi::PlatformStream<cudaStream_t>;

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxops_gemv, Handle(CheckGemv, Fp8Gemv), BindGemv<Stream>(),
                              {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxops_rms_norm, Handle(CheckNorm, NormOfLastAxes),
                              BindNorm<Stream>(), {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxops_encode,
                              Handle(CheckEncode, OnStream<EncodeCall, LaunchEncode>),
                              BindEncode<Stream>(), {ffi::Traits::kCmdBufferCompatible});

#pragma GCC visibility pop

}  // namespace jaxops

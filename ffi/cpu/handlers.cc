#include "common/handlers.h"

#include "cpu/kernels.h"

namespace jaxops {
namespace {

template <typename Call, void (*kKernel)(const Workers&, const Call&)>
void OnPool(ffi::ThreadPool pool, const Call& call) {
  const KeepSubnormals subnormals;
  const auto schedule = [&](std::function<void()> helper) { pool.Schedule(std::move(helper)); };
  kKernel(Workers(pool.num_threads(), schedule), call);
}

using Pool = ffi::ThreadPool;

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxops_gemv, Handle(CheckGemm, OnPool<GemvCall, Gemv>),
                              BindGemv<Pool>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxops_rms_norm, Handle(CheckNorm, OnPool<NormCall, Norm>),
                              BindNorm<Pool>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxops_rms_norm_backward,
                              Handle(CheckNormBackward, OnPool<NormBackwardCall, NormBackward>),
                              WithNormSettings(Bind<Pool, 4, 4>()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxops_encode, Handle(CheckEncode, OnPool<EncodeCall, EncodeBlocks>),
                              BindEncode<Pool>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxops_allclose,
                              Handle(CheckAllclose, OnPool<AllcloseCall, Allclose>),
                              (Bind<Pool, 4, 1>().Attr<bool>("equal_nan")));

#pragma GCC visibility pop

}  // namespace jaxops

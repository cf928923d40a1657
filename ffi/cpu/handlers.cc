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

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxops_gemv, Handle(CheckGemv, OnPool<GemvCall, Gemv>),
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

extern "C" int jaxops_ffi_version() { return XLA_FFI_API_MAJOR * 1000 + XLA_FFI_API_MINOR; }

// 0 is portable, 1 is AVX2 and 2 is AVX-512.
extern "C" int jaxops_widest_instruction_set() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return has_avx512 ? 2 : 1;
#else
  return 0;
#endif
}

#pragma GCC visibility pop

}  // namespace jaxops

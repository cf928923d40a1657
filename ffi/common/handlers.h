// The handlers' signatures. A platform gives the context that its kernels need, and the kernels.
#pragma once

#include <exception>
#include <stdexcept>

#include "common/checks.h"

namespace jaxops {

// Joins a function that checks the buffers to a kernel, and turns their exceptions into errors.
template <typename Context, typename Call, typename... Arguments>
auto Handle(Call (*check)(Arguments...), void (*kernel)(Context, const Call&)) {
  return [=](Context context, Arguments... arguments) {
    try {
      kernel(context, check(arguments...));
      return ffi::Error::Success();
    } catch (const std::invalid_argument& error) {
      return ffi::Error::InvalidArgument(std::string("jaxops: ") + error.what());
    } catch (const std::exception& error) {
      return ffi::Error::Internal(std::string("jaxops: ") + error.what());
    }
  };
}

template <int kOperands, int kResults, typename Binding>
auto WithBuffers(Binding&& binding) {
  if constexpr (kOperands > 0) {
    return WithBuffers<kOperands - 1, kResults>(std::move(binding).template Arg<In>());
  } else if constexpr (kResults > 1) {
    return WithBuffers<0, kResults - 1>(std::move(binding).template Ret<In>());
  } else {
    return std::move(binding).template Ret<In>();
  }
}

template <typename Context, int kOperands, int kResults>
auto Bind() {
  return WithBuffers<kOperands, kResults>(ffi::Ffi::Bind().Ctx<Context>());
}

template <typename Binding>
auto WithBlocks(Binding&& binding) {
  return std::move(binding)
      .template Attr<std::string_view>("code_type")
      .template Attr<int64_t>("block_rows")
      .template Attr<int64_t>("block_columns");
}

template <typename Binding>
auto WithNormSettings(Binding&& binding) {
  return std::move(binding)
      .template Attr<float>("eps")
      .template Attr<float>("weight_offset")
      .template Attr<int64_t>("stride");
}

template <typename Context>
auto BindGemv() {
  return WithBlocks(Bind<Context, 9, 2>()
                        .template Attr<bool>("transpose")
                        .template Attr<std::string_view>("scale_type"));
}

template <typename Context>
auto BindNorm() {
  return WithNormSettings(Bind<Context, 4, 3>().template Attr<bool>("normalise"))
      .template Attr<std::string_view>("code_type");
}

template <typename Context>
auto BindEncode() {
  return WithBlocks(Bind<Context, 2, 1>());
}

}  // namespace jaxops

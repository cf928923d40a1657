#include "cpu/workers.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <memory>
#include <thread>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace jaxops {
namespace {

#if defined(__x86_64__)
constexpr uint64_t kFlushBits = 0x8040;
uint64_t FloatMode() { return _mm_getcsr(); }
void SetFloatMode(uint64_t mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushBits = 1 << 24 | 1 << 19;
uint64_t FloatMode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void SetFloatMode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
constexpr uint64_t kFlushBits = 0;
uint64_t FloatMode() { return 0; }
void SetFloatMode(uint64_t) {}
#endif

// A helper may start after the caller has returned, so they share the ownership of this.
struct Progress {
  std::atomic<int64_t> claimed = 0, finished = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
};

}  // namespace

KeepSubnormals::KeepSubnormals() : previous_(FloatMode()) { SetFloatMode(previous_ & ~kFlushBits); }
KeepSubnormals::~KeepSubnormals() { SetFloatMode(previous_); }

void Workers::RunOnPool(int64_t count, int64_t helpers,
                        const std::function<void(int64_t, int64_t)>& visit) const {
  const auto progress = std::make_shared<Progress>();
  const auto work = [progress, count, helpers, shared_visit = &visit] {
    const KeepSubnormals subnormals;
    // Long runs of tasks keep the hardware's prefetchers going, and short ones end together.
    for (int64_t first = progress->claimed; first < count;) {
      const int64_t end = first + std::max<int64_t>(1, 3 * (count - first) / (4 * (helpers + 1)));
      if (!progress->claimed.compare_exchange_weak(first, end)) continue;
      try {
        (*shared_visit)(first, end);
      } catch (...) {
        if (!progress->failed.exchange(true)) progress->failure = std::current_exception();
      }
      progress->finished += end - first;
      first = progress->claimed;
    }
  };
  for (int64_t helper = 0; helper < helpers; ++helper) schedule_(work);
  work();
  while (progress->finished < count) std::this_thread::yield();
  if (progress->failure) std::rethrow_exception(progress->failure);
}

}  // namespace jaxops

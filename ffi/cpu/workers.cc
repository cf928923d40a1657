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

constexpr int kSpins = 1 << 14;

// A helper may start after the caller has returned, so they share the ownership of this.
struct Progress {
  std::atomic<int64_t> claimed = 0, finished = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
};

}  // namespace

KeepSubnormals::KeepSubnormals() : previous_(FloatMode()) { SetFloatMode(previous_ & ~kFlushBits); }
KeepSubnormals::~KeepSubnormals() { SetFloatMode(previous_); }

bool Claims::Next() {
  // Long runs of tasks keep the hardware's prefetchers going, and short ones end together.
  for (begin = claimed_; begin < count_;) {
    end = begin + std::max<int64_t>(1, 3 * (count_ - begin) / (4 * threads_));
    if (!claimed_.compare_exchange_weak(begin, end)) continue;
    total += end - begin;
    return true;
  }
  return false;
}

void Workers::RunOnPool(int64_t count, int64_t helpers,
                        const std::function<void(Claims&)>& run) const {
  const auto progress = std::make_shared<Progress>();
  const auto work = [progress, count, helpers, shared_run = &run] {
    const KeepSubnormals subnormals;
    Claims claims(progress->claimed, count, helpers + 1);
    while (claims.Next()) {
      try {
        (*shared_run)(claims);
      } catch (...) {
        if (!progress->failed.exchange(true)) progress->failure = std::current_exception();
      }
    }
    progress->finished += claims.total;
  };
  for (int64_t helper = 0; helper < helpers; ++helper) schedule_(work);
  work();
  // The last range is short, and often ends sooner than a system call would.
  for (int spins = 0; progress->finished < count; spins += spins < kSpins) {
    if (spins == kSpins) std::this_thread::yield();
  }
  if (progress->failure) std::rethrow_exception(progress->failure);
}

}  // namespace jaxops

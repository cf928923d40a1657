// Runs a kernel's tasks on XLA's thread pool.
#pragma once

#include <cstdint>
#include <functional>

namespace jaxops {

// XLA runs handlers and its pool with subnormals flushed to zero. This undoes that for a scope.
class KeepSubnormals {
 public:
  KeepSubnormals();
  ~KeepSubnormals();

 private:
  uint64_t previous_;
};

class Workers {
 public:
  using Schedule = std::function<void(std::function<void()>)>;

  // Runs everything on the calling thread.
  Workers() = default;
  Workers(int64_t threads, Schedule schedule) : threads_(threads), schedule_(std::move(schedule)) {}

  int64_t Threads() const { return threads_; }

  // Calls `visit(begin, end)` on ranges that cover `count` tasks, which touch about `bytes` in all.
  // The cuts depend on the threads. The caller works too and waits only for ranges under way, so a
  // busy pool cannot deadlock it.
  template <typename Visit>
  void RunRanges(int64_t count, int64_t bytes, const Visit& visit) const {
    if (Helpers(count, bytes) > 0) return RunOnPool(count, Helpers(count, bytes), std::cref(visit));
    visit(0, count);
  }

  // Runs `task(0)` to `task(count - 1)`.
  template <typename Task>
  void Run(int64_t count, int64_t bytes, const Task& task) const {
    RunRanges(count, bytes, [&](int64_t begin, int64_t end) {
      for (int64_t number = begin; number < end; ++number) task(number);
    });
  }

 private:
  // Waking a thread costs about as much as streaming this.
  static constexpr int64_t kBytesPerThread = 128 << 10;

  int64_t Helpers(int64_t count, int64_t bytes) const {
    const int64_t worthwhile = bytes / kBytesPerThread < count ? bytes / kBytesPerThread : count;
    return (worthwhile < threads_ ? worthwhile : threads_) - 1;
  }

  void RunOnPool(int64_t count, int64_t helpers,
                 const std::function<void(int64_t, int64_t)>& visit) const;

  int64_t threads_ = 1;
  Schedule schedule_;
};

}  // namespace jaxops

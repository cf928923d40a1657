// Runs a kernel's tasks on XLA's thread pool.
#pragma once

#include <atomic>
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

// The ranges of tasks that fall to one thread. It holds the one that it is to do now.
class Claims {
 public:
  Claims(std::atomic<int64_t>& claimed, int64_t count, int64_t threads)
      : claimed_(claimed), count_(count), threads_(threads) {}

  // Returns false if no task is left.
  bool Next();

  int64_t begin = 0, end = 0, total = 0;

 private:
  std::atomic<int64_t>& claimed_;
  const int64_t count_, threads_;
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
    RunRangesWithState(count, bytes, [&] { return std::cref(visit); });
  }

  // The same, where each thread that gets a range first makes its own `visit` by calling `start()`.
  template <typename Start>
  void RunRangesWithState(int64_t count, int64_t bytes, const Start& start) const {
    if (Helpers(count, bytes) <= 0) return start()(0, count);
    RunOnPool(count, Helpers(count, bytes), [&](Claims& claims) {
      auto visit = start();
      do visit(claims.begin, claims.end);
      while (claims.Next());
    });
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

  void RunOnPool(int64_t count, int64_t helpers, const std::function<void(Claims&)>& run) const;

  int64_t threads_ = 1;
  Schedule schedule_;
};

}  // namespace jaxops

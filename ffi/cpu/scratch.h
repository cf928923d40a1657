// Room for a kernel's temporaries.
#pragma once

#include <cstdint>
#include <memory>

namespace jaxops {

// Uninitialised elements. Up to `kFew` lie in the object itself, since a small call would spend a
// good part of its time in the allocator.
template <typename Element, int64_t kFew>
class Scratch {
 public:
  explicit Scratch(int64_t count) : many_(count > kFew ? new Element[count] : nullptr) {}
  Scratch(const Scratch&) = delete;

  Element* Data() { return many_ ? many_.get() : few_; }

 private:
  std::unique_ptr<Element[]> many_;
  alignas(64) Element few_[kFew];
};

}  // namespace jaxops

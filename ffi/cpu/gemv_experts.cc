// gemv with an index: the vectors that picked a matrix are gathered, and meet it together.
#include <cstring>

#include "cpu/gemv.h"

namespace jaxops {
namespace {

// This bounds the gathered copies, and the share of the work that one task can have.
constexpr int64_t kMostGroupVectors = 512;
// Threads share the rows of a group with this many products, and otherwise take whole groups.
constexpr int64_t kLargeGroupProducts = 1 << 22;

// An entry of the batch, and the positions of its words, scales, zero points and tensor scales.
struct Choice {
  std::array<int64_t, 4> matrices;
  int64_t entry;

  auto operator<=>(const Choice&) const = default;
};

Array OneMatrix(const Array& stacks, int64_t position) {
  if (!stacks) return {};
  const int64_t rows = stacks.Size(-2), columns = stacks.Size(-1);
  const int64_t offset = position * rows * columns * RecordOf(stacks.format).bits / 8;
  return {static_cast<char*>(stacks.data) + offset, stacks.format, 3, {1, rows, columns}};
}

void MultiplyGroup(const Workers& workers, const GemvCall& call, const Choice* picks,
                   int64_t count) {
  const int64_t vectors = count * call.Vectors();
  std::vector<std::unique_ptr<char[]>> buffers;
  const auto room_for = [&](const Array& array) {
    if (!array) return array;
    buffers.emplace_back(new char[vectors * array.Size(-1) * SizeOf(array.format)]);
    return Array{buffers.back().get(), array.format, 2, {vectors, array.Size(-1)}};
  };
  const auto for_each_row = [&](const Array& array, const Array& gathered, auto copy) {
    for (int64_t at = 0; at < vectors && array; ++at) {
      const int64_t row = picks[at / call.Vectors()].entry * call.Vectors() + at % call.Vectors();
      copy(array.Row(call.result, row), gathered.At(at * array.Size(-1)),
           array.Size(-1) * SizeOf(array.format));
    }
  };
  GemvCall group = call;
  group.index = {}, group.result = room_for(call.result);
  for (Array* operand : {&group.x, &group.y, &group.alpha, &group.beta}) {
    const Array gathered = room_for(*operand);
    for_each_row(*operand, gathered, [](void* from, void* to, size_t n) { memcpy(to, from, n); });
    *operand = gathered;
  }
  const int64_t* position = picks->matrices.data();
  for (Array* stacks :
       {&group.a, &group.scales.grid, &group.zero_points.grid, &group.tensor_scales.grid})
    *stacks = OneMatrix(*stacks, *position++);
  Gemv(workers, group);
  for_each_row(call.result, group.result,
               [](void* to, void* from, size_t n) { memcpy(to, from, n); });
}

}  // namespace

bool GemvInGroups(const Workers& workers, const GemvCall& call) {
  const int64_t entries = call.Matrices(), most = kMostGroupVectors / call.Vectors();
  if (!call.index || entries < 2 || call.Vectors() > kMaxVectors) return false;
  std::vector<Choice> picks(entries);
  for (int64_t entry = 0; entry < entries; ++entry) {
    picks[entry] = {{call.MatrixIndex(call.a, entry), call.MatrixIndex(call.scales.grid, entry),
                     call.MatrixIndex(call.zero_points.grid, entry),
                     call.MatrixIndex(call.tensor_scales.grid, entry)},
                    entry};
  }
  std::sort(picks.begin(), picks.end());
  std::vector<Range> groups = {{0, 0}};
  for (int64_t at = 0; at < entries; groups.back().end = ++at) {
    if (picks[at].matrices != picks[groups.back().begin].matrices || groups.back().Size() == most)
      groups.push_back({at, at});
  }
  const int64_t count = groups.size();
  if (4 * count > 3 * entries) return false;

  const Workers serial;
  const bool is_large = MatrixBytes(call) / count >= kLargeGroupProducts || count == 1;
  (is_large ? serial : workers).Run(count, MatrixBytes(call), [&](int64_t number) {
    const Range group = groups[number];
    MultiplyGroup(is_large ? workers : serial, call, &picks[group.begin], group.Size());
  });
  return true;
}

}  // namespace jaxops

// Vectorised loads and stores, and reductions over a warp. A packet is the neighbouring elements
// that one thread loads at once.
#pragma once

#include <cuda_fp16.h>

#include "common/array.h"

namespace jaxops {

inline constexpr int kWarpSize = 32;

// Kernels that may have more work than this loop over it.
inline unsigned GridFor(int64_t blocks) { return Min(blocks, INT32_MAX); }

// Dividing 64-bit numbers is slow, and rarely needed.
__device__ __forceinline__ int64_t Divide(int64_t numerator, int64_t denominator) {
  return (numerator | denominator) >> 32 ? numerator / denominator
                                         : uint32_t(numerator) / uint32_t(denominator);
}

template <int kCount>
struct alignas(kCount < 4 ? 4 * kCount : 16) Words {
  uint32_t at[kCount];
};

template <int kCount>
__device__ __forceinline__ Words<kCount> LoadAligned(const void* from) {
  return *static_cast<const Words<kCount>*>(from);
}

__device__ __forceinline__ void UnpackHalves(uint32_t bits, float* values) {
  const float2 pair = __half22float2(BitCast<__half2_raw>(bits));
  values[0] = pair.x, values[1] = pair.y;
}

// Four codes as values that are still to be multiplied by the format's `kHalfScale`. Kernels
// look for NaNs apart, four codes at a time.
template <Format kFormat>
__device__ __forceinline__ void UnpackCodes(uint32_t codes, float* values) {
#pragma unroll
  for (int pair = 0; pair < 2; ++pair) {
    uint32_t sign_extended;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(sign_extended) : "r"(codes), "r"(pair ? 0xb3a2 : 0x9180));
    UnpackHalves(Fp8NumberToHalfBits<kFormat, 0x10001>(sign_extended), values + 2 * pair);
  }
}

// `kCount` aligned values of 16 or 32 bits. Loading apart from unpacking keeps loads in flight.
template <int kCount>
struct WidePacket {
  Words<kCount / 2> first, second;

  __device__ __forceinline__ void Load(Format format, const void* from) {
    first = LoadAligned<kCount / 2>(from);
    if (format == Format::kF32)
      second = LoadAligned<kCount / 2>(static_cast<const char*>(from) + sizeof(first));
  }

  __device__ __forceinline__ void Unpack(Format format, float* values) const {
    if (format == Format::kF32) {
      memcpy(values, this, sizeof(*this));
    } else if (format == Format::kF16) {
#pragma unroll
      for (int at = 0; at < kCount / 2; ++at) UnpackHalves(first.at[at], values + 2 * at);
    } else {
#pragma unroll
      for (int at = 0; at < kCount / 2; ++at) {
        values[2 * at] = BitCast<float>(first.at[at] << 16);
        values[2 * at + 1] = BitCast<float>(first.at[at] & 0xffff0000);
      }
    }
  }
};

__device__ __forceinline__ float LoadWide(Format format, const void* data, int64_t at) {
  if (format == Format::kF32) return LoadElement<Format::kF32>(data, at);
  if (format == Format::kBF16) return LoadElement<Format::kBF16>(data, at);
  return __half2float(static_cast<const __half*>(data)[at]);
}

// Four neighbours of a row in any format. Those at or past the row's end are zero.
struct Float4 {
  static constexpr int kCount = 4;
  float at[kCount];

  __device__ __forceinline__ static Float4 Load(Format format, const void* row, int64_t first,
                                                int64_t end) {
    const char* const from = static_cast<const char*>(row) + first * SizeOf(format);
    if (IsFp8(format) || !IsFullAndAligned(format, from, end - first))
      return LoadScalars(format, from, end - first);
    WidePacket<kCount> packet;
    packet.Load(format, from);
    Float4 quad;
    packet.Unpack(format, quad.at);
    return quad;
  }

  __device__ __forceinline__ void Store(Format format, void* row, int64_t first,
                                        int64_t end) const {
    char* const to = static_cast<char*>(row) + first * SizeOf(format);
    if (!IsFullAndAligned(format, to, end - first))
      return StoreScalars(*this, format, to, end - first);
    WithFloatFormat(format, [&](auto tag) {
      constexpr int kSize = SizeOf(tag.value);
      Words<kSize> words = {};
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        words.at[i * kSize / 4] |= Encode<tag.value, uint32_t>(at[i]) << (8 * i * kSize % 32);
      *reinterpret_cast<Words<kSize>*>(to) = words;
    });
  }

 private:
  __device__ __forceinline__ static bool IsFullAndAligned(Format format, const void* address,
                                                          int64_t count) {
    return count >= kCount &&
           (reinterpret_cast<uintptr_t>(address) & (kCount * SizeOf(format) - 1)) == 0;
  }

  __device__ __noinline__ static Float4 LoadScalars(Format format, const void* from,
                                                    int64_t count) {
    Float4 quad;
#pragma unroll
    for (int i = 0; i < kCount; ++i) quad.at[i] = i < count ? LoadElement(format, from, i) : 0;
    return quad;
  }

  __device__ __noinline__ static void StoreScalars(Float4 quad, Format format, void* to,
                                                   int64_t count) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < count) StoreElement(format, to, i, quad.at[i]);
    }
  }
};

template <typename Value, typename Combine>
__device__ __forceinline__ Value ReduceWarp(Value value, Combine combine) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(~0u, value, distance));
  }
  return value;
}

struct Add {
  template <typename Value>
  __device__ Value operator()(Value a, Value b) const {
    return a + b;
  }
};

}  // namespace jaxops

// One record for each format in which a buffer can hold numbers.
#pragma once

#include <cstdint>
#include <string_view>

#ifdef __CUDACC__
#define JAXOPS_INLINE __host__ __device__ __forceinline__
#else
#define JAXOPS_INLINE inline __attribute__((always_inline))
#endif

namespace jaxops {

enum class Format {
  kF32,
  kBF16,
  kF16,
  kE4M3FN,
  kE5M2,
  kE4M3FNUZ,
  kE5M2FNUZ,
  kS8,
  kU8,
  kS4,
  kU4,
  kE2M1,
  kE8M0,
  kS32,
  kU32,
  kBool,
  kOther
};

enum class Kind { kFloat, kSigned, kUnsigned, kOther };

struct FormatRecord {
  Format format;
  // NumPy's name, by which Python says what the bytes of a buffer mean.
  std::string_view name;
  int bits;
  Kind kind;
  // For quantised weights, the dtype of the buffer that holds the codes.
  Format storage = Format::kOther;
  // For weights that may have zero points, the dtype of those.
  Format zero_point = Format::kOther;
};

inline constexpr FormatRecord kFormats[] = {
    {Format::kF32, "float32", 32, Kind::kFloat},
    {Format::kBF16, "bfloat16", 16, Kind::kFloat},
    {Format::kF16, "float16", 16, Kind::kFloat},
    {Format::kE4M3FN, "float8_e4m3fn", 8, Kind::kFloat, Format::kU8},
    {Format::kE5M2, "float8_e5m2", 8, Kind::kFloat, Format::kU8},
    {Format::kE4M3FNUZ, "float8_e4m3fnuz", 8, Kind::kFloat, Format::kU8},
    {Format::kE5M2FNUZ, "float8_e5m2fnuz", 8, Kind::kFloat, Format::kU8},
    {Format::kS8, "int8", 8, Kind::kSigned, Format::kS8, Format::kS8},
    {Format::kU8, "uint8", 8, Kind::kUnsigned, Format::kU8, Format::kU8},
    {Format::kS4, "int4", 4, Kind::kSigned, Format::kU32, Format::kS8},
    {Format::kU4, "uint4", 4, Kind::kUnsigned, Format::kU32, Format::kU8},
    {Format::kE2M1, "float4_e2m1fn", 4, Kind::kFloat, Format::kU32},
    {Format::kE8M0, "float8_e8m0fnu", 8, Kind::kOther},
    {Format::kS32, "int32", 32, Kind::kSigned},
    {Format::kU32, "uint32", 32, Kind::kUnsigned},
    {Format::kBool, "bool", 8, Kind::kOther},
    {Format::kOther, "", 8, Kind::kOther},
};

constexpr const FormatRecord& RecordOf(Format format) { return kFormats[static_cast<int>(format)]; }

constexpr Format FormatNamed(std::string_view name) {
  for (const FormatRecord& record : kFormats) {
    if (record.name == name) return record.format;
  }
  return Format::kOther;
}

// GPU code cannot read the table, so the questions that kernels ask are sets, with a bit a format.
template <typename Test>
constexpr uint32_t FormatsWhere(Test test) {
  uint32_t set = 0;
  for (const FormatRecord& record : kFormats)
    set |= uint32_t{test(record)} << static_cast<int>(record.format);
  return set;
}

static_assert(FormatsWhere([](auto& record) {
                return RecordOf(record.format).name != record.name;
              }) == 0,
              "kFormats must be in the order of Format");

template <int kBits>
inline constexpr uint32_t kFormatsOfWidth =
    FormatsWhere([](auto& record) { return record.bits == kBits; });
template <Kind kKind>
inline constexpr uint32_t kFormatsOfKind =
    FormatsWhere([](auto& record) { return record.kind == kKind; });

JAXOPS_INLINE constexpr bool IsIn(uint32_t set, Format format) {
  return set >> static_cast<int>(format) & 1;
}

// Whether eight elements share a 32-bit word.
JAXOPS_INLINE constexpr bool IsPacked(Format format) { return IsIn(kFormatsOfWidth<4>, format); }

// Whether every operand may have this format, and not only the weights.
JAXOPS_INLINE constexpr bool IsFloat(Format format) {
  return IsIn(kFormatsOfKind<Kind::kFloat> & ~kFormatsOfWidth<4>, format);
}

JAXOPS_INLINE constexpr bool IsFp8(Format format) {
  return IsIn(kFormatsOfKind<Kind::kFloat> & kFormatsOfWidth<8>, format);
}

JAXOPS_INLINE constexpr bool IsSigned(Format format) {
  return IsIn(kFormatsOfKind<Kind::kSigned>, format);
}

// The bytes of an element that is not packed.
JAXOPS_INLINE constexpr int SizeOf(Format format) {
  return IsIn(kFormatsOfWidth<32>, format) ? 4 : IsIn(kFormatsOfWidth<16>, format) ? 2 : 1;
}

// Which nibble of a packed word holds a column. Neighbouring columns lie 16 bits apart, so that a
// GPU decodes them as a pair.
template <typename Column>
JAXOPS_INLINE constexpr Column NibbleOf(Column column) {
  return column / 2 + column % 2 * 4;
}

}  // namespace jaxops

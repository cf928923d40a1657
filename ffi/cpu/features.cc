// Which of the CPU libraries this processor can run.
//
// CMakeLists.txt makes each library's -m flags from the JAXOPS_NEEDS lines below, so the build
// cannot turn on a feature that is not tested here. A library also needs the features above its
// own.

namespace {

// In the order of `INSTRUCTION_SETS` in jaxops/_core/ffi_library.py.
enum InstructionSet { portable, avx2, avx512 };

}  // namespace

#define JAXOPS_NEEDS(instruction_set, feature) \
  if (!__builtin_cpu_supports(feature)) return instruction_set - 1

extern "C" __attribute__((visibility("default"))) int jaxops_widest_instruction_set() {
#if defined(__x86_64__)
  JAXOPS_NEEDS(avx2, "sse3");
  JAXOPS_NEEDS(avx2, "ssse3");
  JAXOPS_NEEDS(avx2, "sse4.1");
  JAXOPS_NEEDS(avx2, "sse4.2");
  JAXOPS_NEEDS(avx2, "popcnt");
  JAXOPS_NEEDS(avx2, "avx");
  JAXOPS_NEEDS(avx2, "avx2");
  JAXOPS_NEEDS(avx2, "fma");
  JAXOPS_NEEDS(avx2, "f16c");
  JAXOPS_NEEDS(avx512, "avx512f");
  JAXOPS_NEEDS(avx512, "avx512bw");
  JAXOPS_NEEDS(avx512, "avx512dq");
  JAXOPS_NEEDS(avx512, "avx512vl");
  return avx512;
#else
  return portable;
#endif
}

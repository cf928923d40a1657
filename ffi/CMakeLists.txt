cmake_minimum_required(VERSION 3.25)
project(jaxops LANGUAGES CXX)

set(JAXOPS_CUDA AUTO CACHE STRING "Whether to build the CUDA kernels: AUTO, ON or OFF")
set(JAXOPS_SANITIZE "" CACHE STRING "Sanitizers for the CPU libraries, such as address,undefined")

if(NOT JAXOPS_XLA_INCLUDE)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0] + '/include')"
    OUTPUT_VARIABLE JAXOPS_XLA_INCLUDE OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_SHARED_MODULE_SUFFIX .so)
include_directories(.)
include_directories(SYSTEM "${JAXOPS_XLA_INCLUDE}")
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wno-psabi;-ffp-contract=fast>")

add_library(common OBJECT common/checks.cc common/exports.cc)
add_library(cpu_handlers OBJECT cpu/features.cc cpu/handlers.cc cpu/workers.cc)
if(JAXOPS_SANITIZE)
  set(sanitize -fsanitize=${JAXOPS_SANITIZE} -fno-sanitize-recover=all)
  target_compile_options(common PRIVATE ${sanitize})
  target_compile_options(cpu_handlers PRIVATE ${sanitize})
endif()

# A library for each instruction set, so that the linker cannot mix their inline functions.
function(add_cpu_library name)
  add_library(jaxops_${name} MODULE cpu/allclose.cc cpu/block_scales.cc cpu/encode.cc cpu/gemm.cc
              cpu/gemm_panel.cc cpu/gemv.cc cpu/gemv_columns.cc cpu/gemv_experts.cc
              cpu/gemv_fixed_point.cc cpu/gemv_rows.cc cpu/norm.cc cpu/norm_backward.cc
              cpu/norm_short.cc cpu/norm_strided.cc)
  target_compile_options(jaxops_${name} PRIVATE ${ARGN} ${sanitize})
  target_link_libraries(jaxops_${name} PRIVATE common cpu_handlers ${sanitize})
  install(TARGETS jaxops_${name} DESTINATION jaxops/_lib)
endfunction()

# The -m flags for the features that cpu/features.cc tests before it allows an instruction set.
function(feature_flags result instruction_set)
  file(STRINGS cpu/features.cc lines REGEX "^ *JAXOPS_NEEDS\\(${instruction_set},")
  list(TRANSFORM lines REPLACE ".*\"(.+)\".*" "-m\\1")
  set(${result} ${lines} PARENT_SCOPE)
endfunction()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS cpu/features.cc)

add_cpu_library(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  feature_flags(avx2_flags avx2)
  feature_flags(avx512_flags avx512)
  add_cpu_library(avx2 ${avx2_flags})
  # GCC 12 warns about its own AVX-512 intrinsics.
  add_cpu_library(avx512 ${avx2_flags} ${avx512_flags} -Wno-uninitialized)
endif()

if(JAXOPS_CUDA STREQUAL AUTO)
  include(CheckLanguage)
  check_language(CUDA)
  set(JAXOPS_CUDA ${CMAKE_CUDA_COMPILER})
endif()
if(JAXOPS_CUDA)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # Machine code for Ampere, Ada and Hopper, and PTX for whatever is newer.
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  endif()
  enable_language(CUDA)
  add_library(jaxops_cuda MODULE cuda/gemv.cu cuda/norm.cu cuda/handlers.cc)
  set_target_properties(jaxops_cuda PROPERTIES CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden
                        CUDA_RUNTIME_LIBRARY Static)
  target_include_directories(jaxops_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_link_libraries(jaxops_cuda PRIVATE common)
  install(TARGETS jaxops_cuda DESTINATION jaxops/_lib)
endif()

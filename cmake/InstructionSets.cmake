# Compiles the kernels once for each instruction set of the target's architecture. Nothing else is
# built with these flags, so one binary runs on every processor; dispatch.cpp chooses.

include(CheckCXXCompilerFlag)

function(octavo_add_isa name)
  cmake_parse_arguments(PARSE_ARGV 1 ISA "" "" "DEFINITIONS;FLAGS")
  set(folder src/backends/cpu/isa)
  add_library(octavo_${name} OBJECT
    ${folder}/integers.cpp ${folder}/kernel_set.cpp ${folder}/linear.cpp ${folder}/probes.cpp)
  # These work in float32, so bf16 instructions add nothing to them.
  if(NOT OCTAVO_BF16_DOT IN_LIST ISA_DEFINITIONS)
    target_sources(octavo_${name} PRIVATE ${folder}/recurrent.cpp ${folder}/rowwise.cpp)
  endif()
  octavo_configure(octavo_${name})
  target_compile_definitions(octavo_${name} PRIVATE OCTAVO_TARGET=${name} ${ISA_DEFINITIONS})
  # GCC would otherwise sink each sum to its last use, and spill the operands on the way.
  target_compile_options(octavo_${name} PRIVATE ${ISA_FLAGS} $<$<CXX_COMPILER_ID:GNU>:-fno-tree-ter>)
  if(name IN_LIST OCTAVO_UNSANITIZED_ISAS)
    target_compile_options(octavo_${name} PRIVATE -fno-sanitize=all -O0 -g0)
  endif()
  string(TOUPPER ${name} upper)
  target_compile_definitions(octavo PRIVATE OCTAVO_HAS_${upper})
  target_sources(octavo PRIVATE $<TARGET_OBJECTS:octavo_${name}>)
  set(OCTAVO_ISAS ${OCTAVO_ISAS} ${name} PARENT_SCOPE)
endfunction()

octavo_add_isa(portable)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # With this pass on, the sums of add_product's asm move between registers, and some spill.
    list(APPEND avx2 -fno-tree-coalesce-vars)
  endif()
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
    # These releases warn about the deliberately undefined vectors in their own intrinsics.
    list(APPEND avx512 -Wno-uninitialized -Wno-maybe-uninitialized)
  endif()
  octavo_add_isa(avx2 DEFINITIONS OCTAVO_SIMD_AVX2 FLAGS ${avx2})
  octavo_add_isa(avx512 DEFINITIONS OCTAVO_SIMD_AVX512 FLAGS ${avx512})
  octavo_add_isa(avx512_bf16
    DEFINITIONS OCTAVO_SIMD_AVX512 OCTAVO_BF16_DOT FLAGS ${avx512} -mavx512bf16 -mavx512vnni -mavx512vbmi)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  octavo_add_isa(neon DEFINITIONS OCTAVO_SIMD_NEON)
  check_cxx_compiler_flag(-march=armv8.2-a+bf16 OCTAVO_COMPILER_HAS_BF16)
  if(OCTAVO_COMPILER_HAS_BF16 AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
    octavo_add_isa(neon_bf16
      DEFINITIONS OCTAVO_SIMD_NEON OCTAVO_BF16_DOT FLAGS -march=armv8.2-a+bf16)
  endif()
endif()

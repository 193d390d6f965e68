cmake_minimum_required(VERSION 3.24)
project(octavo VERSION 0.1.0 LANGUAGES CXX DESCRIPTION "Paged attention for LLM serving")

option(OCTAVO_BUILD_PYTHON "Build the Python extension" OFF)
option(OCTAVO_BUILD_TESTS "Build the C++ tests, which need GoogleTest" OFF)
option(OCTAVO_BUILD_EMULATOR "Build the CUDA kernels for an emulator" OFF)
option(OCTAVO_BUILD_EXAMPLES "Build the C++ examples" ${PROJECT_IS_TOP_LEVEL})
option(OCTAVO_INSTALL "Install the C++ and C libraries, for find_package(octavo)" ${PROJECT_IS_TOP_LEVEL})
option(OCTAVO_WERROR "Treat warnings as errors" OFF)
option(OCTAVO_SANITIZE "Build with ASan and UBSan, and under Clang the fuzzer with the tests" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)
include(cmake/Cuda.cmake)
include(cmake/PrecompiledHeaders.cmake)
if(OCTAVO_SANITIZE)
  include(cmake/Sanitizers.cmake)
endif()

# What every one of Octavo's own targets is compiled with. Each FMA is written out, so that two
# copies of one expression cannot round differently. A parent project without a build type gets -O3.
function(octavo_configure target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:
    $<$<CONFIG:>:-O3> -ffp-contract=off -Wall -Wextra -Wshadow $<$<BOOL:${OCTAVO_WERROR}>:-Werror>>)
endfunction()

add_library(octavo STATIC
  src/backends/backends.cpp
  src/base/cgroup.cpp
  src/base/check.cpp
  src/base/context.cpp
  src/base/overlap.cpp
  src/base/scratch_lock.cpp
  src/base/tensor.cpp
  src/formats/format.cpp
  src/ops/attention.cpp
  src/ops/decoder.cpp
  src/ops/dense.cpp
  src/ops/indexer.cpp
  src/ops/lists.cpp
  src/ops/mla.cpp
  src/ops/plan.cpp
  src/ops/recurrent.cpp
  src/ops/rules.cpp
  src/ops/step_call.cpp
  src/schedule/batch_arrays.cpp
  src/schedule/fault.cpp
  src/schedule/key_list.cpp
  src/schedule/layer.cpp
  src/schedule/schedule.cpp
  src/schedule/shared_prefixes.cpp
  src/schedule/state_writes.cpp)
add_library(octavo::octavo ALIAS octavo)
octavo_configure(octavo)
octavo_precompile(octavo)
target_compile_features(octavo PUBLIC cxx_std_20)
target_include_directories(octavo PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(octavo PRIVATE OpenMP::OpenMP_CXX Threads::Threads)
target_compile_options(octavo PRIVATE ${OCTAVO_FUZZ_FLAGS})

add_subdirectory(src/cache)
include(cmake/InstructionSets.cmake)
add_subdirectory(src/backends/cpu)
add_subdirectory(src/backends/cuda)
add_subdirectory(src/c_api)

if(OCTAVO_BUILD_PYTHON)
  add_subdirectory(bindings)
endif()
if(OCTAVO_INSTALL)
  include(cmake/Install.cmake)
endif()
if(OCTAVO_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
if(OCTAVO_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  if(OCTAVO_FUZZ_FLAGS)
    add_subdirectory(tests/fuzz)
  endif()
endif()
if(OCTAVO_BUILD_EMULATOR)
  enable_testing()
  add_subdirectory(tests/cuda)
endif()
if(OCTAVO_WITH_CUDA AND PROJECT_IS_TOP_LEVEL)
  # The test that the emulator's instructions pass, for a real GPU.
  add_executable(cuda_instructions EXCLUDE_FROM_ALL tests/cuda/instructions_test.cu)
  octavo_configure(cuda_instructions)
  target_compile_options(cuda_instructions PRIVATE --expt-relaxed-constexpr)
  target_link_libraries(cuda_instructions PRIVATE octavo)
endif()

# The CUDA back end on an emulator. Its own cuda/ptx.h and cuda_runtime_api.h hide the real ones.

find_package(Boost 1.74 REQUIRED CONFIG COMPONENTS context)

add_library(octavo_emulator STATIC
  emulator/block.cpp emulator/instructions.cpp emulator/memory.cpp emulator/stream.cpp)
target_include_directories(octavo_emulator PUBLIC .)
octavo_configure(octavo_emulator)
target_link_libraries(octavo_emulator PUBLIC Boost::context)

# Compiles a target's sources, the .cu files too, as C++ over the emulator.
function(octavo_emulate target)
  get_target_property(sources ${target} SOURCES)
  set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX)
  target_include_directories(${target} PRIVATE .)
  octavo_configure(${target})
  target_compile_options(${target} PRIVATE -O2 -fno-strict-aliasing)
  target_link_libraries(${target} PUBLIC octavo octavo_emulator)
endfunction()

# These objects come before the library on a link line, which then has no need of its own versions.
add_library(octavo_emulated OBJECT ${PROJECT_SOURCE_DIR}/src/cuda/runtime.cpp ${OCTAVO_CUDA_KERNELS})
target_compile_definitions(octavo_emulated PRIVATE OCTAVO_CUDA_ARCHS="emulated")
octavo_emulate(octavo_emulated)

# The extension's objects, linked again, for `pytest --device emulated`. It is never installed.
if(TARGET _core)
  add_library(emulated_core MODULE module.cpp $<TARGET_OBJECTS:_core>)
  set_target_properties(emulated_core PROPERTIES PREFIX "")
  octavo_configure(emulated_core)
  get_target_property(libraries _core LINK_LIBRARIES)
  target_link_libraries(emulated_core PRIVATE octavo_emulated ${libraries})
endif()

if(OCTAVO_BUILD_TESTS)
  add_executable(emulated_instructions instructions_test.cu)
  add_executable(emulated_faults emulator_test.cpp)
  if(NOT TARGET GTest::gtest_main)
    find_package(GTest REQUIRED)
  endif()
  target_link_libraries(emulated_faults PRIVATE GTest::gtest_main)
  foreach(test emulated_instructions emulated_faults)
    target_link_libraries(${test} PRIVATE octavo_emulated)
    octavo_emulate(${test})
    add_test(NAME ${test} COMMAND ${test})
  endforeach()
endif()

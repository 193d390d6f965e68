# The CUDA back end on an emulator. Its own ptx.h and cuda_runtime_api.h hide the real ones.

add_library(octavo_emulator STATIC
  emulator/block.cpp emulator/fiber.cpp emulator/hopper.cpp emulator/instructions.cpp
  emulator/memory.cpp emulator/stream.cpp)
target_include_directories(octavo_emulator PUBLIC .)
octavo_configure(octavo_emulator)
# A fortified longjmp refuses to go to another stack.
target_compile_options(octavo_emulator PRIVATE -U_FORTIFY_SOURCE)

# Compiles a target's sources, the .cu files too, as C++ over the emulator.
function(octavo_emulate target)
  get_target_property(sources ${target} SOURCES)
  set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX)
  target_include_directories(${target} PRIVATE .)
  octavo_configure(${target})
  target_compile_definitions(${target} PRIVATE OCTAVO_HOPPER=1)
  target_compile_options(${target} PRIVATE -O2 -fno-strict-aliasing)
  target_link_libraries(${target} PUBLIC octavo octavo_emulator)
endfunction()

# Objects come before the library on a link line, which then has no need of its own versions.
add_library(emulated_runtime OBJECT ${OCTAVO_CUDA_RUNTIME})
target_compile_definitions(emulated_runtime PRIVATE OCTAVO_CUDA_ARCHS="emulated")
octavo_emulate(emulated_runtime)

# The objects of the extension and of the C API, linked again for `pytest --device emulated`. It is
# never installed.
if(TARGET _core)
  add_library(octavo_emulated OBJECT ${OCTAVO_CUDA_SOURCES})
  octavo_emulate(octavo_emulated)
  add_library(emulated_core MODULE module.cpp $<TARGET_OBJECTS:_core> $<TARGET_OBJECTS:octavo_c>)
  set_target_properties(emulated_core PROPERTIES PREFIX "")
  octavo_configure(emulated_core)
  get_target_property(libraries _core LINK_LIBRARIES)
  target_link_libraries(emulated_core PRIVATE emulated_runtime octavo_emulated ${libraries})
endif()

if(OCTAVO_BUILD_TESTS)
  if(NOT TARGET GTest::gtest_main)
    find_package(GTest REQUIRED)
  endif()
  add_executable(emulated_faults emulator_test.cpp)
  target_link_libraries(emulated_faults PRIVATE GTest::gtest_main)
  add_executable(emulated_sm90 instructions_test.cu)
  add_executable(emulated_sm80 instructions_test.cu)
  target_compile_definitions(emulated_sm80 PRIVATE OCTAVO_WITHOUT_FP8)
  foreach(test emulated_faults emulated_sm90 emulated_sm80)
    target_link_libraries(${test} PRIVATE emulated_runtime)
    octavo_emulate(${test})
    add_test(NAME ${test} COMMAND ${test})
  endforeach()
endif()

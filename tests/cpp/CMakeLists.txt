set(OCTAVO_GTEST_SOURCE "" CACHE PATH "GoogleTest's source, to build in place of an installed copy")
if(OCTAVO_GTEST_SOURCE)
  set(BUILD_GMOCK OFF CACHE BOOL "")
  set(INSTALL_GTEST OFF CACHE BOOL "")
  add_subdirectory(${OCTAVO_GTEST_SOURCE} googletest EXCLUDE_FROM_ALL)
  target_compile_options(gtest PRIVATE -O0)
else()
  find_package(GTest REQUIRED)
endif()

add_library(octavo_suite OBJECT
  allocation_test.cpp
  arrays.cpp
  attention_test.cpp
  cache_test.cpp
  cgroup_test.cpp
  conversion_test.cpp
  dense_test.cpp
  fault_cases_test.cpp
  latent_test.cpp
  main.cpp
  many_workers_test.cpp
  one_order_test.cpp
  overlap_test.cpp
  paged_cache.cpp
  promises_test.cpp
  property.cpp
  ramp.cpp
  recurrent_property_test.cpp
  recurrent_test.cpp
  reference.cpp
  scenario.cpp
  schedule_test.cpp
  visibility_test.cpp)
octavo_configure(octavo_suite)
octavo_precompile(octavo_suite gtest/gtest.h random)
# The suite takes far longer to compile than to run.
target_compile_options(octavo_suite PRIVATE -O1)
target_link_libraries(octavo_suite PUBLIC octavo GTest::gtest)

add_executable(octavo_tests)
target_link_libraries(octavo_tests PRIVATE octavo_suite)

foreach(isa IN LISTS OCTAVO_ISAS)
  add_test(NAME suite.${isa} COMMAND octavo_tests)
  set_tests_properties(suite.${isa} PROPERTIES ENVIRONMENT OCTAVO_ISA=${isa} SKIP_RETURN_CODE 77)
  add_test(NAME isolation.${isa} COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DISA=${isa}
    -DOBJECT=$<TARGET_OBJECTS:octavo_${isa}> -P ${CMAKE_CURRENT_SOURCE_DIR}/isolation.cmake)
endforeach()

# The avx512_bf16 kernels over a software model of their instructions, whose header hides the real
# one.
if(avx512_bf16 IN_LIST OCTAVO_ISAS)
  set(folder ${PROJECT_SOURCE_DIR}/src/backends/cpu/isa)
  add_executable(octavo_avx512_model ${folder}/integers.cpp ${folder}/kernel_set.cpp
    ${folder}/linear.cpp ${folder}/rowwise.cpp avx512_model/kernel_set.cpp)
  target_include_directories(octavo_avx512_model PRIVATE avx512_model)
  octavo_configure(octavo_avx512_model)
  target_compile_definitions(octavo_avx512_model PRIVATE
    OCTAVO_TARGET=model OCTAVO_SIMD_AVX512 OCTAVO_BF16_DOT)
  # Flattened, the kernels are slow to compile over these vectors.
  target_compile_options(octavo_avx512_model PRIVATE -O1 -fno-inline -mno-avx -Wno-psabi)
  target_link_libraries(octavo_avx512_model PRIVATE octavo_suite)
  add_test(NAME suite.avx512_bf16_model COMMAND octavo_avx512_model)
  set_tests_properties(suite.avx512_bf16_model PROPERTIES ENVIRONMENT OCTAVO_ISA=portable)
endif()

add_executable(c_api_tests c_api_test.cpp)
octavo_configure(c_api_tests)
target_link_libraries(c_api_tests PRIVATE octavo_c GTest::gtest_main)
add_test(NAME c_api COMMAND c_api_tests)

if(TARGET decode_loop)
  add_test(NAME example COMMAND decode_loop)
  set_tests_properties(example PROPERTIES
    PASS_REGULAR_EXPRESSION "step 3: outputs 3.5 and 8.5, padding 0\n")
  add_test(NAME example.thread_pool COMMAND thread_pool)
  set_tests_properties(example.thread_pool PROPERTIES
    PASS_REGULAR_EXPRESSION "output 3 on 3 threads\n")
endif()

set(OCTAVO_GTEST_SOURCE "" CACHE PATH "GoogleTest's source, to build in place of an installed copy")
if(OCTAVO_GTEST_SOURCE)
  set(BUILD_GMOCK OFF CACHE BOOL "")
  set(INSTALL_GTEST OFF CACHE BOOL "")
  add_subdirectory(${OCTAVO_GTEST_SOURCE} googletest EXCLUDE_FROM_ALL)
else()
  find_package(GTest REQUIRED)
endif()

add_executable(octavo_tests
  allocation_test.cpp
  attention_test.cpp
  conversion_test.cpp
  invariance_test.cpp
  main.cpp
  overlap_test.cpp
  scenario.cpp
  schedule_test.cpp
  visibility_test.cpp)
octavo_configure(octavo_tests)
target_link_libraries(octavo_tests PRIVATE octavo GTest::gtest)

foreach(isa IN LISTS OCTAVO_ISAS)
  add_test(NAME suite.${isa} COMMAND octavo_tests)
  set_tests_properties(suite.${isa} PROPERTIES ENVIRONMENT OCTAVO_ISA=${isa} SKIP_RETURN_CODE 77)
  add_test(NAME isolation.${isa} COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DISA=${isa}
    -DOBJECT=$<TARGET_OBJECTS:octavo_${isa}> -P ${CMAKE_CURRENT_SOURCE_DIR}/isolation.cmake)
endforeach()

if(TARGET decode_loop)
  add_test(NAME example COMMAND decode_loop)
  set_tests_properties(example PROPERTIES
    PASS_REGULAR_EXPRESSION "step 3: outputs 3.5 and 8.5, padding 0\n")
endif()

# The C API: a shared library around the static one, whose kernels are not compiled again.

add_library(octavo_c SHARED call.cpp plan.cpp pool.cpp run.cpp)
add_library(octavo::c ALIAS octavo_c)
octavo_configure(octavo_c)
target_compile_definitions(octavo_c PRIVATE OCTAVO_VERSION="${PROJECT_VERSION}")
target_include_directories(octavo_c PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(octavo_c PRIVATE octavo OpenMP::OpenMP_CXX)

# The soname's number is the C API's own, and stays while that API only grows.
set_target_properties(octavo_c PROPERTIES
  EXPORT_NAME c SOVERSION 1 VERSION 1.${PROJECT_VERSION} CXX_VISIBILITY_PRESET default)
# Only the linker can hide the standard library's templates too.
if(APPLE)
  target_link_options(octavo_c PRIVATE LINKER:-exported_symbol,_octavo_*)
else()
  # With nodelete, dlclose leaves OpenMP's idle threads the code that they wait in.
  set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
  target_link_options(octavo_c PRIVATE LINKER:--version-script=${exports},-z,nodelete)
  set_target_properties(octavo_c PROPERTIES LINK_DEPENDS ${exports})
endif()

# A wheel has no use for it. The Python tests, whose build has the emulator, do.
if(NOT OCTAVO_INSTALL OR (SKBUILD AND NOT OCTAVO_BUILD_EMULATOR))
  set_target_properties(octavo_c PROPERTIES EXCLUDE_FROM_ALL ON)
endif()

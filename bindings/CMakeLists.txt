find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS
  arguments.cpp
  attention.cpp
  batch.cpp
  block_pool.cpp
  buckets.cpp
  cache_layout.cpp
  call.cpp
  decoder.cpp
  dense.cpp
  fingerprint.cpp
  indexer.cpp
  linear.cpp
  merge.cpp
  mla.cpp
  module.cpp
  options.cpp
  plan.cpp
  recurrent.cpp
  runtime.cpp
  sampling.cpp
  spec.cpp
  torch.cpp)
octavo_configure(_core)
# nanobind optimises for size, but every call reads its arrays through these.
set_source_files_properties(arguments.cpp call.cpp torch.cpp PROPERTIES
  COMPILE_OPTIONS $<$<CONFIG:Release>:-O2>)
target_compile_definitions(_core PRIVATE
  OCTAVO_VERSION="${PROJECT_VERSION}"
  OCTAVO_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}, $<CONFIG>")
target_link_libraries(_core PRIVATE octavo)
install(TARGETS _core LIBRARY DESTINATION octavo COMPONENT python)

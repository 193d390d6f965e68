# The C API's objects, since its shared library has a copy of all else.
add_executable(octavo_fuzz c_api.cpp dense.cpp main.cpp paged.cpp pool.cpp recurrent.cpp source.cpp
  $<TARGET_OBJECTS:octavo_c>)
target_compile_options(octavo_c PRIVATE ${OCTAVO_FUZZ_FLAGS})
octavo_configure(octavo_fuzz)
target_link_libraries(octavo_fuzz PRIVATE octavo OpenMP::OpenMP_CXX)
target_link_options(octavo_fuzz PRIVATE -fsanitize=fuzzer)

# ASan does not see every masked load of the best instruction set, so the portable one runs too.
set(options -runs=10000 -max_len=512 -print_funcs=0 -verbosity=0)
add_test(NAME fuzz.best COMMAND octavo_fuzz -seed=1 ${options})
add_test(NAME fuzz.portable COMMAND octavo_fuzz -seed=2 ${options})
set_tests_properties(fuzz.portable PROPERTIES ENVIRONMENT OCTAVO_ISA=portable)

# ASan and UBSan for every target. The first finding ends the program.

set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-O1;-fno-unroll-loops;-g1;-fno-omit-frame-pointer>")
add_compile_definitions(OCTAVO_SANITIZE _GLIBCXX_ASSERTIONS)
# Older runtimes crash where the kernel loads a program at the address that they keep for the heap.
add_link_options(${sanitizers} $<$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>:-no-pie>)

# The branches that guide the fuzzer. Its inputs are choices, which compared values do not help with.
if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  set(OCTAVO_FUZZ_FLAGS -fsanitize=fuzzer-no-link -fno-sanitize-coverage=trace-cmp,stack-depth)
endif()

# Builds against an installed copy of Octavo, and needs no C++ compiler.
cmake_minimum_required(VERSION 3.24)
project(octavo_c_example LANGUAGES C)

find_package(octavo 0.1 REQUIRED)
add_executable(decode_loop decode_loop.c)
target_compile_features(decode_loop PRIVATE c_std_11)
target_link_libraries(decode_loop PRIVATE octavo::c)

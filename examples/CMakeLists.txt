add_executable(decode_loop decode_loop.cpp)
target_link_libraries(decode_loop PRIVATE octavo::octavo)

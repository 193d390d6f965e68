target_sources(octavo PRIVATE block_pool.cpp cache_layout.cpp)

target_sources(octavo PRIVATE
  block_pool.cpp
  buckets.cpp
  cache_layout.cpp
  prefix_tree.cpp
  state_lease.cpp)

# cmake/InstructionSets.cmake adds the files of isa/.
target_sources(octavo PRIVATE
  append.cpp backend.cpp dispatch.cpp pages.cpp probes.cpp rowwise.cpp step.cpp workers.cpp
  attention/driver.cpp attention/operations.cpp attention/tiling.cpp attention/workspace.cpp
  checksum.cpp sampling.cpp
  indexer/indexer.cpp indexer/top_k.cpp
  linear/driver.cpp
  recurrent/convolution.cpp recurrent/scan.cpp recurrent/tasks.cpp)

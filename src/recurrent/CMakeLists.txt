# The recurrent layers. cmake/InstructionSets.cmake adds their kernels.
target_sources(octavo PRIVATE
  plan.cpp
  step.cpp
  validate.cpp
  ../cpu/recurrent/convolution.cpp
  ../cpu/recurrent/scan.cpp)

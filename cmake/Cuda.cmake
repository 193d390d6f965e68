# Decides whether the CUDA back end is built, and sets OCTAVO_WITH_CUDA.

set(OCTAVO_CUDA_ARCHS "" CACHE STRING
  "CUDA architectures, such as 80;90;100;120, or OFF. By default, this machine's GPUs if it has nvcc")

set(architectures "${OCTAVO_CUDA_ARCHS}")
if(architectures STREQUAL "" AND NOT CMAKE_CROSSCOMPILING)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE capabilities ERROR_QUIET)
  string(REPLACE "." "" capabilities "${capabilities}")
  # The kernels need sm_80.
  string(REGEX MATCHALL "1[0-9][0-9]\n|[89][0-9]\n" architectures "${capabilities}")
  list(TRANSFORM architectures STRIP)
  list(REMOVE_DUPLICATES architectures)
  if(architectures)
    find_package(CUDAToolkit 12 QUIET)
    if(NOT CUDAToolkit_NVCC_EXECUTABLE)
      message(WARNING "There is a GPU, but no nvcc 12 or newer: building for the CPU alone")
      set(architectures "")
    endif()
  endif()
endif()

set(OCTAVO_WITH_CUDA OFF)
if(architectures)
  set(OCTAVO_WITH_CUDA ON)
  foreach(architecture IN LISTS architectures)
    if(NOT architecture GREATER_EQUAL 80)
      message(FATAL_ERROR
        "OCTAVO_CUDA_ARCHS has '${architecture}', but must be numbers from 80, such as 80;90")
    endif()
  endforeach()
  find_package(CUDAToolkit 12 REQUIRED)
  if(NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
  endif()
  set(CMAKE_CUDA_ARCHITECTURES ${architectures})
  set(CMAKE_CUDA_STANDARD 20)
  if(CMAKE_VERSION VERSION_LESS 3.25.2)  # It does not know that nvcc has C++20.
    string(APPEND CMAKE_CUDA_FLAGS " -std=c++20")
  endif()
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  enable_language(CUDA)
endif()

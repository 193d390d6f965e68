# The CUDA back end, or else absent.cpp. tests/cuda builds the same sources for an emulator.

set(runtime memory.cpp runtime.cpp)
set(sources
  attention.cpp backend.cpp indexer.cpp recurrent.cpp step.cpp support.cpp tuning.cpp
  kernels/append.cu kernels/bind.cu kernels/lists.cu kernels/merge.cu kernels/rotate.cu
  kernels/attend_64.cu kernels/attend_128.cu kernels/attend_256.cu kernels/attend_512.cu
  kernels/attend_576.cu kernels/indexer_scores.cu kernels/indexer_top_k.cu
  kernels/convolution.cu kernels/recurrent_scan.cu kernels/recurrent_schedule.cu)
set(hopper
  kernels/hopper/attend_64.cu kernels/hopper/attend_128.cu kernels/hopper/attend_256.cu
  kernels/hopper/attend_576.cu)
list(TRANSFORM hopper PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
list(TRANSFORM runtime PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
set(OCTAVO_CUDA_RUNTIME ${runtime} PARENT_SCOPE)
set(OCTAVO_CUDA_SOURCES ${sources} ${hopper} PARENT_SCOPE)

if(NOT OCTAVO_WITH_CUDA)
  target_sources(octavo PRIVATE absent.cpp)
  return()
endif()

function(add_cuda_objects target)
  add_library(${target} OBJECT ${ARGN})
  octavo_configure(${target})
  # ptxas reports every kernel that spills registers, or keeps an array in local memory.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:
    -O3 --expt-relaxed-constexpr --fmad=false -lineinfo -Xptxas=-warn-spills,-warn-lmem-usage
    $<$<BOOL:${OCTAVO_WERROR}>:--Werror=all-warnings>>)
  target_link_libraries(${target} PRIVATE CUDA::cudart_static)
  target_sources(octavo PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

add_cuda_objects(octavo_cuda ${runtime} ${sources})
list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
target_compile_definitions(octavo_cuda PRIVATE OCTAVO_CUDA_ARCHS="${architectures}"
  OCTAVO_HOPPER=$<TARGET_EXISTS:octavo_hopper>)
if(90 IN_LIST CMAKE_CUDA_ARCHITECTURES)
  add_cuda_objects(octavo_hopper ${hopper})
  # Only sm_90a has wgmma, and older versions of CMake do not know that name.
  set_target_properties(octavo_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(octavo_hopper PRIVATE -gencode=arch=compute_90a,code=sm_90a)
endif()
# The static runtime looks for the driver only when it is first called.
target_link_libraries(octavo PRIVATE CUDA::cudart_static)

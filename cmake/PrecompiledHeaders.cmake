# Most of a small file's compile time goes to these headers. ccache cannot share such objects with
# other builds, so this is for the builds that share none: under sanitizers, and for another processor.

function(octavo_precompile target)
  set(headers algorithm array cmath functional optional span sstream string variant vector ${ARGN})
  list(TRANSFORM headers REPLACE ".+" "$<$<COMPILE_LANGUAGE:CXX>:<\\0$<ANGLE-R>>")
  if(OCTAVO_BUILD_TESTS AND (OCTAVO_SANITIZE OR CMAKE_CROSSCOMPILING))
    target_precompile_headers(${target} PRIVATE ${headers})
  endif()
endfunction()

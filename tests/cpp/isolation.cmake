# Fails if OBJECT, compiled with the flags of ISA, exports code outside that ISA's namespace. The
# linker could hand such a function to callers on a processor that cannot run it.
execute_process(COMMAND ${NM} --defined-only --extern-only ${OBJECT}
  OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(LENGTH ${ISA} length)
if(NOT symbols MATCHES "6octavo3cpu${length}${ISA}")
  message(FATAL_ERROR "${OBJECT} has no symbol in octavo::cpu::${ISA}")
endif()
string(REGEX MATCHALL " [TW] [^\n]+" functions "${symbols}")
list(FILTER functions EXCLUDE REGEX "6octavo3cpu${length}${ISA}|__clang_call_terminate")
if(functions)
  message(FATAL_ERROR "${OBJECT} exports code outside its namespace: ${functions}")
endif()

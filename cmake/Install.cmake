# The libraries, their headers, and the files that find_package(octavo) and pkg-config read. The tree
# is relocatable.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/octavo)
configure_file(cmake/octavo-config.cmake.in octavo-config.cmake @ONLY)
write_basic_package_version_file(octavo-config-version.cmake COMPATIBILITY SameMinorVersion)

cmake_path(RELATIVE_PATH CMAKE_INSTALL_PREFIX
  BASE_DIRECTORY ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig OUTPUT_VARIABLE pc_to_prefix)
cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_INCLUDEDIR
  BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX} OUTPUT_VARIABLE prefix_to_include)
configure_file(cmake/octavo.pc.in octavo.pc @ONLY)

install(TARGETS octavo EXPORT octavo-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS octavo_c EXPORT octavo-c-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/octavo TYPE INCLUDE)
install(EXPORT octavo-targets NAMESPACE octavo:: DESTINATION ${package_dir})
install(EXPORT octavo-c-targets NAMESPACE octavo:: DESTINATION ${package_dir})
install(FILES
  ${PROJECT_BINARY_DIR}/octavo-config.cmake ${PROJECT_BINARY_DIR}/octavo-config-version.cmake
  DESTINATION ${package_dir})
install(FILES ${PROJECT_BINARY_DIR}/octavo.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
install(FILES LICENSE TYPE DOC)

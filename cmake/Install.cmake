# The library, its headers, and the files that find_package(octavo) reads. The tree is relocatable.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/octavo)
configure_file(cmake/octavo-config.cmake.in octavo-config.cmake @ONLY)
write_basic_package_version_file(octavo-config-version.cmake COMPATIBILITY SameMinorVersion)

install(TARGETS octavo EXPORT octavo-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/octavo TYPE INCLUDE)
install(EXPORT octavo-targets NAMESPACE octavo:: DESTINATION ${package_dir})
install(FILES
  ${PROJECT_BINARY_DIR}/octavo-config.cmake ${PROJECT_BINARY_DIR}/octavo-config-version.cmake
  DESTINATION ${package_dir})
install(FILES LICENSE TYPE DOC)

cmake_minimum_required(VERSION 3.21)
project(ebbtide LANGUAGES CXX)

option(EBBTIDE_PACKAGE "Build the preload library and the Python module" ON)
option(EBBTIDE_TESTS "Build the core's tests, which need doctest but not Python" OFF)
set(EBBTIDE_CODEC_SOURCES "" CACHE PATH
  "What scripts/fetch_codecs.py made, to compile lz4 and zstd in and not load the system's")
set(EBBTIDE_SANITIZE "" CACHE STRING "Sanitizers for the tests: address,undefined or thread")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

if(EBBTIDE_SANITIZE)
  add_compile_options(
    -fsanitize=${EBBTIDE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g)
  add_link_options(-fsanitize=${EBBTIDE_SANITIZE})
endif()

find_package(Threads REQUIRED)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} native/*.cpp)
list(FILTER core_sources EXCLUDE REGEX "^native/(preload|bindings|c_api)/")
add_library(ebbtide_core STATIC ${core_sources})
target_include_directories(ebbtide_core PUBLIC native)
target_compile_options(ebbtide_core
  PUBLIC -O2 -Wall -Wextra -ffunction-sections -fdata-sections
  PRIVATE -fno-exceptions)
target_link_libraries(ebbtide_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

if(EBBTIDE_CODEC_SOURCES)
  enable_language(C)
  add_library(ebbtide_codecs STATIC ${EBBTIDE_CODEC_SOURCES}/lz4.c ${EBBTIDE_CODEC_SOURCES}/zstd.c)
  # Only zstd's fastest level is used.
  foreach(strategy DFAST GREEDY LAZY LAZY2 BTLAZY2 BTOPT BTULTRA)
    target_compile_definitions(ebbtide_codecs PRIVATE ZSTD_EXCLUDE_${strategy}_BLOCK_COMPRESSOR)
  endforeach()
  target_compile_options(ebbtide_codecs PRIVATE -ffunction-sections -fdata-sections)
  target_link_libraries(ebbtide_core PRIVATE ebbtide_codecs)
  set_source_files_properties(native/storage/codecs.cpp
    PROPERTIES COMPILE_DEFINITIONS EBBTIDE_CODECS_BUILT_IN)
  install(FILES ${EBBTIDE_CODEC_SOURCES}/LICENSE.lz4 ${EBBTIDE_CODEC_SOURCES}/LICENSE.zstd
    DESTINATION ${SKBUILD_METADATA_DIR}/licenses)
endif()

if(EBBTIDE_PACKAGE)
  # This library is loaded into any program, so it needs only libc, and nothing in it may
  # allocate or bind a symbol lazily while it serves a fault.
  file(GLOB_RECURSE preload_sources CONFIGURE_DEPENDS native/preload/*.cpp)
  add_library(ebbtide SHARED ${preload_sources})
  set(no_builtins malloc calloc realloc free aligned_alloc posix_memalign)
  list(TRANSFORM no_builtins PREPEND -fno-builtin-)
  target_compile_options(ebbtide PRIVATE
    -fno-exceptions -ftls-model=initial-exec -U_FORTIFY_SOURCE ${no_builtins})
  target_link_libraries(ebbtide PRIVATE ebbtide_core)
  set(exports ${PROJECT_SOURCE_DIR}/native/preload/exports.map)
  set_target_properties(ebbtide PROPERTIES LINK_DEPENDS ${exports})
  # Hooks call one another, never the program's own. Before glibc 2.34, librt has some of their next.
  target_link_options(ebbtide PRIVATE
    -static-libstdc++ -static-libgcc LINKER:--version-script=${exports}
    LINKER:-Bsymbolic-functions LINKER:--push-state,--no-as-needed,-lrt,--pop-state
    LINKER:-z,now LINKER:-z,defs LINKER:--as-needed LINKER:--exclude-libs,ALL LINKER:--gc-sections)

  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  find_package(nanobind CONFIG REQUIRED)
  # The others rely on the GIL, so a free-threaded Python turns it on as it imports them.
  set(threading_of_core FREE_THREADED)
  set(threading_of_placement FREE_THREADED)
  # A module for each folder, so that the launcher loads only what it needs.
  file(GLOB binding_folders CONFIGURE_DEPENDS LIST_DIRECTORIES true native/bindings/*)
  foreach(folder IN LISTS binding_folders)
    cmake_path(GET folder FILENAME name)
    file(GLOB binding_sources CONFIGURE_DEPENDS ${folder}/*.cpp)
    if(binding_sources)
      nanobind_add_module(_${name} NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE
        STABLE_ABI ${threading_of_${name}} ${binding_sources})
      target_link_options(_${name} PRIVATE LINKER:--exclude-libs,ALL LINKER:--gc-sections)
      target_link_libraries(_${name} PRIVATE ebbtide_core)
      install(TARGETS _${name} LIBRARY DESTINATION ebbtide)
    endif()
  endforeach()

  install(TARGETS ebbtide LIBRARY DESTINATION ebbtide)

  # The C interface brings its own C++ library, so that it suits a program built with any other.
  file(GLOB c_api_sources CONFIGURE_DEPENDS native/c_api/*.cpp)
  add_library(ebbtide_device SHARED ${c_api_sources})
  target_compile_options(ebbtide_device PRIVATE -fno-exceptions)
  target_link_libraries(ebbtide_device PRIVATE ebbtide_core)
  set(c_api_exports ${PROJECT_SOURCE_DIR}/native/c_api/exports.map)
  set_target_properties(ebbtide_device PROPERTIES LINK_DEPENDS ${c_api_exports})
  target_link_options(ebbtide_device PRIVATE -static-libstdc++ -static-libgcc
    LINKER:--version-script=${c_api_exports} LINKER:-z,defs LINKER:--gc-sections)
  install(TARGETS ebbtide_device LIBRARY DESTINATION ebbtide/c_api)
  install(FILES native/c_api/ebbtide.h DESTINATION ebbtide/c_api)
endif()

if(EBBTIDE_TESTS)
  find_path(DOCTEST_INCLUDE_DIR doctest/doctest.h)
  if(NOT DOCTEST_INCLUDE_DIR)
    message(FATAL_ERROR "The native tests need doctest/doctest.h: install doctest-dev (Debian) "
                        "or doctest-devel (Fedora), or set CMAKE_PREFIX_PATH to where it is.")
  endif()
  file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS tests/native/*.cpp)
  add_executable(ebbtide_tests ${test_sources})
  target_include_directories(ebbtide_tests SYSTEM PRIVATE ${DOCTEST_INCLUDE_DIR})
  target_include_directories(ebbtide_tests PRIVATE tests/native)
  target_compile_options(ebbtide_tests PRIVATE -g)
  # Parsing these is most of the compiler's work.
  foreach(target ebbtide_core ebbtide_tests)
    target_precompile_headers(${target} PRIVATE <algorithm> <atomic> <bitset> <mutex> <optional> <span>)
  endforeach()
  target_link_libraries(ebbtide_tests PRIVATE ebbtide_core)
endif()

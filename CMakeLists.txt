cmake_minimum_required(VERSION 3.24)
project(fusedopt LANGUAGES CXX)

set(FUSEDOPT_RULES core CACHE STRING "Whose kernels to ship: core, all, or further optimizers' names")
set(FUSEDOPT_CUDA AUTO CACHE STRING "Ship CUDA kernels: ON, OFF, or AUTO for where the GPUs are known")
option(FUSEDOPT_WERROR "Treat compiler warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${FUSEDOPT_WERROR})

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

include_directories(csrc)
add_compile_options(-Wall -Wextra)

include(cmake/find_nvcc.cmake)
if(FUSEDOPT_NVCC_USABLE)
  include(cmake/architectures.cmake)
endif()

# The libraries of kernels. cmake/list_libraries.py writes their sources, and a call of one of these
# two functions for each. A name has a digest of the sources, and the remaining arguments are flags.

add_custom_target(libraries ALL)

function(ship_cpu_library name)
  add_library(${name} MODULE ${CMAKE_BINARY_DIR}/sources/${name}.cpp)
  set_target_properties(${name} PROPERTIES PREFIX "")
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_options(${name} PRIVATE ${ARGN})
  add_dependencies(libraries ${name})
  install(TARGETS ${name} DESTINATION libraries)
endfunction()

function(ship_cuda_library name)
  if(NOT FUSEDOPT_GENCODE)
    return()
  endif()
  set(folder ${CMAKE_BINARY_DIR}/cuda/${name})
  file(MAKE_DIRECTORY ${folder})
  if(FUSEDOPT_WERROR)
    list(APPEND ARGN --Werror=all-warnings)
  endif()
  # fusedopt/backends/native/nvrtc.py explains the archive.
  add_custom_command(OUTPUT ${name}.zip WORKING_DIRECTORY ${folder} VERBATIM
    COMMAND ${FUSEDOPT_NVCC} -ptx -arch=${FUSEDOPT_PTX_ARCHITECTURE} ${ARGN}
      -I${PROJECT_SOURCE_DIR}/csrc ${CMAKE_BINARY_DIR}/sources/${name}.cu -o kernels.ptx
    COMMAND ${FUSEDOPT_NVCC} -fatbin ${FUSEDOPT_GENCODE} --fmad=false kernels.ptx -o code
    COMMAND ${CMAKE_COMMAND} -E rename kernels.ptx ptx
    COMMAND ${CMAKE_COMMAND} -E copy ${CMAKE_BINARY_DIR}/sources/${name}.cu source
    COMMAND ${CMAKE_COMMAND} -E tar cf ${CMAKE_BINARY_DIR}/${name}.zip --format=zip code ptx source
    COMMENT "Building CUDA library ${name}")
  add_custom_target(${name} DEPENDS ${name}.zip)
  add_dependencies(libraries ${name})
  install(FILES ${CMAKE_BINARY_DIR}/${name}.zip DESTINATION libraries)
endfunction()

file(GLOB sources_of_names CONFIGURE_DEPENDS csrc/core/* csrc/cpu/* csrc/cuda/* csrc/generated/*)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
  ${sources_of_names} cmake/list_libraries.py fusedopt/backends/native/library.py)
execute_process(COMMAND_ERROR_IS_FATAL ANY
  COMMAND ${Python_EXECUTABLE} -B ${PROJECT_SOURCE_DIR}/cmake/list_libraries.py
    ${CMAKE_BINARY_DIR} ${CMAKE_SYSTEM_PROCESSOR} "${FUSEDOPT_RULES}")
include(${CMAKE_BINARY_DIR}/libraries.cmake)

# The module, which loads those libraries and any that are compiled later.

pybind11_add_module(_native NO_EXTRAS
  csrc/host/module.cpp csrc/host/inputs.cpp csrc/host/cpu_engine.cpp csrc/host/cuda_engine.cpp)
target_compile_definitions(_native PRIVATE FUSEDOPT_INTERFACE_DIGEST="${FUSEDOPT_INTERFACE_DIGEST}")
# These come after the user's CXXFLAGS, which therefore cannot make the folds inexact.
target_compile_options(_native PRIVATE -fno-fast-math -ffp-contract=off -fno-math-errno)
# With a fast-math flag, some compilers link in code that makes the process flush denormals.
target_link_options(_native PRIVATE -O2 -fno-fast-math -fno-unsafe-math-optimizations)
target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
install(TARGETS _native DESTINATION .)

# A library that is compiled at its first use needs the headers.
install(DIRECTORY csrc/core csrc/cpu csrc/cuda DESTINATION csrc COMPONENT headers EXCLUDE_FROM_ALL)
install(FILES csrc/generated/layout.h DESTINATION csrc/generated COMPONENT headers EXCLUDE_FROM_ALL)

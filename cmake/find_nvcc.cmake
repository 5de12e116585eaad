# Sets FUSEDOPT_NVCC_USABLE, and FUSEDOPT_NVCC to its path.
# With FUSEDOPT_CUDA=ON a missing or old nvcc is an error; with AUTO the build goes on without it.

set(FUSEDOPT_NVCC_USABLE OFF)
if(NOT FUSEDOPT_CUDA)
  return()
endif()

macro(give_up reason)
  if(FUSEDOPT_CUDA STREQUAL "AUTO")
    message(STATUS "${reason}, so NVRTC will compile the CUDA kernels at their first use.")
    return()
  endif()
  message(FATAL_ERROR "FUSEDOPT_CUDA is on, but ${reason}.")
endmacro()

find_program(FUSEDOPT_NVCC NAMES ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX} nvcc
  HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(NOT FUSEDOPT_NVCC)
  give_up("nvcc was not found")
endif()

# Kernel arguments beyond 4 KB need 12.1.
execute_process(COMMAND ${FUSEDOPT_NVCC} --version OUTPUT_VARIABLE nvcc_banner)
string(REGEX MATCH "release ([0-9.]+)" nvcc_release "${nvcc_banner}")
if(NOT nvcc_release OR CMAKE_MATCH_1 VERSION_LESS 12.1)
  give_up("${FUSEDOPT_NVCC} is not nvcc 12.1 or newer")
endif()

set(FUSEDOPT_NVCC_USABLE ON)

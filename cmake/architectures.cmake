# Sets FUSEDOPT_GENCODE, nvcc's flag for the GPUs to build for, and FUSEDOPT_PTX_ARCHITECTURE. It
# sets neither if nothing says which GPUs those are, and nobody has insisted on CUDA kernels.
#
# All the machine code is assembled from one PTX, of the oldest architecture. The kernels need
# nothing newer, it takes a third of the time, and so the PTX that the tests execute is the source
# of what every GPU runs.

set(wanted "$ENV{TORCH_CUDA_ARCH_LIST}")

# CMake's own way of naming GPUs comes first. There, 90 means what 9.0+PTX does here.
if(NOT CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}")
endif()
if(CMAKE_CUDA_ARCHITECTURES)
  set(wanted ${CMAKE_CUDA_ARCHITECTURES})
  list(TRANSFORM wanted REPLACE "^([0-9]+)([0-9])[af]?-real$" "\\1.\\2")
  list(TRANSFORM wanted REPLACE "^([0-9]+)([0-9])[af]?(-virtual)?$" "\\1.\\2+PTX")
endif()

set(usual "7.5;8.0;9.0;10.0;12.0+PTX")
if(wanted MATCHES "^all(-major)?$")
  set(wanted ${usual})
elseif(NOT wanted OR wanted STREQUAL "native")
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE visible ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" visible "${visible}")
  list(TRANSFORM visible APPEND +PTX)
  if(visible)
    set(wanted ${visible})
  elseif(wanted)
    message(WARNING "TORCH_CUDA_ARCH_LIST is 'native', but nvidia-smi finds no GPU. "
      "Building for the default list.")
    set(wanted ${usual})
  elseif(FUSEDOPT_CUDA STREQUAL "AUTO")
    message(STATUS "No GPU is visible, so NVRTC will compile the CUDA kernels at their first use.")
    return()
  else()
    set(wanted ${usual})
  endif()
endif()

# These are the names that torch knows. A name comes before any shorter name that it contains.
foreach(family
    Kepler+Tesla=3.7 Kepler=3.5+PTX Maxwell+Tegra=5.3 "Maxwell=5.0 5.2+PTX" "Pascal=6.0 6.1+PTX"
    Volta+Tegra=7.2 Volta=7.0+PTX Turing=7.5+PTX Ampere+Tegra=8.7 "Ampere=8.0 8.6+PTX" Ada=8.9+PTX
    Hopper=9.0+PTX Blackwell+Tegra=11.0 "Blackwell=10.0 10.3 12.0 12.1+PTX")
  string(REPLACE "=" ";" family ${family})
  list(POP_FRONT family name)
  string(REPLACE ${name} "${family}" wanted "${wanted}")
endforeach()
string(REGEX MATCHALL "[^ ;,]+" wanted "${wanted}")

execute_process(COMMAND ${FUSEDOPT_NVCC} --list-gpu-code OUTPUT_VARIABLE known_codes)
foreach(entry IN LISTS wanted)
  if(NOT entry MATCHES "^([0-9]+)\\.([0-9])[af]?(\\+PTX)*$")
    message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST has '${entry}'; write a list such as '8.0;9.0+PTX'.")
  endif()
  set(number ${CMAKE_MATCH_1}${CMAKE_MATCH_2})
  if(CMAKE_MATCH_3)
    set(keep_ptx ON)
  endif()
  # Kernel arguments beyond 4 KB need sm_70.
  if(number GREATER_EQUAL 70 AND known_codes MATCHES "sm_${number}\n")
    list(APPEND numbers ${number})
  else()
    message(WARNING "Leaving out sm_${number}, for which this nvcc cannot build the kernels.")
  endif()
endforeach()
if(NOT numbers AND visible AND FUSEDOPT_CUDA STREQUAL "AUTO")
  return()
elseif(NOT numbers)
  message(FATAL_ERROR "This nvcc can build the kernels for none of TORCH_CUDA_ARCH_LIST.")
endif()

list(REMOVE_DUPLICATES numbers)
list(SORT numbers COMPARE NATURAL)
list(GET numbers 0 oldest)
list(TRANSFORM numbers PREPEND sm_ OUTPUT_VARIABLE codes)
if(keep_ptx)
  list(APPEND codes compute_${oldest})
endif()
list(JOIN codes "," codes)
set(FUSEDOPT_GENCODE "--generate-code=arch=compute_${oldest},code=[${codes}]")
set(FUSEDOPT_PTX_ARCHITECTURE compute_${oldest})

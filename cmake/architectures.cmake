# Sets FUSEDOPT_GENCODE, nvcc's flag for the GPUs to build for; or nothing, if the user has chosen
# in CMake's own way.
#
# All the machine code is assembled from one PTX, of the oldest architecture. The kernels need
# nothing newer, it takes a third of the time, and so the PTX that the tests execute is the source
# of what every GPU runs.

if(CMAKE_CUDA_ARCHITECTURES OR DEFINED ENV{CUDAARCHS})
  return()
endif()

set(wanted "$ENV{TORCH_CUDA_ARCH_LIST}")
if(NOT wanted)
  set(wanted "7.5;8.0;9.0;10.0;12.0+PTX")
endif()
foreach(family Volta=7.0 Turing=7.5 "Ampere=8.0 8.6" Ada=8.9 Hopper=9.0 "Blackwell=10.0 12.0")
  string(REPLACE "=" ";" family ${family})
  list(POP_FRONT family name)
  string(REPLACE ${name} "${family}+PTX" wanted "${wanted}")
endforeach()
string(REGEX MATCHALL "[^ ;,]+" wanted "${wanted}")

execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known_codes)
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
if(NOT numbers)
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
set(CMAKE_CUDA_ARCHITECTURES OFF)

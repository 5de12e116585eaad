// The kernels that a CUDA library exports. Its generated source defines `Formats`, a list of one,
// and then expands these macros. host/cuda_engine.cpp launches the kernels.
#pragma once

#include "cuda/multi_tensor_apply.cuh"

#define FUSEDOPT_STAGE_KERNELS(Stage, per_tensor_name, elementwise_name)                \
  extern "C" __global__ void per_tensor_name(const __grid_constant__ KernelArgs args) { \
    for_each_tensor<Stage>(args);                                                       \
  }                                                                                     \
  extern "C" __global__ void __launch_bounds__(kThreads, kLeastBlocks<Stage>)           \
      elementwise_name(const __grid_constant__ KernelArgs args, Slices slices) {        \
    elementwise<Stage>(Formats{}, args, slices);                                        \
  }

#define FUSEDOPT_SLAB_KERNEL(name, ...)                                                     \
  extern "C" __global__ void __launch_bounds__(kThreads, kLeastSlabBlocksPerMultiprocessor) \
      name(const __grid_constant__ KernelArgs args, SlabPass pass) {                        \
    walk_slab<__VA_ARGS__>(Formats{}, args, pass);                                          \
  }

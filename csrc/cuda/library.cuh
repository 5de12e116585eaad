// The kernels that a CUDA library exports. Its generated source defines `Formats`, a list of one,
// and then expands these macros. host/cuda_engine.cpp launches the kernels.
#pragma once

#include "cuda/multi_tensor_apply.cuh"

#define FUSEDOPT_STAGE_KERNELS(Stage, prologue_name, sweep_name)                  \
  extern "C" __global__ void prologue_name(const __grid_constant__ Frame frame) { \
    prologues<Stage>(frame);                                                      \
  }                                                                               \
  extern "C" __global__ void __launch_bounds__(kThreads, kLeastBlocks<Stage>)     \
      sweep_name(const __grid_constant__ Frame frame, Slices slices) {            \
    sweep<Stage>(Formats{}, frame, slices);                                       \
  }

#define FUSEDOPT_SLAB_KERNEL(name, ...)                                                     \
  extern "C" __global__ void __launch_bounds__(kThreads, kLeastSlabBlocksPerMultiprocessor) \
      name(const __grid_constant__ Frame frame, SlabPass pass) {                            \
    sweep_slab<__VA_ARGS__>(Formats{}, frame, pass);                                        \
  }

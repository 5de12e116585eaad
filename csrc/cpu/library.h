// The kernels that a CPU library exports. Its generated source defines `Formats`, and then expands
// these macros. Each kernel is a `CpuKernel`, and host/cpu_engine.cpp shares out its calls.
#pragma once

#include "cpu/slab.h"
#include "cpu/walks.h"

#define FUSEDOPT_KERNEL extern "C" __attribute__((visibility("default"))) void

#define FUSEDOPT_STAGE_KERNELS(Stage, per_tensor_name, elementwise_name)                           \
  FUSEDOPT_KERNEL per_tensor_name(const KernelArgs& args, const SlabPass&, int64_t row, int64_t) { \
    run_per_tensor<Stage>(args, row);                                                              \
  }                                                                                                \
  FUSEDOPT_KERNEL elementwise_name(const KernelArgs& args, const SlabPass&, int64_t row,           \
                                   int64_t number) {                                               \
    walk<Stage, Formats>(args, row, number);                                                       \
  }

#define FUSEDOPT_SLAB_KERNEL(name, ...)                                           \
  FUSEDOPT_KERNEL name(const KernelArgs& args, const SlabPass& pass, int64_t row, \
                       int64_t number) {                                          \
    walk_slab<Formats, __VA_ARGS__>(args, pass, row, number);                     \
  }

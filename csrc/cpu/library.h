// The kernels that a CPU library exports. Its generated source defines `Formats`, and then expands
// these macros. Each kernel is a `CpuKernel`, and host/cpu_engine.cpp shares out its calls.
#pragma once

#include "cpu/slab.h"
#include "cpu/walks.h"

#define FUSEDOPT_KERNEL extern "C" __attribute__((visibility("default"))) void

#define FUSEDOPT_STAGE_KERNELS(Stage, prologue_name, sweep_name)                                 \
  FUSEDOPT_KERNEL prologue_name(const Frame& frame, const SlabPass&, int64_t row, int64_t) {     \
    run_prologue<Stage>(frame, row);                                                             \
  }                                                                                              \
  FUSEDOPT_KERNEL sweep_name(const Frame& frame, const SlabPass&, int64_t row, int64_t number) { \
    walk<Stage, Formats>(frame, row, number);                                                    \
  }

#define FUSEDOPT_SLAB_KERNEL(name, ...)                                                         \
  FUSEDOPT_KERNEL name(const Frame& frame, const SlabPass& pass, int64_t row, int64_t number) { \
    walk_slab<Formats, __VA_ARGS__>(frame, pass, row, number);                                  \
  }

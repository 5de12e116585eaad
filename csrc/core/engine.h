// What an engine offers to Python. `Target` says where kernels run: a thread count, or a stream.
#pragma once

#include "core/table.h"

namespace fusedopt {

template <class Target>
struct StageKernels {
  const char* id;
  void (*prologue)(const Frame&, Target);
  void (*sweep)(const Frame&, Target);
};

// One kernel runs every pass of a program. It has the id of the program's last stage.
template <class Target>
struct SlabKernel {
  const char* id;
  void (*run)(const Frame&, SlabPass, Target);
};

// Words on the host, which the caller may free as soon as the upload returns.
struct HostWords {
  const int64_t* words;
  // What the destination holds from the last step, or null.
  const int64_t* previous;
  int64_t count;
};

template <class Target>
struct Engine {
  const StageKernels<Target>* stages;
  int stage_count;
  const SlabKernel<Target>* slab_kernels;
  int slab_kernel_count;
  void (*upload)(HostWords, int64_t* destination, Target);
  void (*fold)(const Frame&, Fold, Target);
  void (*fold_lines)(const Frame&, LineFold, Target);
  void (*grad_status)(const GradStatusInputs&, Target);
};

}  // namespace fusedopt

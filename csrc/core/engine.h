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

// The kernel that interprets all slab passes of one program. `id` is that of the program's last
// stage, because a program that tracks norms shares its first stages with the one that does not.
template <class Target>
struct SlabKernel {
  const char* id;
  void (*run)(const Frame&, SlabPass, Target);
};

// The tables to upload, in host memory. The caller may free them as soon as the upload returns.
struct HostWords {
  const int64_t* words;
  // The words that the destination still holds from the last step, or null for a new workspace.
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

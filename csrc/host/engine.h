// An engine runs the kernels of compiled libraries on one device, and has those kernels that are
// the same for every program.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/table.h"

namespace fusedopt {

// A function's address on the CPU, and the driver's handle on a GPU.
using Kernel = uintptr_t;

// Where kernels run: the number of threads on the CPU, and a stream's handle on a GPU.
using Executor = uintptr_t;

// The tables to upload, in host memory. The caller may free them as soon as the upload returns.
struct HostWords {
  const int64_t* words;
  int64_t count;
};

// Failures throw std::runtime_error.
class Engine {
 public:
  virtual ~Engine() = default;

  // A thread calls this before each run of launches.
  virtual void enter() {}

  virtual void upload(HostWords, int64_t* destination, Executor) = 0;
  virtual void per_tensor(Kernel, const KernelArgs&, Executor) = 0;
  // `slice` is the number of elements for each block of a GPU, or 0 if the stage walks tiles.
  virtual void elementwise(Kernel, const KernelArgs&, int slice, Executor) = 0;
  virtual void slab_pass(Kernel, const KernelArgs&, SlabPass, Executor) = 0;
  virtual void reduce(const KernelArgs&, Reduction, Executor) = 0;
  virtual void reduce_lines(const KernelArgs&, LineReduction, Executor) = 0;
  virtual void grad_status(const GradStatusInputs&, Executor) = 0;
};

std::shared_ptr<Engine> cpu_engine();

// The instruction sets whose libraries this CPU can run, widest first.
std::vector<std::string> instruction_sets();

// No launch allocates, copies memory or synchronises, so all of them may be captured in a graph.
class CudaEngine : public Engine {
 public:
  // `driver` names the driver's shared library.
  static std::shared_ptr<CudaEngine> open(const std::string& driver, int device);

  // The device's compute capability, such as 90.
  virtual int architecture() = 0;

  // Loads a cubin, a fatbin or PTX for good, and returns the library's handle. Throws
  // std::invalid_argument if this device or its driver cannot run that code.
  virtual uintptr_t load(const std::string& code) = 0;
  virtual Kernel kernel(uintptr_t library, const std::string& name) = 0;

  // Call this before the first launch, with a library that has the kernels of cuda/common.cuh.
  virtual void use_common_kernels(uintptr_t library) = 0;
};

}  // namespace fusedopt

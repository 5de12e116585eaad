// Puts kernels and torch's operations on the streams.
//
// Work that Python carries out is a job, which this file knows only by its number. torch's
// operations are jobs, and so are the kernels that kernels.py has defined.

#include <cuda.h>

#include <cstring>
#include <unordered_map>

#include "devices.h"
#include "scheduler.h"

using namespace gpusim;

namespace {

// A function of runtime.py.
using RunJob = void(int64_t job, const char* payload, int64_t payload_bytes);

struct DefinedKernel {
  int64_t job;
  std::vector<int> parameter_bytes;
};

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  void* stream;
};

// This is never destroyed, because libraries unregister their kernels as the process ends.
struct Kernels {
  RunJob* run_job;
  // A kernel's handle is the host function that nvcc made for it, or the driver's handle.
  std::unordered_map<const void*, const char*> names;
  std::unordered_map<const void*, DefinedKernel> defined;
  // The handle of each kernel of a library.
  std::map<std::pair<CUlibrary, std::string>, char> in_libraries;
}& kernels = *new Kernels;

// What `kernel<<<...>>>` passes on to cudaLaunchKernel.
thread_local Configuration pushed;

const DefinedKernel* defined_kernel(const void* handle) {
  const Lock lock = lock_simulator();
  const auto found = kernels.defined.find(handle);
  return found == kernels.defined.end() ? nullptr : &found->second;
}

const char* name_of(const void* handle) {
  const Lock lock = lock_simulator();
  const auto found = kernels.names.find(handle);
  return found == kernels.names.end() ? "with no name" : found->second;
}

// As in CUDA, the arguments are copied at the launch. The job gets the launch's shape and them.
cudaError_t launch(const void* handle, dim3 grid, dim3 block, size_t shared_bytes, void** arguments,
                   cudaStream_t stream_handle) {
  const DefinedKernel* const kernel = defined_kernel(handle);
  if (!kernel) return unsupported(std::string("the PTX of the kernel ") + name_of(handle));
  if (grid.x == 0 || grid.x > INT32_MAX || grid.y == 0 || grid.y > 65535 || block.x > 1024) {
    return fail(cudaErrorInvalidConfiguration, "invalid configuration argument");
  }
  if (grid.z * block.y * block.z != 1) return unsupported("grids and blocks of this shape");
  const unsigned shape[] = {grid.x, grid.y, block.x, unsigned(shared_bytes)};
  std::string payload(reinterpret_cast<const char*>(shape), sizeof shape);
  for (const int bytes : kernel->parameter_bytes) {
    payload.append(static_cast<const char*>(*arguments++), bytes);
  }
  const auto run = [job = kernel->job, payload] {
    kernels.run_job(job, payload.data(), payload.size());
  };
  Lock lock = lock_simulator();
  Stream* const stream = stream_of(stream_handle);
  if (stream->device != current_device) {
    return fail(cudaErrorInvalidResourceHandle, "the stream belongs to another device");
  }
  return enqueue(lock, stream, {run, true});
}

}  // namespace

extern "C" {

void gpusim_connect(RunJob* run_job) { kernels.run_job = run_job; }

// A null `handle` is the default stream of `device`, which need not be the current one.
cudaError_t gpusim_enqueue_job(int64_t job, int device, cudaStream_t handle, bool* is_captured) {
  Lock lock = lock_simulator();
  Stream* const stream = handle ? handle : all_streams()[device];
  *is_captured = stream->capture != nullptr;
  return enqueue(lock, stream, {[job] { kernels.run_job(job, nullptr, 0); }});
}

void gpusim_define_kernel(const void* handle, int64_t job, const int* parameter_bytes, int count) {
  const Lock lock = lock_simulator();
  kernels.defined[handle] = {job, {parameter_bytes, parameter_bytes + count}};
}

// The calls in the host code that nvcc generates. CUDA's crt/host_runtime.h declares them.

void** __cudaRegisterFatBinary(void* binary) { return static_cast<void**>(binary); }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}
char __cudaInitModule(void**) { return true; }

void __cudaRegisterFunction(void**, const void* host_function, char*, const char* name) {
  const Lock lock = lock_simulator();
  kernels.names[host_function] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
  pushed = {grid, block, shared_bytes, stream};
  return cudaSuccess;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes,
                                       void** stream) {
  *grid = pushed.grid, *block = pushed.block;
  *shared_bytes = pushed.shared_bytes, *stream = pushed.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** handle, const void* host_function) {
  *handle = host_function;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->binaryVersion = 90;
  return cudaSuccess;
}

// If torch launches a kernel, operations.py has missed an operation. The launch then fails with the
// kernel's name.
cudaError_t cudaLaunchKernel(const void* handle, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  return launch(handle, grid, block, shared_bytes, arguments, stream);
}

cudaError_t __cudaLaunchKernel(const void* handle, dim3 grid, dim3 block, void** arguments,
                               size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(handle, grid, block, arguments, shared_bytes, stream);
}

// The driver's calls, by which Triton loads and launches. Its machine code is ignored: kernels.py
// defines each function by its PTX as soon as Triton has loaded it.

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  *module = reinterpret_cast<CUmodule>(1);
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

// The handle only has to differ from every other.
CUresult cuModuleGetFunction(CUfunction* handle, CUmodule, const char*) {
  *handle = reinterpret_cast<CUfunction>(new char);
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* launch, CUfunction handle, void** arguments,
                          void**) {
  const dim3 grid(launch->gridDimX, launch->gridDimY, launch->gridDimZ);
  const dim3 block(launch->blockDimX, launch->blockDimY, launch->blockDimZ);
  return CUresult(
      ::launch(handle, grid, block, launch->sharedMemBytes, arguments, launch->hStream));
}

// The driver's calls by which fusedopt loads and launches.

CUresult cuLibraryLoadData(CUlibrary* library, const void* code, CUjit_option*, void**, unsigned,
                           CUlibraryOption*, void**, unsigned) {
  // A cubin, a fatbin and PTX start like this.
  for (const char* start : {"\177ELF", "\x50\xED\x55\xBA", "//"}) {
    if (std::memcmp(code, start, std::strlen(start)) != 0) continue;
    *library = reinterpret_cast<CUlibrary>(new char);
    return CUDA_SUCCESS;
  }
  return CUresult(fail(cudaErrorInvalidKernelImage, "device kernel image is invalid"));
}

CUresult cuLibraryGetModule(CUmodule* module, CUlibrary) { return cuModuleLoadData(module, ""); }

CUresult cuLibraryGetKernel(CUkernel* handle, CUlibrary library, const char* name) {
  const Lock lock = lock_simulator();
  *handle = reinterpret_cast<CUkernel>(&kernels.in_libraries[{library, name}]);
  return CUDA_SUCCESS;
}

CUresult cuKernelGetFunction(CUfunction* function, CUkernel handle) {
  *function = reinterpret_cast<CUfunction>(handle);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction handle, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** arguments, void**) {
  const dim3 grid(grid_x, grid_y, grid_z), block(block_x, block_y, block_z);
  return CUresult(launch(handle, grid, block, shared_bytes, arguments, stream));
}

}  // extern "C"

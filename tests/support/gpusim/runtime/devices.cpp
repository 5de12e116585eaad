// Errors, versions, and what the devices say about themselves.

#include "devices.h"

#include <cuda.h>
#include <dlfcn.h>

#include <cstring>
#include <utility>

#include "memory.h"
#include "scheduler.h"

namespace gpusim {
namespace {

// An H100's figures, so that Triton compiles for sm_90.
constexpr int kMajor = 9, kMultiprocessors = 132, kWarpSize = 32, kMostThreadsPerBlock = 1024;
// The PTX interpreter has no more than this.
constexpr int kSharedBytes = 48 << 10;

thread_local cudaError_t last_error = cudaSuccess;
thread_local std::string last_reason;

}  // namespace

thread_local int current_device = 0;

cudaError_t fail(cudaError_t error, std::string reason) {
  last_reason = std::move(reason);
  return last_error = error;
}

cudaError_t unsupported(const std::string& feature) {
  return fail(cudaErrorNotSupported, "the simulated GPU lacks " + feature);
}

}  // namespace gpusim

using namespace gpusim;

extern "C" {

// build.py defines every call that this folder leaves out as a call of one of these two functions.
int gpusim_missing_runtime_call(const char* call) { return unsupported(call); }

// The driver's calls leave the runtime's last error alone. torch tries some that may be absent, and
// would otherwise blame a later call.
int gpusim_missing_driver_call(const char* call) {
  const cudaError_t earlier = last_error;
  unsupported(call);
  last_error = earlier;
  return CUDA_ERROR_NOT_SUPPORTED;
}

const char* cudaGetErrorString(cudaError_t) { return last_reason.c_str(); }
const char* cudaGetErrorName(cudaError_t) { return "simulatedError"; }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

// Of CUDA_VISIBLE_DEVICES, only the length of the list counts.
cudaError_t cudaGetDeviceCount(int* count) {
  const char* const visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (!visible || std::strchr(visible, ',')) {
    *count = kDevices;
  } else {
    *count = *visible == '\0' ? 0 : 1;
  }
  return *count ? cudaSuccess : fail(cudaErrorNoDevice, "no CUDA-capable device is detected");
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= kDevices) {
    return fail(cudaErrorInvalidDevice, "invalid device ordinal");
  }
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  // benchmarks/results.py knows a simulated run by the words in brackets.
  std::strcpy(properties->name, "gpusim (NOT A GPU)");
  properties->major = kMajor;
  properties->totalGlobalMem = kDeviceBytes;
  properties->multiProcessorCount = kMultiprocessors;
  properties->warpSize = kWarpSize;
  properties->maxThreadsPerBlock = kMostThreadsPerBlock;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->regsPerMultiprocessor = 65536;
  properties->sharedMemPerBlock = properties->sharedMemPerBlockOptin = kSharedBytes;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  // Every other attribute is zero.
  std::map<cudaDeviceAttr, int> attributes = {
      {cudaDevAttrComputeCapabilityMajor, kMajor},
      {cudaDevAttrMultiProcessorCount, kMultiprocessors},
      {cudaDevAttrWarpSize, kWarpSize},
      {cudaDevAttrMaxThreadsPerBlock, kMostThreadsPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, kSharedBytes},
  };
  *value = attributes[attribute];
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can_access, int, int) {
  *can_access = false;
  return cudaSuccess;
}

// The part of the driver's interface that torch and Triton use to find and describe a device.

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (status)
    *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return CUresult(cudaDriverGetVersion(version)); }
CUresult cuDeviceGetCount(int* count) { return CUresult(cudaGetDeviceCount(count)); }

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = last_reason.c_str();
  return CUDA_SUCCESS;
}

CUresult cuLogsRegisterCallback(CUlogsCallback, void*, CUlogsCallbackHandle* handle) {
  *handle = nullptr;
  return CUDA_SUCCESS;
}

CUresult cuLogsUnregisterCallback(CUlogsCallbackHandle) { return CUDA_SUCCESS; }

CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}

// The two interfaces give their attributes the same numbers.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return CUresult(cudaDeviceGetAttribute(value, cudaDeviceAttr(attribute), device));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = true;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) { return CUresult(cudaGetDevice(device)); }

// Callers only check that there is a context.
CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(uintptr_t(current_device + 1));
  return CUDA_SUCCESS;
}

}  // extern "C"

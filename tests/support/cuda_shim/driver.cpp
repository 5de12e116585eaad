// A driver in which each kernel runs as it is launched, on the host's memory. It has only the calls
// that the engine may make. A library's "code" is the path of what g++ has compiled.

#include <dlfcn.h>

#include <string>

#include "device.h"

using Handle = void*;

extern "C" {

// tests/support/shim.py reaches these through ctypes. A device of -1 stands for no context.
struct Controls {
  int64_t reversed, error, load_error, driver_lag, current_device;
  // Written by the shim.
  int64_t launches, context_changes;
} shim_controls;

int cuInit(unsigned) { return int(shim_controls.error); }

int cuDriverGetVersion(int* version) {
  *version = 13000 - int(shim_controls.driver_lag);
  return 0;
}

int cuGetErrorString(int, const char** text) {
  *text = "the shim's error";
  return 0;
}

int cuDeviceGet(int* device, int index) {
  *device = index;
  return 0;
}

int cuDeviceGetAttribute(int* value, int, int) {
  *value = 0;
  return 0;
}

int cuDevicePrimaryCtxRetain(Handle* context, int device) {
  *context = reinterpret_cast<Handle>(intptr_t(device) + 1);
  return 0;
}

int cuCtxGetDevice(int* device) {
  constexpr int kInvalidContext = 201;
  *device = int(shim_controls.current_device);
  return *device < 0 ? kInvalidContext : 0;
}

int cuCtxSetCurrent(Handle context) {
  shim_controls.current_device = reinterpret_cast<intptr_t>(context) - 1;
  shim_controls.context_changes += 1;
  return 0;
}

int cuLibraryLoadData(Handle* library, const char* path, int*, void**, unsigned, int*, void**,
                      unsigned) {
  constexpr int kInvalidImage = 200;
  *library = dlopen(path, RTLD_NOW);
  return *library ? 0 : kInvalidImage;
}

int cuLibraryGetModule(Handle*, Handle) { return int(shim_controls.load_error); }

int cuLibraryGetKernel(Handle* kernel, Handle library, const char* name) {
  constexpr int kNotFound = 500;
  *kernel = dlsym(library, (std::string("shim_") + name).c_str());
  return *kernel ? 0 : kNotFound;
}

int cuKernelGetFunction(Handle*, Handle) { return 0; }

int cuLaunchKernel(const shim::Kernel* kernel, unsigned x, unsigned y, unsigned, unsigned threads,
                   unsigned, unsigned, unsigned shared_bytes, Handle, void** arguments, void**) {
  constexpr int kInvalidValue = 1;
  if (shim_controls.error) return int(shim_controls.error);
  shim_controls.launches += 1;
  const bool ran = shim_run(kernel, arguments, x, y, threads, shared_bytes, shim_controls.reversed);
  return ran ? 0 : kInvalidValue;
}

}  // extern "C"

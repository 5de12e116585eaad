// The few calls of CUDA's driver that fusedopt makes. They are declared here and found at run time,
// so the module builds without a toolkit and imports without a GPU. tests/test_build.py compares
// the declarations with cuda.h.
#pragma once

namespace fusedopt::driver {

using Result = int;
using Handle = void*;

constexpr int kMajorCapability = 75, kMinorCapability = 76;

// These results say that the code does not suit the device or the driver.
constexpr Result kInvalidImage = 200, kNoBinaryForGpu = 209, kInvalidPtx = 218;
constexpr Result kJitCompilerNotFound = 221, kUnsupportedPtxVersion = 222;
constexpr Result kJitCompilationDisabled = 223, kInvalidSource = 300;

// Expands `CALL(name, parameters...)` for each call. All of them return a `Result`.
#define FUSEDOPT_DRIVER_CALLS(CALL)                                                             \
  CALL(cuInit, unsigned)                                                                        \
  CALL(cuDriverGetVersion, int*)                                                                \
  CALL(cuGetErrorString, Result, const char**)                                                  \
  CALL(cuDeviceGet, int*, int)                                                                  \
  CALL(cuDeviceGetAttribute, int*, int, int)                                                    \
  CALL(cuDevicePrimaryCtxRetain, Handle*, int)                                                  \
  CALL(cuCtxGetDevice, int*)                                                                    \
  CALL(cuCtxSetCurrent, Handle)                                                                 \
  CALL(cuLibraryLoadData, Handle*, const void*, int*, void**, unsigned, int*, void**, unsigned) \
  CALL(cuLibraryGetModule, Handle*, Handle)                                                     \
  CALL(cuLibraryGetKernel, Handle*, Handle, const char*)                                        \
  CALL(cuKernelGetFunction, Handle*, Handle)                                                    \
  CALL(cuLaunchKernel, Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,      \
       unsigned, Handle, void**, void**)

struct Calls {
#define FUSEDOPT_DECLARE(name, ...) Result (*name)(__VA_ARGS__);
  FUSEDOPT_DRIVER_CALLS(FUSEDOPT_DECLARE)
#undef FUSEDOPT_DECLARE
};

}  // namespace fusedopt::driver

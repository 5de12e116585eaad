// The runtime calls, and the controls that tests/support/shim.py reaches through ctypes.

#include <vector>

#include "threads.h"

namespace {

struct Launch {
  std::function<void()> thread;
  dim3 grid, block;
  size_t shared_bytes;
};

std::vector<Launch> captured;

}  // namespace

extern "C" {
#pragma GCC visibility push(default)

struct Controls {
  int64_t reversed, capturing, error, driver_lag, current_device;
  // Written by the shim: counts, and where the last launch went.
  int64_t launches, captured, device_changes, device, stream;
} shim_controls;

void shim_replay(int64_t index) {
  const Launch& launch = captured.at(index);
  shim::run_grid(launch.thread, launch.grid, launch.block, launch.shared_bytes,
                 shim_controls.reversed);
}

#pragma GCC visibility pop
}

const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorInsufficientDriver ? "insufficient driver" : "invalid configuration";
}

cudaError_t cudaGetDevice(int* device) {
  *device = int(shim_controls.current_device);
  return cudaError_t(shim_controls.error);
}

cudaError_t cudaSetDevice(int device) {
  shim_controls.current_device = device;
  shim_controls.device_changes += 1;
  return cudaError_t(shim_controls.error);
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION - int(shim_controls.driver_lag);
  return cudaSuccess;
}

cudaError_t shim::launch(std::function<void()> thread, dim3 grid, dim3 block, size_t shared_bytes,
                         cudaStream_t stream) {
  if (grid.x == 0 || grid.x > INT32_MAX || grid.y == 0 || grid.y > 65535 || block.x > 1024 ||
      shared_bytes > kMostSharedBytes) {
    return cudaErrorInvalidConfiguration;
  }
  shim_controls.launches += 1;
  shim_controls.device = shim_controls.current_device;
  shim_controls.stream = reinterpret_cast<int64_t>(stream);
  if (shim_controls.capturing) {
    captured.push_back({thread, grid, block, shared_bytes});
    shim_controls.captured = int64_t(captured.size());
  } else {
    run_grid(thread, grid, block, shared_bytes, shim_controls.reversed);
  }
  return cudaSuccess;
}

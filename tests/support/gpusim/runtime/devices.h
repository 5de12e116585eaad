// What the runtime keeps for each host thread: its current device and its last error.
#pragma once

#include <cuda_runtime_api.h>

#include <string>

namespace gpusim {

extern thread_local int current_device;

// Makes `error` the thread's last error, and returns it. cudaGetErrorString then gives `reason`.
cudaError_t fail(cudaError_t error, std::string reason);

// The same for something that CUDA can do and the simulator cannot.
cudaError_t unsupported(const std::string& feature);

}  // namespace gpusim

#pragma once

#include <cstddef>

namespace gpusim {

constexpr size_t kDeviceBytes = size_t(16) << 30;
constexpr int kNoDevice = -1;

// Makes the addresses of `device` usable, and those of every other device fault.
void expose_memory_of(int device);

}  // namespace gpusim

#pragma once

#include "cuda_runtime.h"

namespace shim {

constexpr size_t kMostSharedBytes = 48 << 10;

// Blocks, warps and lanes run first to last, or last to first.
void run_grid(const std::function<void()>& thread, dim3 grid, dim3 block, size_t shared_bytes,
              bool reversed);

}  // namespace shim

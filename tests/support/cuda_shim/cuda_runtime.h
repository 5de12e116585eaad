// Stands in for CUDA's header, so that g++ can compile csrc/cuda unchanged and run it on the CPU.
// It has only what the engine may use: a call that allocates, copies or waits would not compile.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <tuple>
#include <utility>

#define CUDART_VERSION 13000
#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
// Blocks run one after another on one real thread. Unlike `static`, this may follow `extern`.
#define __shared__ thread_local
#define __builtin_assume(condition)

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

// Aligned as on a GPU, so that UBSan reports an access that would fault there.
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

struct alignas(8) uint2 {
  unsigned x, y;
};

extern dim3 threadIdx, blockIdx, gridDim;

enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorInsufficientDriver = 35,
  cudaErrorNoKernelImageForDevice = 209,
};
using cudaStream_t = struct CUstream_st*;
struct cudaFuncAttributes {
  int binaryVersion;
};

namespace shim {

template <class To, class From>
To bit_cast(From from) {
  To to = {};
  std::memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

uint64_t shuffle_xor(unsigned mask, uint64_t value, int distance);
cudaError_t launch(std::function<void()> thread, dim3 grid, dim3 block, size_t shared_bytes,
                   cudaStream_t stream);

template <class... Args, size_t... kIndex>
auto copy_arguments(void** arguments, std::index_sequence<kIndex...>) {
  return std::make_shared<std::tuple<Args...>>(*static_cast<Args*>(arguments[kIndex])...);
}

template <class... Args>
auto copy_arguments(void (*)(Args...), void** arguments) {
  return copy_arguments<Args...>(arguments, std::index_sequence_for<Args...>());
}

}  // namespace shim

void __syncthreads();

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return shim::bit_cast<T>(shim::shuffle_xor(mask, shim::bit_cast<uint64_t>(value), distance));
}

inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline int min(int a, int b) { return a < b ? a : b; }
inline float __fsqrt_rn(float x) { return __builtin_sqrtf(x); }
inline float __uint_as_float(unsigned x) { return shim::bit_cast<float>(x); }
inline unsigned __float_as_uint(float x) { return shim::bit_cast<unsigned>(x); }

const char* cudaGetErrorString(cudaError_t status);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDriverGetVersion(int* version);

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel*) {
  attributes->binaryVersion = 0;
  return cudaSuccess;
}

// As on a GPU, the arguments are copied at the launch.
template <class Kernel>
cudaError_t cudaLaunchKernel(Kernel* kernel, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  const auto copies = shim::copy_arguments(kernel, arguments);
  return shim::launch([=] { std::apply(kernel, *copies); }, grid, block, shared_bytes, stream);
}

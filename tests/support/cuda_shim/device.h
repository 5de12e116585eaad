// What CUDA's compilers know without any header. With it, g++ compiles a CUDA library unchanged,
// and threads.cpp runs its kernels on the CPU.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
// Blocks run one after another on one real thread. Unlike `static`, this may follow `extern`.
#define __shared__ thread_local
// A GPU's compiler would believe a false assumption, so here it stops the process.
#define __builtin_assume(condition) ((condition) ? void() : __builtin_trap())
#define __isGlobal(address) true

struct dim3 {
  unsigned x, y, z;
};

// Aligned as on a GPU, so that UBSan reports an access that would fault there.
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

struct alignas(8) uint2 {
  unsigned x, y;
};

extern dim3 threadIdx, blockIdx, gridDim;

namespace shim {

template <class To, class From>
To bit_cast(From from) {
  To to = {};
  std::memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

uint64_t shuffle_xor(unsigned mask, uint64_t value, int distance);

// What a library exports for each kernel. `thread` takes a pointer to each argument.
struct Kernel {
  void (*thread)(void** arguments);
  int parameters, parameter_bytes[2];
};

template <auto kKernel, class... Args, size_t... kIndex>
void call(void** arguments, std::index_sequence<kIndex...>) {
  kKernel(*static_cast<Args*>(arguments[kIndex])...);
}

template <auto kKernel, class... Args>
constexpr Kernel describe(void (*)(Args...)) {
  const auto thread = [](void** arguments) {
    call<kKernel, Args...>(arguments, std::index_sequence_for<Args...>());
  };
  return {thread, sizeof...(Args), {sizeof(Args)...}};
}

}  // namespace shim

#define SHIM_EXPORT(name)                                                            \
  extern "C" __attribute__((visibility("default"))) const shim::Kernel shim_##name = \
      shim::describe<fusedopt::name>(fusedopt::name);

// Runs a whole grid, first to last or last to first. Returns false if CUDA would refuse its shape.
extern "C" bool shim_run(const shim::Kernel* kernel, void** arguments, unsigned x, unsigned y,
                         unsigned threads, unsigned shared_bytes, bool reversed);

void __syncthreads();

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return shim::bit_cast<T>(shim::shuffle_xor(mask, shim::bit_cast<uint64_t>(value), distance));
}

inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline int min(int a, int b) { return a < b ? a : b; }
inline float __fsqrt_rn(float x) { return __builtin_sqrtf(x); }
inline double __dsqrt_rn(double x) { return __builtin_sqrt(x); }
inline float __uint_as_float(unsigned x) { return shim::bit_cast<float>(x); }
inline unsigned __float_as_uint(float x) { return shim::bit_cast<unsigned>(x); }

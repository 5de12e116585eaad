// What all sources need from the compiler. NVRTC has no standard library, so that is very little.
#pragma once

#ifdef __CUDACC_RTC__
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long;
using uint64_t = unsigned long;
using uintptr_t = unsigned long;
#else
#include <cstdint>
#include <cstring>
#endif

// Inlining is forced, so that a storage format which is known at compile time reaches every test.
#ifdef __CUDACC__
#define FUSEDOPT_INLINE __device__ __forceinline__
#define FUSEDOPT_INLINE_LAMBDA
#define FUSEDOPT_UNROLL _Pragma("unroll")
#else
#define FUSEDOPT_INLINE inline __attribute__((always_inline))
#define FUSEDOPT_INLINE_LAMBDA __attribute__((always_inline))
#define FUSEDOPT_UNROLL _Pragma("GCC unroll 16")
#endif

// Hides how a word was computed, so that the compiler keeps it and cannot compute it again.
#define FUSEDOPT_KEEP(word) asm("" : "+r"(word))

// A pack on the GPU: the eight consecutive elements that a thread holds in registers.
//
// Working on whole packs turns each choice of storage format into one uniform branch for eight
// elements, so that one kernel serves every format.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "cuda/tuning.cuh"

namespace fusedopt {

template <class T>
struct Pack {
  T lane[kWidth];

  Pack() = default;
  FUSEDOPT_INLINE Pack(T x) {
    FUSEDOPT_UNROLL
    for (int i = 0; i < kWidth; ++i) lane[i] = x;
  }
  FUSEDOPT_INLINE T& operator[](int i) { return lane[i]; }
};

using Floats = Pack<float>;
using Words = Pack<uint32_t>;
using Mask = Pack<bool>;

template <class Function>
FUSEDOPT_INLINE auto each_lane(Function function) {
  Pack<decltype(function(0))> result;
  FUSEDOPT_UNROLL
  for (int i = 0; i < kWidth; ++i) result.lane[i] = function(i);
  return result;
}

#define FUSEDOPT_LANEWISE(Result, Operand, op)                       \
  FUSEDOPT_INLINE Result operator op(Operand a, Operand b) {         \
    return each_lane([&](int i) { return a.lane[i] op b.lane[i]; }); \
  }

// These operators round correctly as long as nvcc has --fmad=false and its default precise
// division. The tests check the PTX for both.
FUSEDOPT_LANEWISE(Floats, Floats, +)
FUSEDOPT_LANEWISE(Floats, Floats, -)
FUSEDOPT_LANEWISE(Floats, Floats, *)
FUSEDOPT_LANEWISE(Floats, Floats, /)
FUSEDOPT_LANEWISE(Mask, Floats, <)
FUSEDOPT_LANEWISE(Mask, Floats, <=)
FUSEDOPT_LANEWISE(Mask, Floats, ==)
FUSEDOPT_LANEWISE(Mask, Floats, !=)
FUSEDOPT_LANEWISE(Words, Words, +)
FUSEDOPT_LANEWISE(Words, Words, -)
FUSEDOPT_LANEWISE(Words, Words, *)
FUSEDOPT_LANEWISE(Words, Words, /)
FUSEDOPT_LANEWISE(Words, Words, &)
FUSEDOPT_LANEWISE(Words, Words, |)
FUSEDOPT_LANEWISE(Words, Words, ^)
FUSEDOPT_LANEWISE(Words, Words, <<)
FUSEDOPT_LANEWISE(Words, Words, >>)
FUSEDOPT_LANEWISE(Mask, Words, <)
FUSEDOPT_LANEWISE(Mask, Mask, &&)
FUSEDOPT_LANEWISE(Mask, Mask, ||)

#undef FUSEDOPT_LANEWISE

FUSEDOPT_INLINE Mask operator!(Mask x) {
  return each_lane([&](int i) { return !x.lane[i]; });
}

template <class T>
FUSEDOPT_INLINE Pack<T> splat(T x) {
  return x;
}

template <class T>
FUSEDOPT_INLINE Pack<T> select(Mask test, Pack<T> a, Pack<T> b) {
  return each_lane([&](int i) { return test.lane[i] ? a.lane[i] : b.lane[i]; });
}

FUSEDOPT_INLINE Words larger(Words a, Words b) { return select(a < b, b, a); }

FUSEDOPT_INLINE Floats root(Floats x) {
  return each_lane([&](int i) { return __fsqrt_rn(x.lane[i]); });
}

FUSEDOPT_INLINE Floats as_floats(Words x) {
  return each_lane([&](int i) { return __uint_as_float(x.lane[i]); });
}

FUSEDOPT_INLINE Words as_words(Floats x) {
  return each_lane([&](int i) { return __float_as_uint(x.lane[i]); });
}

FUSEDOPT_INLINE Floats bit_pattern(Floats x) {
  return each_lane([&](int i) { return float(int32_t(__float_as_uint(x.lane[i]))); });
}

FUSEDOPT_INLINE Floats from_bit_pattern(Floats x) {
  return each_lane([&](int i) { return __uint_as_float(uint32_t(int32_t(x.lane[i]))); });
}

FUSEDOPT_INLINE Words lane_numbers() {
  return each_lane([](int i) { return uint32_t(i); });
}

FUSEDOPT_INLINE Floats from_fp16(Words x) {
  return each_lane([&](int i) { return __half2float(__ushort_as_half(uint16_t(x.lane[i]))); });
}

FUSEDOPT_INLINE Words to_fp16(Floats x) {
  return each_lane([&](int i) { return uint32_t(__half_as_ushort(__float2half_rn(x.lane[i]))); });
}

}  // namespace fusedopt

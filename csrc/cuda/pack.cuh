// A pack on the GPU: the eight consecutive elements that a thread holds in registers.
//
// Working on whole packs turns each choice of storage format into one uniform branch for eight
// elements, so that one kernel can serve every format.
#pragma once

#include "cuda/half.cuh"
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
// Each 16-bit value has a register of its own, whose high half is zero.
using Halves = Words;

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

// These operators round correctly as long as the compiler has --fmad=false and its default precise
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

FUSEDOPT_INLINE double root(double x) { return __dsqrt_rn(x); }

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

FUSEDOPT_INLINE Words extend(Halves x) { return x; }
FUSEDOPT_INLINE Halves narrow(Words x) { return x; }

FUSEDOPT_INLINE Floats from_fp16(Halves x) {
  return each_lane([&](int i) { return half_to_float(uint16_t(x.lane[i])); });
}

FUSEDOPT_INLINE Halves to_fp16(Floats x) {
  return each_lane([&](int i) { return uint32_t(float_to_half(x.lane[i])); });
}

}  // namespace fusedopt

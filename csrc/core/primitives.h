// The types and functions that the generated rules are written in.
//
// Per-tensor values are doubles. Per-element values are packs of kWidth elements, which each
// engine defines in its own pack.h, with
//
//   Floats, Words, Mask   and their operators, each correctly rounded and none fused
//   Halves                16-bit values: `extend` makes Words of them, and `narrow` undoes that
//   Loaded                a load's result, for unpack32, unpack16 or unpack8
//   splat, select, larger, root, bit_pattern, from_bit_pattern
//   as_floats, as_words, lane_numbers, from_fp16, to_fp16
//   known_aligned, load32, load16, load8, store32, store16, store8
#pragma once

#include "core/table.h"

#ifdef __CUDACC__
#include "cuda/memory.cuh"
#include "cuda/pack.cuh"
#else
#include "cpu/pack.h"
#endif

namespace fusedopt {

FUSEDOPT_INLINE double select(bool test, double a, double b) { return test ? a : b; }
FUSEDOPT_INLINE float select(bool test, float a, float b) { return test ? a : b; }
FUSEDOPT_INLINE uint32_t select(bool test, uint32_t a, uint32_t b) { return test ? a : b; }
FUSEDOPT_INLINE Floats select(bool test, Floats a, Floats b) { return test ? a : b; }
FUSEDOPT_INLINE Floats magnitude(Floats x) { return as_floats(as_words(x) & 0x7FFFFFFFu); }

FUSEDOPT_INLINE uint32_t larger(uint32_t a, uint32_t b) { return a < b ? b : a; }

template <class To, class From>
FUSEDOPT_INLINE To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

FUSEDOPT_INLINE double magnitude(double x) {
  return same_bits<double>(same_bits<uint64_t>(x) & ~(uint64_t(1) << 63));
}
FUSEDOPT_INLINE double infinity() { return same_bits<double>(uint64_t(0x7FF) << 52); }
FUSEDOPT_INLINE double not_a_number() { return same_bits<double>(uint64_t(0xFFF) << 51); }

FUSEDOPT_INLINE double bit_pattern(double x) { return double(same_bits<int64_t>(x)); }
FUSEDOPT_INLINE double from_bit_pattern(double x) { return same_bits<double>(int64_t(x)); }

// This multiplies by squaring, because the last bit of a library's pow differs between platforms.
FUSEDOPT_INLINE double powi(double base, double exponent) {
  double power = 1;
  for (int64_t remaining = int64_t(exponent); remaining > 0; remaining >>= 1) {
    if (remaining & 1) power *= base;
    base *= base;
  }
  return power;
}

// One tensor's inputs to `per_tensor`.
struct Scalars {
  const KernelArgs& args;
  Row row;

  FUSEDOPT_INLINE double option(int index) const { return args.options[row[kOptions] + index]; }
  FUSEDOPT_INLINE double step() const { return row.scalar(kStep); }
  FUSEDOPT_INLINE double grad_norm() const { return args.status->grad_norm; }
  FUSEDOPT_INLINE double tensor_grad_norm() const {
    return args.grad_squares == nullptr ? 0 : float(root(args.grad_squares[row[kParamIndex]]));
  }
  FUSEDOPT_INLINE double sum(int index) const { return args.sum(index, row); }
  FUSEDOPT_INLINE double& scalar(int index) const { return row.scalar(kState + index); }
  FUSEDOPT_INLINE double length(int index) const { return double(row[kState + index]); }
};

}  // namespace fusedopt

// The 8-bit format: a code for each element, and an exponent for each block of kBlock or
// kShortBlock elements. docs/numerics.md specifies it, and fusedopt/state/blocks.py defines its
// bits.
//
// A float's bit pattern grows with its magnitude, almost as a logarithm does. So a code is simply a
// value's distance from the block's base, measured in bit patterns, without its low bits. Nothing
// here needs a table, a search or a division.
#pragma once

#include "core/primitives.h"

namespace fusedopt {

// A block gets the exponent kNotFinite if a finite value of it fits no code. Its base is then the
// NaN kNanBase, so that all its elements decode as NaN. Its codes mean nothing, and are stored as
// zeros so that they do not differ between devices.
constexpr uint32_t kNotFinite = 255, kNanBase = 0x7FC00000u;
constexpr uint32_t kInfinity = 0x7F800000u;

// Encodes and decodes one of the three 8-bit encodings. Every caller knows the encoding at compile
// time, so the tests of `encoding_` compile away.
class Codec {
 public:
  FUSEDOPT_INLINE explicit Codec(Encoding encoding) : encoding_(encoding) {}

  // An infinity or a NaN is stored as zero, so that it does not ruin the rest of its block. So is
  // -0 in an unsigned encoding. The largest of the `sizes` shows any such value, so an engine calls
  // this only when the largest is at least kInfinity.
  FUSEDOPT_INLINE Floats finite_or_zero(Floats x) const {
    return select(magnitude(x) < same_bits<float>(kInfinity), is_signed() ? x : x + 0.0f,
                  splat(0.0f));
  }

  // Returns bit patterns that, as integers, order the values by magnitude. In an unsigned encoding
  // a negative value keeps its sign bit, so it counts as larger than infinity and makes its block
  // NaN.
  FUSEDOPT_INLINE Words sizes(Floats x) const { return as_words(is_signed() ? magnitude(x) : x); }

  FUSEDOPT_INLINE uint32_t peak_of(Floats x) const {
    Words each = sizes(x);
    uint32_t peak = 0;
    FUSEDOPT_UNROLL
    for (int lane = 0; lane < kWidth; ++lane) peak = larger(peak, each[lane]);
    return peak;
  }

  // Returns the exponent of a block, given the largest of its `sizes`. `peak` is either one word,
  // or a pack with a lane for each of several blocks.
  template <class T>
  FUSEDOPT_INLINE T exponent_for(T peak) const {
    const uint32_t below = of(kSignedOctaves, kSquaresOctaves, kMagnitudesOctaves);
    const uint32_t headroom = of(kSignedHeadroom, kSquaresHeadroom, kMagnitudesHeadroom);
    const T top = (peak + headroom) >> 23u;
    const T exponent = larger(top, T{} + below) - below;
    return select(peak < kInfinity - headroom, exponent, T{} + kNotFinite);
  }

  template <class T>
  static FUSEDOPT_INLINE T base_of(T exponent) {
    return select(exponent < kNotFinite, exponent << 23u, T{} + kNanBase);
  }

  // `base` is one word, or a pack with a lane for each element. `noise` has 32 random bits for each
  // element.
  template <class T>
  FUSEDOPT_INLINE Words encode(Floats x, T base, Words noise) const {
    const Words bias = (noise >> (32u - dropped())) - base;
    if (!is_signed()) return (larger(sizes(x), Words{} + base) + bias) >> dropped();
    // Adding the base as a float makes the codes linear near zero, and zero itself exact.
    const Words shifted = as_words(magnitude(x) + as_floats(Words{} + base));
    return ((shifted + bias) >> dropped()) | (as_words(x) >> 24u & 0x80u);
  }

  template <class T>
  FUSEDOPT_INLINE Floats decode(Words codes, T base) const {
    if (!is_signed()) return as_floats((codes << dropped()) + base);
    const Floats size =
        as_floats(((codes & 0x7Fu) << dropped()) + base) - as_floats(Words{} + base);
    return as_floats(as_words(size) ^ (codes << 24u & 0x80000000u));
  }

 private:
  FUSEDOPT_INLINE bool is_signed() const { return encoding_ == Encoding::kSigned; }
  FUSEDOPT_INLINE uint32_t dropped() const {
    return of(kSignedDropped, kSquaresDropped, kMagnitudesDropped);
  }
  FUSEDOPT_INLINE uint32_t of(int for_signed, int for_squares, int for_magnitudes) const {
    return is_signed()                       ? for_signed
           : encoding_ == Encoding::kSquares ? for_squares
                                             : for_magnitudes;
  }

  Encoding encoding_;
};

}  // namespace fusedopt

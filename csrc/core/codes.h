// The 8-bit format: a code for each element, and an exponent for each block of kBlock elements.
// docs/numerics.md specifies it, and fusedopt/state/blocks.py defines its bits.
//
// A float's bit pattern grows with its magnitude, almost as a logarithm does. So a code is simply a
// value's distance from the block's base, measured in bit patterns, without its low bits. Nothing
// here needs a table, a search or a division.
#pragma once

#include "core/primitives.h"

namespace fusedopt {

// The exponent of a block that has a value which no code can hold, and the NaN that is its base.
constexpr uint32_t kNotFinite = 255, kNanBase = 0x7FC00000u;

// One of the three 8-bit encodings. Every caller knows which at compile time.
class Codec {
 public:
  FUSEDOPT_INLINE explicit Codec(Encoding encoding) : encoding_(encoding) {}

  // Patterns that order the values by magnitude. An unsigned encoding cannot hold a negative
  // value, whose pattern then exceeds infinity's. Adding zero spares -0 that fate.
  FUSEDOPT_INLINE Words sizes(Floats x) const {
    return as_words(is_signed() ? magnitude(x) : x + 0.0f);
  }

  // `peak` is the largest of a block's sizes: as one word, or as a pack for several blocks.
  template <class T>
  FUSEDOPT_INLINE T exponent_for(T peak) const {
    const uint32_t below = of(kSignedOctaves, kSquaresOctaves, kMagnitudesOctaves);
    const uint32_t headroom = of(kSignedHeadroom, kSquaresHeadroom, kMagnitudesHeadroom);
    const T top = (peak + headroom) >> 23u;
    const T exponent = larger(top, T{} + below) - below;
    return select(peak < 0x7F800000u - headroom, exponent, T{} + kNotFinite);
  }

  template <class T>
  static FUSEDOPT_INLINE T base_of(T exponent) {
    return select(exponent < kNotFinite, exponent << 23u, T{} + kNanBase);
  }

  // `noise` has 32 random bits for each element.
  FUSEDOPT_INLINE Words encode(Floats x, uint32_t base, Words noise) const {
    const Words bias = (noise >> (32u - dropped())) - base;
    if (!is_signed()) return (larger(sizes(x), splat(base)) + bias) >> dropped();
    // Adding the base as a float makes the codes linear near zero, and zero itself exact.
    const Words shifted = as_words(magnitude(x) + as_floats(splat(base)));
    return ((shifted + bias) >> dropped()) | (as_words(x) >> 24u & 0x80u);
  }

  FUSEDOPT_INLINE Floats decode(Words codes, uint32_t base) const {
    if (!is_signed()) return as_floats((codes << dropped()) + base);
    const Floats size = as_floats(((codes & 0x7Fu) << dropped()) + base) - as_floats(splat(base));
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

// The exponents of 8-bit state on the GPU. Here a "block" is the 32 elements that share an
// exponent, and not a CUDA block. Four neighbouring threads hold one block between them.
#pragma once

#include "core/apply.h"

namespace fusedopt {

// Loads and stores the exponents for one thread's pack. All threads of a warp must update their
// packs together, even those whose span is empty, because `put` shuffles across the whole warp to
// find each block's largest value.
template <class Stage, bool kEightBit>
class Blocks {
 public:
  using Owner = Tensor<Stage, kEightBit>;

  // Issues the loads of the exponents, without waiting for their values.
  FUSEDOPT_INLINE void fetch(const Owner& tensor, Span span) {
    FUSEDOPT_UNROLL
    for (int slot = 0; slot < Stage::kSlots; ++slot) {
      if (!Owner::reads_codes(slot)) continue;
      exponents_[slot] = span.count > 0 ? *global<uint8_t>(tensor.exponent(slot, span.first)) : 0;
    }
  }

  FUSEDOPT_INLINE uint32_t base(int slot, Span) const { return Codec::base_of(exponents_[slot]); }

  FUSEDOPT_INLINE void put(const Owner& tensor, int slot, Span span, Floats values) const {
    const Codec codec = Owner::codec(slot);
    uint32_t peak = codec.peak_of(values);
    if (peak >= kInfinity) peak = codec.peak_of(values = codec.finite_or_zero(values));
    FUSEDOPT_UNROLL
    for (int distance = 1; distance < kBlock / kWidth; distance *= 2) {
      peak = larger(peak, __shfl_xor_sync(0xFFFFFFFFu, peak, distance));
    }
    const uint32_t exponent = codec.exponent_for(peak);
    const uint32_t bits = tensor.dither(slot, tensor.index(span));
    uint8_t* to = tensor.code(slot, span);
    store8(to, span.count, tensor.encode(slot, values, exponent << 23u, bits));
    // A second store, which hardly ever runs, is cheaper than a selection for each code.
    if (exponent == kNotFinite) store8(to, span.count, splat(0u));
    if (span.count > 0 && threadIdx.x % (kBlock / kWidth) == 0) {
      *global<uint8_t>(tensor.exponent(slot, span.first)) = uint8_t(exponent);
    }
  }

 private:
  uint32_t exponents_[Stage::kSlots] = {};
};

}  // namespace fusedopt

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
    const Words sizes = codec.sizes(values);
    uint32_t peak = 0;
    FUSEDOPT_UNROLL
    for (const uint32_t size : sizes.lane) peak = larger(peak, size);
    FUSEDOPT_UNROLL
    for (int distance = 1; distance < kBlock / kWidth; distance *= 2) {
      peak = larger(peak, __shfl_xor_sync(0xFFFFFFFFu, peak, distance));
    }
    const uint32_t exponent = codec.exponent_for(peak);
    Words codes;
    tensor.template encode<1>(slot, span.first, &values, Codec::base_of(exponent), &codes);
    store8(tensor.code(slot, span.first), span.count, codes);
    if (span.count > 0 && threadIdx.x % (kBlock / kWidth) == 0) {
      *global<uint8_t>(tensor.exponent(slot, span.first)) = uint8_t(exponent);
    }
  }

 private:
  uint32_t exponents_[Stage::kSlots];
};

}  // namespace fusedopt

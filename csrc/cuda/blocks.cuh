// The exponents of 8-bit state on the GPU. Here a "block" is the elements that share an exponent,
// and not a CUDA block. Four neighbouring threads hold one block between them, and a short block is
// one thread's pack.
#pragma once

#include "core/apply.h"

namespace fusedopt {

static_assert(kShortBlock == kWidth);

// Loads and stores the exponents for one thread's pack. All threads of a warp must update their
// packs together, even those whose span is empty, because `put` shuffles across the whole warp to
// find each block's largest value.
template <class Stage, bool kEightBit>
class Blocks {
 public:
  using Owner = Tensor<Stage, kEightBit>;

  // Issues the loads of the exponents, without waiting for their values.
  FUSEDOPT_INLINE void fetch(const Owner& tensor, Span span, bool is_short) {
    is_short_ = is_short;
    FUSEDOPT_UNROLL
    for (int slot = 0; slot < Stage::kSlots; ++slot) {
      if (!Owner::reads_codes(slot)) continue;
      exponents_[slot] = span.count > 0 ? *global<uint8_t>(exponent_at(tensor, slot, span)) : 0;
    }
  }

  FUSEDOPT_INLINE uint32_t base(int slot, Span) const { return Codec::base_of(exponents_[slot]); }

  FUSEDOPT_INLINE void put(const Owner& tensor, int slot, Span span, Floats values) const {
    const Codec codec = Owner::codec(slot);
    uint32_t peak = codec.peak_of(values);
    if (peak >= kInfinity) peak = codec.peak_of(values = codec.finite_or_zero(values));
    // The threads of a block differ in these bits of their numbers. A shuffle over a distance of 0
    // returns the thread's own value.
    const unsigned in_block = is_short_ ? 0 : kBlock / kWidth - 1;
    FUSEDOPT_UNROLL
    for (int distance = 1; distance < kBlock / kWidth; distance *= 2) {
      peak = larger(peak, __shfl_xor_sync(0xFFFFFFFFu, peak, distance & in_block));
    }
    const uint32_t exponent = codec.exponent_for(peak);
    const uint32_t bits = tensor.dither(slot, tensor.index(span));
    uint8_t* to = tensor.code(slot, span);
    store8(to, span.count, tensor.encode(slot, values, exponent << 23u, bits));
    // A second store, which hardly ever runs, is cheaper than a selection for each code.
    if (exponent == kNotFinite) store8(to, span.count, splat(0u));
    if (span.count > 0 && (threadIdx.x & in_block) == 0) {
      *global<uint8_t>(exponent_at(tensor, slot, span)) = uint8_t(exponent);
    }
  }

 private:
  FUSEDOPT_INLINE uint8_t* exponent_at(const Owner& tensor, int slot, Span span) const {
    return is_short_ ? tensor.exponent(slot, span.first, kShortBlock)
                     : tensor.exponent(slot, span.first);
  }

  bool is_short_ = false;
  uint32_t exponents_[Stage::kSlots] = {};
};

}  // namespace fusedopt

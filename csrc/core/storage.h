// Converts between stored bits and fp32 values: the 16-bit formats, stochastic rounding and master
// weights.
#pragma once

#include "core/primitives.h"

namespace fusedopt {

// Consecutive elements of a tensor: a whole pack, or fewer at an edge.
struct Span {
  int64_t first;
  int count;
  // A promise that the pack is whole, that it is aligned in every slot, and that the numbering of
  // the tensor's elements has no gaps. If this is a constant, the tests of all three compile away.
  // A CPU needs no alignment, so there the promise leaves that out.
  bool is_regular = false;

  FUSEDOPT_INLINE void* in(void* tensor, bool four_bytes) const {
    return at(tensor, four_bytes ? 4 : 2);
  }

  FUSEDOPT_INLINE void* at(void* tensor, int element_bytes) const {
    void* const address = static_cast<char*>(tensor) + first * element_bytes;
    return is_regular ? known_aligned(address, element_bytes) : address;
  }
};

// MurmurHash3's finaliser.
FUSEDOPT_INLINE uint32_t mix(uint32_t x) {
  x = (x ^ (x >> 16u)) * 0x85EBCA6Bu;
  x = (x ^ (x >> 13u)) * 0xC2B2AE35u;
  return x ^ (x >> 16u);
}

// Stochastic rounding hashes an element's index and keeps no generator. So the random bits depend
// only on the element, and never on the thread or process that rounds it. Nor do they depend on the
// tensor's position, so copies of a tied weight stay equal in the optimizers of different stages.
class Noise {
 public:
  FUSEDOPT_INLINE explicit Noise(Row row) : numbering_(row.numbering()) {
    seed_ = mix(mix(numbering_.seed + 1u));
    step_ = uint32_t(int64_t(row.scalar(kStep)));
    key_ = mix(seed_ + step_);
  }

  FUSEDOPT_INLINE bool has_gaps() const { return numbering_.skip != 0; }

  // Hashes each element's index in the whole tensor. All slots share the result. The first product
  // costs one addition an element, because the lanes' part of it is a constant.
  FUSEDOPT_INLINE Words hash(Span span) const {
    constexpr uint32_t kGolden = 0x9E3779B9u;
    const uint32_t first = numbering_.first + uint32_t(span.first);
    Words x = lane_numbers() * kGolden + (first * kGolden + key_);
    if (!span.is_regular && has_gaps()) {
      const int64_t runs = span.first / numbering_.run;
      const Words into_run = lane_numbers() + uint32_t(span.first - runs * numbering_.run);
      x = x + (into_run / numbering_.run + uint32_t(runs)) * (numbering_.skip * kGolden);
    }
    x = (x ^ (x >> 15u)) * 0x85EBCA6Bu;
    return x ^ (x >> 13u);
  }

  // Returns 16 random bits for each element of `slot`. Each slot ends the hash with its own factor.
  static FUSEDOPT_INLINE Words draw(int slot, Words hashes) {
    return hashes * (mix(uint32_t(slot) + 1u) | 1u) >> 16u;
  }

 private:
  friend class Dither;
  Numbering numbering_;
  uint32_t seed_, step_, key_;
};

// The random bits of one slot in a step with 8-bit state. Such a step moves so few bytes that
// hashing each element, as `Noise` does, would take longer than the loads and stores.
//
// A "divisor" is a state that holds SQUARES or MAGNITUDES, by which the rule divides.
class Dither {
 public:
  Dither() = default;
  FUSEDOPT_INLINE Dither(const Noise& noise, int slot, bool is_divisor) {
    offset_ = is_divisor ? mix(noise.seed_ + uint32_t(slot)) + noise.step_ * kStepStride
                         : mix(noise.key_ + uint32_t(slot));
    factor_ = is_divisor ? kBlockStride : mix(offset_);
    // Otherwise a GPU's compiler saves two registers by hashing these again for every pack.
    FUSEDOPT_KEEP(offset_);
    if (!is_divisor) FUSEDOPT_KEEP(factor_);
  }

  // Returns the index, in the whole tensor, of a span's first element. Shards never cut a block, so
  // the later elements of the same block have the following indices.
  static FUSEDOPT_INLINE uint32_t index(const Noise& noise, Span span) {
    const auto [seed, first, run, skip] = noise.numbering_;
    const uint32_t gaps = span.is_regular || skip == 0 ? 0u : uint32_t(span.first / run) * skip;
    return first + uint32_t(span.first) + gaps;
  }

  // An element's bits are index * factor + offset, and each step draws a new factor and offset.
  // That makes the bits of any two elements independent, and those of any two steps too.
  // `index` is one word, or a pack of them.
  template <class T>
  FUSEDOPT_INLINE T for_element(T index) const {
    return index * factor_ + offset_;
  }

  // Given one element's `bits`, returns those of the pack that starts `distance` elements later.
  FUSEDOPT_INLINE Words for_pack(uint32_t bits, uint32_t distance = 0) const {
    return (lane_numbers() + distance) * factor_ + bits;
  }

  // In a divisor, kBlock elements share one random number, even if its blocks are short. That
  // number advances by the golden ratio on each step. A slowly decaying value then drops to the
  // next code at regular intervals, so rounding errors pile up less than with independent numbers.
  //
  // The errors that remain would make the reciprocal too large on average. The second term cancels
  // that, by rounding up a little more often.
  template <class T>
  FUSEDOPT_INLINE T for_block(T index) const {
    const T even = for_element(index / kBlock);
    return even + (select(even < 0x80000000u, even, ~even) >> kUpwardShift);
  }

 private:
  uint32_t factor_, offset_;
};

// Adds `bias` to the low 16 bits of the magnitude, and drops those bits. The bias selects the
// rounding: to nearest, with ties away from zero, or stochastic.
FUSEDOPT_INLINE Halves round_to_bf16(Floats x, Words bias) {
  return narrow(select(x != x, splat(0x7FC0u), (as_words(x) + bias) >> 16u));
}

FUSEDOPT_INLINE Halves round_to_nearest(Floats x, Encoding to) {
  if (to == Encoding::kFp16) return to_fp16(x);
  return round_to_bf16(x, ((as_words(x) >> 16u) & 1u) + 0x7FFFu);
}

FUSEDOPT_INLINE bool is_fp16(Encoding encoding) {
  return encoding == Encoding::kFp16 || encoding == Encoding::kFp16Stochastic;
}

FUSEDOPT_INLINE bool is_stochastic(Encoding encoding) {
  return encoding == Encoding::kBf16Stochastic || encoding == Encoding::kFp16Stochastic;
}

// Whether the weight or a 16-bit state needs random bits.
FUSEDOPT_INLINE bool rounds_at_random(Format format) {
  return is_stochastic(format.param) || format.state == Encoding::kBf16Stochastic;
}

// `noise` has 16 random bits. fp16 drops the low 13 bits of a normal value. Its subnormals are as
// far apart as the values of its lowest normal octave, so they are lifted there and back.
FUSEDOPT_INLINE Halves round_at_random(Floats x, Words noise, Encoding to) {
  if (to != Encoding::kFp16Stochastic) return round_to_bf16(x, noise);
  const Floats lift = select(magnitude(x) < 0x1p-14f, splat(0x1p-14f), splat(0.0f));
  const Floats size = as_floats((as_words(magnitude(x) + lift) + (noise >> 3u)) & ~0x1FFFu) - lift;
  return to_fp16(select(x != x, x, as_floats(as_words(size) | (as_words(x) & 0x80000000u))));
}

FUSEDOPT_INLINE Floats widen(Halves halves, Encoding from) {
  return is_fp16(from) ? from_fp16(halves) : as_floats(extend(halves) << 16u);
}

// Loading is in two parts, `fetch` and `decode`, so that a GPU thread has all its loads in flight
// before it waits for the first.
FUSEDOPT_INLINE Loaded fetch(void* tensor, Span span, bool four_bytes) {
  const void* address = span.in(tensor, four_bytes);
  return four_bytes ? Loaded{load32(address, span.count)} : load16(address, span.count);
}

FUSEDOPT_INLINE Floats decode(Loaded fetched, Encoding from) {
  return from == Encoding::kFp32 ? as_floats(unpack32(fetched)) : widen(unpack16(fetched), from);
}

// Stores `x`, rounded to nearest. The caller must handle stochastic rounding and 8-bit codes.
FUSEDOPT_INLINE void store(void* tensor, Span span, Floats x, Encoding to) {
  void* address = span.in(tensor, to == Encoding::kFp32);
  if (to == Encoding::kFp32) return store32(address, span.count, as_words(x));
  store16(address, span.count, round_to_nearest(x, to));
}

// Returns the master, unless the user has overwritten the weight since the last step; then returns
// the weight. A weight counts as overwritten if it is not a nearest 16-bit value to its master.
FUSEDOPT_INLINE Floats master_unless_stale(Floats weight, Floats master, Encoding encoding) {
  if (encoding == Encoding::kBf16) {
    // A bf16 is the high half of an fp32, so the distance can be read off the bits.
    const Mask near = as_words(master) - as_words(weight) + 0x8000u < 0x10001u;
    return select(near && master == master, master, weight);
  }
  const Floats nearest = widen(round_to_nearest(master, encoding), encoding);
  const Mask equally_near = (master - weight) + (master - nearest) == 0.0f;
  return select((weight == nearest) || equally_near, master, weight);
}

// Rebuilds the fp32 value of a split master. The low bits are a signed distance from the bf16
// weight's bit pattern. If the user has overwritten the weight with a zero or an infinity, the sum
// can be a NaN's pattern, and then the weight alone is used.
FUSEDOPT_INLINE Floats join(Floats weight, Halves low_bits) {
  const Floats joined = as_floats(as_words(weight) + ((extend(low_bits) ^ 0x8000u) - 0x8000u));
  return select(joined != joined, weight, joined);
}

// Ties round away from zero, the only choice that keeps the distance within 16 signed bits.
FUSEDOPT_INLINE void store_split(void* weight, void* low_bits, Span span, Floats x) {
  store16(span.in(weight, false), span.count, round_to_bf16(x, splat(0x8000u)));
  const Words low_halves = select(x != x, splat(0u), as_words(x) & 0xFFFFu);
  store16(span.in(low_bits, false), span.count, narrow(low_halves));
}

}  // namespace fusedopt

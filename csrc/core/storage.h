// Converts between stored bits and fp32 values: the 16-bit formats, stochastic rounding and master
// weights. A 16-bit value is held in the low half of a 32-bit word.
#pragma once

#include "core/primitives.h"

namespace fusedopt {

// Consecutive elements of a tensor: a whole pack, or fewer at an edge.
struct Span {
  int64_t first;
  int count;

  FUSEDOPT_INLINE void* in(void* tensor, bool four_bytes) const {
    return static_cast<char*>(tensor) + (first << (four_bytes ? 2 : 1));
  }
};

// `mix` is MurmurHash3's finaliser. Its two kinds of step are separate functions, on one word or on
// a pack, so that `Noise` can leave out the steps that cancel.
template <class T>
FUSEDOPT_INLINE T fold_halves(T x) {
  return x ^ (x >> 16u);
}

template <class T>
FUSEDOPT_INLINE T scramble(T x) {
  x = x * 0x85EBCA6Bu;
  return (x ^ (x >> 13u)) * 0xC2B2AE35u;
}

FUSEDOPT_INLINE uint32_t mix(uint32_t x) { return fold_halves(scramble(fold_halves(x))); }

// Stochastic rounding hashes an element's index and keeps no generator. So the random bits depend
// only on the element, and never on the thread or process that rounds it.
//
// An element's bits are mix(mix(index) ^ key) >> 16. Three of the four `fold_halves` in that drop
// out, because it distributes over xor, is its own inverse, and leaves the high half as it is.
class Noise {
 public:
  FUSEDOPT_INLINE explicit Noise(Row row) : numbering_(row.numbering()) {
    placed_ = mix(mix(numbering_.seed + 1u) + uint32_t(row[kPosition]));
    step_ = uint32_t(int64_t(row.scalar(kStep)));
    key_ = mix(placed_ + step_);
  }

  // Hashes each element's index in the whole tensor. All slots share the result.
  FUSEDOPT_INLINE Words identify(Span span) const {
    Words index = lane_numbers() + (numbering_.first + uint32_t(span.first));
    if (numbering_.skip != 0) {
      const int64_t runs = span.first / numbering_.run;
      const Words into_run = lane_numbers() + uint32_t(span.first - runs * numbering_.run);
      index = index + (into_run / numbering_.run + uint32_t(runs)) * numbering_.skip;
    }
    return scramble(fold_halves(index));
  }

  // Returns 16 random bits for each element of `slot`. `identities` is the result of `identify`.
  FUSEDOPT_INLINE Words draw(int slot, Words identities) const {
    return scramble(identities ^ fold_halves(mix(key_ + uint32_t(slot)))) >> 16u;
  }

 private:
  friend class Dither;
  Numbering numbering_;
  uint32_t placed_, step_, key_;
};

// The random bits of one slot in a step with 8-bit state. Such a step moves so few bytes that
// hashing each element, as `Noise` does, would take longer than the loads and stores.
//
// A "divisor" is a state that holds SQUARES or MAGNITUDES, by which the rule divides.
class Dither {
 public:
  Dither() = default;
  FUSEDOPT_INLINE Dither(const Noise& noise, int slot, bool is_divisor) {
    offset_ = is_divisor ? mix(noise.placed_ + uint32_t(slot)) + noise.step_ * kStepStride
                         : mix(noise.key_ + uint32_t(slot));
    factor_ = is_divisor ? kBlockStride : mix(offset_);
  }

  // Returns the index, in the whole tensor, of a shard's element. Shards never cut a block, so the
  // later elements of the same block have the following indices.
  static FUSEDOPT_INLINE uint32_t index(const Noise& noise, int64_t element) {
    const auto [seed, first, run, skip] = noise.numbering_;
    return first + uint32_t(element) + (skip == 0 ? 0u : uint32_t(element / run) * skip);
  }

  // An element's bits are index * factor + offset, and each step draws a new factor and offset.
  // That makes the bits of any two elements independent, and those of any two steps too.
  FUSEDOPT_INLINE Words for_elements(uint32_t index) const {
    return lane_numbers() * factor_ + (index * factor_ + offset_);
  }
  FUSEDOPT_INLINE Words for_next_pack(Words bits) const { return bits + factor_ * kWidth; }

  // All elements in a block of a divisor share one random number, which advances by the golden
  // ratio on each step. A slowly decaying value then drops to the next code at regular intervals,
  // so rounding errors pile up less than with independent random numbers.
  //
  // The errors that remain would make the reciprocal too large on average. The second term cancels
  // that, by rounding up a little more often.
  FUSEDOPT_INLINE uint32_t for_block(uint32_t index) const {
    const uint32_t even = index / kBlock * factor_ + offset_;
    return even + ((even >> 31u ? ~even : even) >> kUpwardShift);
  }

 private:
  uint32_t factor_, offset_;
};

// Adds `bias` to the low 16 bits of the magnitude, and drops those bits. The bias selects the
// rounding: to nearest, with ties away from zero, or stochastic.
FUSEDOPT_INLINE Words round_to_bf16(Floats x, Words bias) {
  return select(x != x, splat(0x7FC0u), (as_words(x) + bias) >> 16u);
}

FUSEDOPT_INLINE Words round_to_nearest(Floats x, Encoding to) {
  if (to == Encoding::kFp16) return to_fp16(x);
  return round_to_bf16(x, ((as_words(x) >> 16u) & 1u) + 0x7FFFu);
}

FUSEDOPT_INLINE Floats widen(Words halves, Encoding from) {
  return from == Encoding::kFp16 ? from_fp16(halves) : as_floats(halves << 16u);
}

// Loading is in two parts, `fetch` and `decode`, so that a GPU thread has all its loads in flight
// before it waits for the first.
FUSEDOPT_INLINE Words fetch(void* tensor, Span span, bool four_bytes) {
  const void* address = span.in(tensor, four_bytes);
  return four_bytes ? load32(address, span.count) : load16(address, span.count);
}

FUSEDOPT_INLINE Floats decode(Words fetched, Encoding from) {
  return from == Encoding::kFp32 ? as_floats(fetched) : widen(unpack16(fetched), from);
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
FUSEDOPT_INLINE Floats join(Floats weight, Words low_bits) {
  const Floats joined = as_floats(as_words(weight) + ((low_bits ^ 0x8000u) - 0x8000u));
  return select(joined != joined, weight, joined);
}

// Ties round away from zero, the only choice that keeps the distance within 16 signed bits.
FUSEDOPT_INLINE void store_split(void* weight, void* low_bits, Span span, Floats x) {
  store16(span.in(weight, false), span.count, round_to_bf16(x, splat(0x8000u)));
  store16(span.in(low_bits, false), span.count, select(x != x, splat(0u), as_words(x) & 0xFFFFu));
}

}  // namespace fusedopt

// Between stored bits and fp32 values: 16-bit formats, stochastic rounding and master weights.
// A 16-bit value travels in the low half of a word.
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

// MurmurHash3's finaliser `mix`, on one word or on a pack, in its two kinds of step.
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

  // Sixteen bits for each element.
  FUSEDOPT_INLINE Words draw(int slot, Words identities) const {
    return scramble(identities ^ fold_halves(mix(key_ + uint32_t(slot)))) >> 16u;
  }

 private:
  friend class Dither;
  Numbering numbering_;
  uint32_t placed_, step_, key_;
};

// The random bits of one slot in a step with 8-bit state. Such a step moves so few bytes that a
// hash for each element would take longer than the memory does.
class Dither {
 public:
  Dither() = default;
  FUSEDOPT_INLINE Dither(const Noise& noise, int slot, bool is_divisor) {
    offset_ = is_divisor ? mix(noise.placed_ + uint32_t(slot)) + noise.step_ * kStepStride
                         : mix(noise.key_ + uint32_t(slot));
    factor_ = is_divisor ? kBlockStride : mix(offset_);
  }

  // The index, in the whole tensor, of a shard's element. A shard has whole blocks, so the indices
  // of the rest of the element's block follow it.
  static FUSEDOPT_INLINE uint32_t index(const Noise& noise, int64_t element) {
    const auto [seed, first, run, skip] = noise.numbering_;
    return first + uint32_t(element) + (skip == 0 ? 0u : uint32_t(element / run) * skip);
  }

  // Each step draws a random line through the indices. That makes the bits of any two elements
  // independent, and those of any two steps too.
  FUSEDOPT_INLINE Words for_elements(uint32_t index) const {
    return lane_numbers() * factor_ + (index * factor_ + offset_);
  }
  FUSEDOPT_INLINE Words for_next_pack(Words bits) const { return bits + factor_ * kWidth; }

  // A divisor's block shares one number, which advances by the golden ratio on each step. A slow
  // decay then lowers a code at regular times, and rounding errors pile up less than at random.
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

// Each rounding to bf16 adds its own bias to the low half of the magnitude, and drops that half.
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

// For any encoding but the stochastic one.
FUSEDOPT_INLINE void store(void* tensor, Span span, Floats x, Encoding to) {
  void* address = span.in(tensor, to == Encoding::kFp32);
  if (to == Encoding::kFp32) return store32(address, span.count, as_words(x));
  store16(address, span.count, round_to_nearest(x, to));
}

// If a weight is not a nearest 16-bit value to its master, the user overwrote it, and it is used.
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

// The low bits are a signed distance from the weight. Beside a weight that was overwritten with a
// zero or an infinity they could spell a NaN; then they are dropped.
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

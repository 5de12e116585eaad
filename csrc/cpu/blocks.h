// The exponents of 8-bit state on the CPU.
//
// No element can be encoded until its whole block is computed, and a maximum across one vector is
// slow. So a thread computes a run of blocks into a buffer, finds all their exponents at once with
// one block in each lane, and then encodes the run.
#pragma once

#include "core/apply.h"
#include "cpu/reduce.h"

namespace fusedopt {

// The most elements in a run. A run has at least one block for each lane of a vector, and is at
// least as long as a row of a tile.
constexpr int kRun = kWidth * kBlock > kTileColumns ? kWidth * kBlock : kTileColumns;

// Buffers one run of blocks between `begin` and `finish`. Without 8-bit state, it does nothing.
template <class Stage, bool kEightBit>
class Blocks {
 public:
  using Owner = Tensor<Stage, kEightBit>;

  // Loads the exponents of `run`, which must start at a block's first element and have at most kRun
  // elements.
  FUSEDOPT_INLINE void begin(const Owner& tensor, Span run) {
    if constexpr (!kEightBit) return;
    run_ = run;
    FUSEDOPT_UNROLL
    for (int slot = 0; slot < Stage::kSlots; ++slot) {
      if (!Owner::reads_codes(slot)) continue;
      for (int block = 0; block < count(); block += kWidth) {
        const uint8_t* from = tensor.exponent(slot, run.first) + block;
        const Words exponents =
            block + kWidth <= count() ? load8(from, kWidth) : load8(from, count() - block);
        write(bases_[slot] + block, kWidth, Codec::base_of(exponents));
      }
    }
  }

  FUSEDOPT_INLINE uint32_t base(int slot, Span span) const {
    return bases_[slot][offset(span) / kBlock];
  }

  FUSEDOPT_INLINE void put(const Owner&, int slot, Span span, Floats values) {
    values_[slot][offset(span) / kWidth] = values;
  }

  // Encodes the values that `put` has received since `begin`, and stores their codes and exponents.
  FUSEDOPT_INLINE void finish(const Owner& tensor) {
    if constexpr (!kEightBit) return;
    FUSEDOPT_UNROLL
    for (int slot = 0; slot < Stage::kSlots; ++slot) {
      if (!Owner::writes_codes(slot)) continue;
      const int packs = (run_.count + kWidth - 1) / kWidth;
      for (int pack = packs; pack < count() * kPacks; ++pack) values_[slot][pack] = Floats{};
      for (int block = 0; block < count(); block += kWidth) store_exponents(tensor, slot, block);
      for (int block = 0; block < count(); ++block) store_codes(tensor, slot, block);
    }
  }

 private:
  static constexpr int kPacks = kBlock / kWidth;

  FUSEDOPT_INLINE int count() const { return (run_.count + kBlock - 1) / kBlock; }
  FUSEDOPT_INLINE unsigned offset(Span span) const { return unsigned(span.first - run_.first); }

  // Computes and stores the exponents of up to kWidth blocks, from block `first` on.
  FUSEDOPT_INLINE void store_exponents(const Owner& tensor, int slot, int first) {
    const Codec codec = Owner::codec(slot);
    const int blocks = at_most(kWidth, count() - first);
    Floats peaks[kWidth];
    for (int i = 0; i < kWidth; ++i) {
      Words peak = {};
      FUSEDOPT_UNROLL
      for (int pack = 0; pack < kPacks; ++pack) {
        if (i < blocks)
          peak = larger(peak, codec.sizes(values_[slot][(first + i) * kPacks + pack]));
      }
      peaks[i] = as_floats(peak);
    }
    const Words exponents = codec.exponent_for(as_words(into_one<kWidth>(true, peaks)));
    uint8_t* to = tensor.exponent(slot, run_.first) + first;
    blocks == kWidth ? store8(to, kWidth, exponents) : store8(to, blocks, exponents);
    write(bases_[slot] + first, kWidth, Codec::base_of(exponents));
  }

  FUSEDOPT_INLINE void store_codes(const Owner& tensor, int slot, int block) const {
    const int64_t first = run_.first + block * kBlock;
    Words codes[kPacks];
    tensor.template encode<kPacks>(slot, first, values_[slot] + block * kPacks, bases_[slot][block],
                                   codes);
    uint8_t* to = tensor.code(slot, first);
    const int left = run_.count - block * kBlock;
    if (left >= kBlock) return store_block(to, codes);
    uint8_t short_block[kBlock];
    store_block(short_block, codes);
    memcpy(to, short_block, left);
  }

  Span run_;
  uint32_t bases_[Stage::kSlots][kRun / kBlock];
  Floats values_[Stage::kSlots][kEightBit ? kRun / kWidth : 1];
};

}  // namespace fusedopt

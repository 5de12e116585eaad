// The exponents of 8-bit state on the CPU.
//
// No element can be encoded until its whole block is computed, and a maximum across one vector is
// slow. So a thread computes a run of blocks into a buffer, finds all their exponents at once with
// one block in each lane, and then encodes the run.
#pragma once

#include "core/apply.h"
#include "cpu/reduce.h"
#include "cpu/short_blocks.h"

namespace fusedopt {

// The most elements in a run. A run has at least one block for each lane of a vector, and is at
// least as long as a row of a tile.
constexpr int kRun = kWidth * kBlock > kTileColumns ? kWidth * kBlock : kTileColumns;

constexpr int kBlockPacks = kBlock / kWidth;

// Where a pack lies in its run: the number of its block, and its own number within that block.
struct Place {
  int block, pack;

  static FUSEDOPT_INLINE Place at(unsigned offset) {
    return {int(offset / kBlock), int(offset % kBlock / kWidth)};
  }
};

// Buffers one run of blocks between `begin` and `finish`. Without 8-bit state, it does nothing.
// Each call is told whether the blocks are short, so that a caller can pass a constant.
template <class Stage, bool kEightBit>
class Blocks {
 public:
  using Owner = Tensor<Stage, kEightBit>;

  // Loads the exponents of `run`, which must start at a block's first element and have at most kRun
  // elements.
  FUSEDOPT_INLINE void begin(const Owner& tensor, Span run, bool is_short) {
    if constexpr (!kEightBit) return;
    FUSEDOPT_UNROLL
    for (int slot = 0; slot < Stage::kSlots; ++slot) {
      if (!Owner::reads_codes(slot)) continue;
      if (is_short) {
        load_short_bases(tensor.exponent(slot, run.first, kShortBlock), run.count,
                         short_bases_[slot]);
        continue;
      }
      for (int block = 0; block < count(run); block += kWidth) {
        const uint8_t* from = tensor.exponent(slot, run.first) + block;
        const Words exponents =
            block + kWidth <= count(run) ? load8(from, kWidth) : load8(from, count(run) - block);
        write(bases_[slot] + block, kWidth, Codec::base_of(exponents));
      }
    }
  }

  // What `Tensor::update` takes for one pack of one block. A block's packs must come in order.
  struct Cursor {
    Blocks& blocks;
    int block, pack;
    bool is_short;

    FUSEDOPT_INLINE Words base(int slot, Span) const {
      if (!is_short) return splat(blocks.bases_[slot][block]);
      return blocks.short_bases_[slot][block * kBlockPacks + pack];
    }

    FUSEDOPT_INLINE void put(const Owner&, int slot, Span, Floats values) const {
      blocks.values_[slot][block * kBlockPacks + pack] = values;
      if (is_short) return;
      const Words sizes = Owner::codec(slot).sizes(values);
      Floats& peaks = blocks.peaks_[slot][block];
      peaks = as_floats(pack == 0 ? sizes : larger(as_words(peaks), sizes));
    }
  };

  FUSEDOPT_INLINE Cursor at(Place place, bool is_short) {
    return {*this, place.block, place.pack, is_short};
  }

  // Encodes the values that `put` has received since `begin`, and stores their codes and exponents.
  // Passing `run` again lets the compiler see a constant length.
  FUSEDOPT_INLINE void finish(const Owner& tensor, Span run, bool is_short) {
    if constexpr (!kEightBit) return;
    FUSEDOPT_UNROLL
    for (int slot = 0; slot < Stage::kSlots; ++slot) {
      if (!Owner::writes_codes(slot)) continue;
      if (is_short) {
        store_short_blocks(tensor, slot, run, values_[slot]);
        continue;
      }
      const int packs = (run.count + kWidth - 1) / kWidth;
      for (int pack = packs; pack < count(run) * kBlockPacks; ++pack)
        values_[slot][pack] = Floats{};
      for (int block = count(run); block % kWidth != 0; ++block) peaks_[slot][block] = Floats{};
      for (int first = 0; first < count(run); first += kWidth) {
        store_exponents(tensor, run, slot, first);
        store_codes(tensor, run, slot, first);
      }
    }
  }

 private:
  static FUSEDOPT_INLINE int count(Span run) { return (run.count + kBlock - 1) / kBlock; }

  // Computes and stores the exponents of up to kWidth blocks, from block `first` on.
  FUSEDOPT_INLINE void store_exponents(const Owner& tensor, Span run, int slot, int first) {
    const Codec codec = Owner::codec(slot);
    const int blocks = at_most(kWidth, count(run) - first);
    const Words exponents =
        codec.exponent_for(as_words(into_one<kWidth>(true, peaks_[slot] + first)));
    uint8_t* to = tensor.exponent(slot, run.first) + first;
    blocks == kWidth ? store8(to, kWidth, exponents) : store8(to, blocks, exponents);
    write(bases_[slot] + first, kWidth, Codec::base_of(exponents));
    if (__builtin_expect(!any(exponents == kNotFinite), 1)) return;
    for (int block = first; block < first + blocks; ++block) {
      if (bases_[slot][block] == kNanBase) drop_non_finite(tensor, run, slot, block);
    }
  }

  // Computes a block's exponent again, without its infinities and NaNs.
  FUSEDOPT_INLINE void drop_non_finite(const Owner& tensor, Span run, int slot, int block) {
    uint32_t peak = 0;
    for (int pack = block * kBlockPacks; pack < (block + 1) * kBlockPacks; ++pack) {
      values_[slot][pack] = Owner::codec(slot).finite_or_zero(values_[slot][pack]);
      peak = larger(peak, Owner::codec(slot).peak_of(values_[slot][pack]));
    }
    const uint32_t exponent = Owner::codec(slot).exponent_for(peak);
    tensor.exponent(slot, run.first)[block] = uint8_t(exponent);
    bases_[slot][block] = Codec::base_of(exponent);
    if (exponent != kNotFinite) return;
    // Zeros on a base of zero get the code zero.
    bases_[slot][block] = 0;
    for (int i = 0; i < kBlockPacks; ++i) values_[slot][block * kBlockPacks + i] = Floats{};
  }

  // Encodes and stores up to kWidth blocks, from block `first` on.
  FUSEDOPT_INLINE void store_codes(const Owner& tensor, Span run, int slot, int first) const {
    const auto start_of = [&](int block) FUSEDOPT_INLINE_LAMBDA {
      return Span{run.first + block * kBlock, kWidth, run.is_regular};
    };
    const int blocks = at_most(kWidth, count(run) - first);
    Words indices = lane_numbers() * kBlock + tensor.index(start_of(first));
    if (!run.is_regular && tensor.has_gaps()) {
      for (int i = 1; i < blocks; ++i) indices[i] = tensor.index(start_of(first + i));
    }
    uint32_t bits[kWidth];
    write(bits, kWidth, tensor.dither(slot, indices));

    for (int block = first; block < first + blocks; ++block) {
      Words codes[kBlockPacks];
      FUSEDOPT_UNROLL
      for (int i = 0; i < kBlockPacks; ++i) {
        codes[i] = tensor.encode(slot, values_[slot][block * kBlockPacks + i], bases_[slot][block],
                                 bits[block - first], i * kWidth);
      }
      uint8_t short_block[kBlock], *to = tensor.code(slot, start_of(block));
      const int left = run.is_regular ? kBlock : run.count - block * kBlock;
      store_block(left >= kBlock ? to : short_block, codes);
      if (left < kBlock) memcpy(to, short_block, left);
    }
  }

  uint32_t bases_[Stage::kSlots][kRun / kBlock];
  // With short blocks, these take the place of `bases_`, and have a lane for each element.
  Words short_bases_[Stage::kSlots][kEightBit ? kRun / kWidth : 1];
  // For each block, the largest of the `Codec::sizes` in each lane.
  Floats peaks_[Stage::kSlots][kEightBit ? kRun / kBlock : 1];
  Floats values_[Stage::kSlots][kEightBit ? kRun / kWidth : 1];
};

}  // namespace fusedopt

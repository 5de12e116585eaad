// 8-bit state in short blocks on the CPU. cpu/blocks.h buffers the values, and calls this.
//
// A short block is half a pack, one pack or two, by the instruction set. So the work goes by
// bundles of eight packs. Such a bundle has one block for each lane of a pack.
#pragma once

#include "core/apply.h"
#include "cpu/reduce.h"

namespace fusedopt {

constexpr int kBundlePacks = kShortBlock, kBundle = kBundlePacks * kWidth;

// Given a word for each block of a bundle, returns one for each element of that bundle's `pack`.
FUSEDOPT_INLINE Words for_elements(Words of_blocks, int pack) {
  const Words first = splat(of_blocks[pack * kWidth / kShortBlock]);
  const Words last = splat(of_blocks[((pack + 1) * kWidth - 1) / kShortBlock]);
  return select(lane_numbers() < uint32_t(kShortBlock), first, last);
}

// Fills `bases`, in whole bundles, with the base of each of `count` elements.
FUSEDOPT_INLINE void load_short_bases(const uint8_t* exponents, int count, Words* bases) {
  for (int done = 0; done < count; done += kBundle, exponents += kWidth) {
    const int left = count - done;
    const Words own = Codec::base_of(left >= kBundle ? load8(exponents, kWidth)
                                                     : load8(exponents, left / kShortBlock));
#pragma GCC unroll 8
    for (int pack = 0; pack < kBundlePacks; ++pack) *bases++ = for_elements(own, pack);
  }
}

FUSEDOPT_INLINE Words exponents_of_bundle(Codec codec, const Floats* values) {
  Floats sizes[kBundlePacks];
#pragma GCC unroll 8
  for (int pack = 0; pack < kBundlePacks; ++pack)
    sizes[pack] = as_floats(codec.sizes(values[pack]));
  return codec.exponent_for(as_words(into_one<kBundlePacks>(true, sizes)));
}

// Encodes the new `values` of `run`, and stores their codes and exponents. `values` has room for
// whole bundles, and is overwritten.
template <class Stage, bool kEightBit>
FUSEDOPT_INLINE void store_short_blocks(const Tensor<Stage, kEightBit>& tensor, int slot, Span run,
                                        Floats* values) {
  const Codec codec = tensor.codec(slot);
  for (int pack = (run.count + kWidth - 1) / kWidth; pack % kBundlePacks != 0; ++pack)
    values[pack] = Floats{};
  for (int done = 0; done < run.count; done += kBundle, values += kBundlePacks) {
    const Span bundle{run.first + done, at_most(kBundle, run.count - done)};
    // `usable` differs from `exponents` only where a block has become NaN, whose codes must be
    // zero.
    Words exponents = exponents_of_bundle(codec, values), usable = exponents;
    if (__builtin_expect(any(exponents == kNotFinite), 0)) {
      for (int i = 0; i < kBundlePacks; ++i) values[i] = codec.finite_or_zero(values[i]);
      exponents = exponents_of_bundle(codec, values);
      // Zeros on a base of zero get the code zero.
      usable = select(exponents == kNotFinite, splat(0u), exponents);
      for (int i = 0; i < kBundlePacks; ++i)
        values[i] = select(for_elements(exponents, i) == kNotFinite, Floats{}, values[i]);
    }

    Words codes[kBundlePacks];
#pragma GCC unroll 8
    for (int pack = 0; pack < kBundlePacks; ++pack) {
      const Span span{bundle.first + pack * kWidth, kWidth, run.is_regular};
      const Words bases = for_elements(usable << 23u, pack);
      codes[pack] = codec.encode(values[pack], bases, tensor.dither_of_pack(slot, span));
    }
    const bool is_whole = run.is_regular || bundle.count == kBundle;
    uint8_t part[kBundle], *to = is_whole ? tensor.code(slot, bundle) : part;
#pragma GCC unroll 4
    for (int at = 0; at < kBundle; at += kBlock) store_block(to + at, codes + at / kWidth);
    uint8_t* const exponent = tensor.exponent(slot, bundle.first, kShortBlock);
    if (is_whole) {
      store8(exponent, kWidth, exponents);
    } else {
      store8(exponent, bundle.count / kShortBlock, exponents);
      memcpy(tensor.code(slot, bundle), part, bundle.count);
    }
  }
}

}  // namespace fusedopt
